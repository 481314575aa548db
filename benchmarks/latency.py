"""How long a latency table takes to build for ViT-S, and how well it predicts random subnets.

    python -m benchmarks.latency --runtime pytorch
    python -m benchmarks.latency --runtime onnxruntime --space shrink --subnets 100

Each subnet is exported and timed whole, in turns with the largest, which shows how far the
machine's own speed has drifted since the table was made. Run it while nothing else does.
"""

from __future__ import annotations

import argparse
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from s4ext import LatencyTable, SearchSpace, Subnet, Subnets, Target, ViT, profile
from s4ext.latency.profiling import TOLERANCE
from s4ext.latency.stopwatch import latencies, loaded, running
from s4ext.times import time_text

# Not the seed whose draws calibrate the table.
_SEED = 1
_AT_ONCE = 10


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
    parser.add_argument("--dtype", default="fp32", choices=["fp32", "int8"])
    parser.add_argument("--space", default="supernet", choices=SPACES)
    parser.add_argument("--image-size", type=int, default=224)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--batch-size", type=int, default=1)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--subnets", type=int, default=40)
    given = parser.parse_args()
    space = SPACES[given.space](given.image_size)
    target = Target(given.runtime, given.device, given.batch_size, given.threads, given.dtype)

    start = time.perf_counter()
    table = profile(space, target)
    print(f"{table}\nBuilt in {time.perf_counter() - start:.0f} s")
    print(f"Calibration, in microseconds: {table.to_dict()['calibration']}", flush=True)

    # As `space.sample` would draw them, with no table of every count of tokens.
    genes = space._encoding.random(given.subnets, np.random.default_rng(_SEED))
    subnets = list(Subnets(space._encoding, genes))
    predicted = table.predict(space.family, subnets)
    measured, slowdowns = _beside_the_largest(space, subnets, table)
    for own, real, slowdown in zip(predicted, measured, slowdowns, strict=True):
        times = f"predicted {time_text(own)}, measured {time_text(real)}"
        print(f"{times}: {own / real - 1:+.1%}, while the largest was at {slowdown:.0%}")
    print(f"In milliseconds: {_summary(predicted / measured)}")
    print(f"As shares of the largest: {_summary(predicted * slowdowns / measured)}")


def _beside_the_largest(
    space: SearchSpace, subnets: Sequence[Subnet], table: LatencyTable
) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    """Each one's time, and the largest subnet's at that moment as a multiple of the table's."""
    measured, largest = [], []
    with running(table.target) as (_, runtime):
        whole = loaded(runtime, space.family, space.largest)
        for start in range(0, len(subnets), _AT_ONCE):
            group = subnets[start : start + _AT_ONCE]
            *own, beside = latencies([*(loaded(runtime, space.family, s) for s in group), whole])
            measured += own
            largest += [beside] * len(own)
    return np.array(measured), np.array(largest) / table.predict(space.family, space.largest)


def _summary(ratios: NDArray[np.float64]) -> str:
    errors = np.abs(ratios - 1)
    return (
        f"{(errors <= TOLERANCE).sum()} of {len(errors)} are within {TOLERANCE:.0%}. "
        f"The median error is {np.median(errors):.1%}, and the largest {errors.max():.1%}."
    )


if __name__ == "__main__":
    main()
