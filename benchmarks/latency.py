"""How long a latency table takes to build for ViT-S, and how well it predicts random subnets.

    python -m benchmarks.latency --runtime pytorch
    python -m benchmarks.latency --runtime onnxruntime --space shrink --seconds 600

Each subnet is exported and timed whole. Run it while nothing else does.
"""

from __future__ import annotations

import argparse
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from s4ext import SearchSpace, Subnets, Target, ViT, measure, profile
from s4ext.latency.profiling import TOLERANCE
from s4ext.times import time_text

# Not the seed whose draws calibrate the table.
_SEED = 1
_MOST_SUBNETS = 1000


def _supernet(size: int) -> SearchSpace:
    """AutoFormer's choices around ViT-S."""
    blocks: dict[str, Any] = {"num_heads": [5, 6, 7], "mlp_ratio": [3, 3.5, 4]}
    return SearchSpace(
        ViT(image_size=size), embed_dim=[320, 384, 448], depth=[12, 13, 14], **blocks
    )


def _shrink(size: int) -> SearchSpace:
    """Within ViT-S, with its tokens."""
    space = SearchSpace(
        ViT(image_size=size, by_channels=True),
        embed_dim=list(range(192, 385, 32)),
        depth=12,
        num_heads=list(range(7)),
        mlp_channels=list(range(0, 1537, 32)),
    )
    return space.extended(
        image_size=list(range(size, size // 2, -16)), merged_tokens=list(range(size // 14 + 1))
    )


SPACES: dict[str, Callable[[int], SearchSpace]] = {"supernet": _supernet, "shrink": _shrink}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--runtime", default="pytorch", choices=["pytorch", "onnxruntime"])
    parser.add_argument("--space", default="supernet", choices=SPACES)
    parser.add_argument("--image-size", type=int, default=224)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--batch-size", type=int, default=1)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--seconds", type=float, default=110, help="for the random subnets")
    given = parser.parse_args()
    space = SPACES[given.space](given.image_size)
    target = Target(given.runtime, given.device, given.batch_size, given.threads)

    start = time.perf_counter()
    table = profile(space, target)
    print(f"{table}\nBuilt in {time.perf_counter() - start:.0f} s")
    print(f"Calibration, in microseconds: {table.to_dict()['calibration']}", flush=True)

    errors, end = [], time.perf_counter() + given.seconds
    # As `space.sample` would draw them, with no table of every count of tokens.
    genes = space._encoding.random(_MOST_SUBNETS, np.random.default_rng(_SEED))
    for subnet in Subnets(space._encoding, genes):
        predicted = int(table.predict(space.family, subnet))
        (measured,) = measure(space.family, [subnet], target)
        errors.append(predicted / measured - 1)
        times = f"predicted {time_text(predicted)}, measured {time_text(measured)}"
        print(f"{times}: {errors[-1]:+.1%}", flush=True)
        if time.perf_counter() > end:
            break
    sizes = np.abs(errors)
    print(
        f"{(sizes <= TOLERANCE).sum()} of {len(sizes)} random subnets "
        f"({(sizes <= TOLERANCE).mean():.0%}) are within {TOLERANCE:.0%}. "
        f"The median error is {np.median(sizes):.1%}, and the largest {sizes.max():.1%}."
    )


if __name__ == "__main__":
    main()
