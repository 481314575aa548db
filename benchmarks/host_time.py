"""The host's time for one step of a plan, on subnets so small that their arithmetic takes none.

It is the whole of `Evaluator.accuracy` on one image, over the plan's calls. So planning, preparing
the weights, the kernels' own start and the scoring all count.
"""

from __future__ import annotations

import argparse
import json
from collections.abc import Iterator
from functools import partial
from statistics import median
from typing import Any

import torch

import s4ext
from s4ext.devices import named_device
from s4ext.evaluation.plan import StepTable
from s4ext.evaluation.timing import seconds

SUBNETS, ROUNDS = 300, 25


def spaces() -> Iterator[tuple[str, s4ext.SearchSpace]]:
    """As many choices and blocks as the `small`, `cifar` and `swin` workloads have."""
    vit, ratios = s4ext.ViT(image_size=4, patch_size=4, num_classes=10, head_dim=8), (1, 2, 3)
    for name, depths in (("small", (12, 13, 14)), ("cifar", (5, 6, 7))):
        choices: dict[str, Any] = {
            "embed_dim": (8, 16, 24),
            "depth": depths,
            "num_heads": (1, 2, 3),
        }
        yield name, s4ext.SearchSpace(vit, **choices, mlp_ratio=ratios)
    swin = s4ext.Swin(image_size=4, num_classes=10, num_heads=(1, 1, 1, 1))
    yield "swin", s4ext.SearchSpace(swin, embed_dim=(1, 2, 3), depth=(4, 6, 8), mlp_ratio=ratios)


def measure(space: s4ext.SearchSpace, backend: str, device: torch.device) -> dict[str, float]:
    supernet, subnets = s4ext.Supernet(space).to(device), list(space.sample(SUBNETS, seed=0))
    steps = sum(len(plan.calls) for plan in StepTable(supernet, subnets).plans())
    data = torch.randn(1, 3, 4, 4, device=device), torch.zeros(1, dtype=torch.int64, device=device)
    work = partial(s4ext.Evaluator(supernet, backend=backend).accuracy, subnets, data)
    first, *later = (1e6 * seconds(work, device) / steps for _ in range(1 + ROUNDS))
    return {
        "steps": steps,
        "first_call_us": first,
        "median_us": median(later),
        "fastest_us": min(later),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    device = named_device(arguments.device)
    rows = [
        {"space": name, "backend": backend, **measure(space, backend, device)}
        for name, space in spaces()
        for backend in ("native", "torch")
    ]
    line = (
        "{space:6} {backend:7} {steps:6,} steps: {median_us:6.1f} µs each "
        "(fastest {fastest_us:.1f}), and {first_call_us:6.1f} in the first call"
    )
    print(json.dumps({"rows": rows}) if arguments.json else "\n".join(map(line.format_map, rows)))


if __name__ == "__main__":
    main()
