"""Training images a second: the fused path beside plain PyTorch, for one subnet and batch.

A step is the forward pass, the loss and the backward pass of the centre of a supernet's space. It
has no optimiser. The paths take turns, and each figure is the median of the rounds.
"""

from __future__ import annotations

import argparse
import json
import time
from collections.abc import Callable
from statistics import median
from typing import Any

import torch
import torch.nn.functional as F

import s4ext
from s4ext.training.heap import reuse_freed_memory

ROUNDS = 5
_TYPES = ("fp32", "bf16") if torch.cpu._is_avx512_bf16_supported() else ("fp32",)


def _space(embed_dim: list[int], depth: list[int], mlp_ratio: Any, **vit: Any) -> s4ext.SearchSpace:
    family = s4ext.ViT(num_classes=10, **vit)
    heads = embed_dim[1] // 64 if family.head_dim == 64 else 3
    choices = {"embed_dim": embed_dim, "depth": depth, "mlp_ratio": mlp_ratio}
    return s4ext.SearchSpace(family, **choices, num_heads=[heads - 1, heads, heads + 1])


def workloads() -> dict[str, tuple[s4ext.SearchSpace, int]]:
    """Spaces and their batch sizes."""
    small, shallow = {"image_size": 12, "patch_size": 4, "head_dim": 8, "pool": "mean"}, [2, 3, 4]
    cifar = {"image_size": 32, "patch_size": 8, "head_dim": 16}
    return {
        "12px": (_space([24, 32, 40], shallow, [1, 1.5, 2], **small), 128),
        "cifar": (_space([48, 64, 80], shallow, [1, 2, 3], **cifar), 128),
        "stem": (_space([48, 64, 80], shallow, [1, 2, 3], **cifar, stem_channels=(24, 48)), 128),
        "vit-ti": (_space([128, 192, 256], [12], [3.5, 4, 4.5]), 16),
        "vit-s": (_space([320, 384, 448], [12], [3.5, 4, 4.5]), 8),
    }


def measure(
    space: s4ext.SearchSpace, batch: int, seconds: float, clock: Callable[[], float]
) -> dict[str, float]:
    torch.manual_seed(0)
    supernet, family, subnet = s4ext.Supernet(space), space.family, space.center
    images = torch.randn(batch, family.in_chans, family.image_size, family.image_size)
    labels = torch.randint(family.num_classes, (batch,))

    def rate(path: str, precision: str, least_seconds: float) -> float:
        started, steps = clock(), 0
        while not steps or clock() - started < least_seconds:
            with torch.autocast("cpu", enabled=precision == "bf16"):
                logits = supernet(images, subnet, fused=path == "fused")
            F.cross_entropy(logits, labels).backward()
            supernet.zero_grad()
            steps += 1
        return steps * batch / (clock() - started)

    ways = [(path, precision) for path in ("pytorch", "fused") for precision in _TYPES]
    for way in ways:
        rate(*way, 0)
    rounds = [[rate(*way, seconds / ROUNDS) for way in ways] for _ in range(ROUNDS)]
    return dict(zip(map(" ".join, ways), map(median, zip(*rounds, strict=True)), strict=True))


def main() -> None:
    known = workloads()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(known), default=list(known))
    parser.add_argument("--seconds", type=float, default=2, help="for each figure, at least")
    parser.add_argument("--cpu-time", action="store_true", help="for one thread on a busy machine")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    reuse_freed_memory()
    clock = time.process_time if arguments.cpu_time else time.perf_counter
    rows = {name: measure(*known[name], arguments.seconds, clock) for name in arguments.only}
    if arguments.json:
        print(json.dumps({"threads": torch.get_num_threads(), "images_per_second": rows}))
        return
    for name, rates in rows.items():
        plain, fused = (max(rates[f"{p} {each}"] for each in _TYPES) for p in ("pytorch", "fused"))
        figures = "  ".join(f"{way} {rate:8,.1f}" for way, rate in rates.items())
        print(f"{name:10} {figures}  best against best {fused / plain:.2f}x")


if __name__ == "__main__":
    main()
