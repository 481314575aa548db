"""Time and working memory for ten times the subnets or the images, and under a memory limit."""

import functools

import pytest
import torch

from benchmarks.memory import peak_bytes
from s4ext import Evaluator
from s4ext.bench.workloads import CIFAR
from s4ext.evaluation.timing import seconds

SUBNETS = 20
LIMIT = 48 << 20
# More subnets keep more branches of the prefix tree open at once, up to the space's depth.
MOST_GROWTH = {"subnets": 1.5, "images": 1.05}


def scoring(setting, subnets, images, **options):
    evaluator = Evaluator(CIFAR.supernet(setting.device), setting.dtype, setting.backend, **options)
    pixels = CIFAR.images(images, setting.device, setting.dtype)
    data = (pixels, pixels.new_zeros(images, dtype=torch.int64))
    work = functools.partial(evaluator.accuracy, CIFAR.space.sample(subnets, seed=0), data)
    work()
    return work


@pytest.mark.parametrize("more", ["subnets", "images"])
def test_ten_times(benchmark, pytestconfig, setting, capsys, more):
    """Memory grows until a batch is full and the tree has all its branches, so start there."""
    device, batch = setting.device, CIFAR.sizes(setting.device).images_for_many
    sizes = {"subnets": 200 if more == "subnets" else SUBNETS, "images": batch}
    base = scoring(setting, **sizes, batch_size=batch)
    large = scoring(setting, **sizes | {more: 10 * sizes[more]}, batch_size=batch)
    base_seconds = []
    benchmark.group = "scaling"
    benchmark.pedantic(
        large,
        setup=lambda: base_seconds.append(seconds(base, device, calls=3)),
        rounds=pytestconfig.getoption("rounds"),
    )
    benchmark.extra_info.update(
        time_ratio=sum(benchmark.stats.stats.data) / sum(base_seconds),
        base_peak_bytes=peak_bytes(base, device),
        peak_bytes=peak_bytes(large, device),
    )
    with capsys.disabled():
        print(f"\nten times the {more}: {benchmark.extra_info}")
    peaks = benchmark.extra_info
    assert peaks["peak_bytes"] <= MOST_GROWTH[more] * peaks["base_peak_bytes"]


def test_under_a_limit(benchmark, pytestconfig, setting, capsys):
    images = CIFAR.sizes(setting.device).images // 2
    limited = scoring(setting, SUBNETS, images, memory_limit=LIMIT)
    benchmark.group = "scaling"
    benchmark.pedantic(limited, rounds=pytestconfig.getoption("rounds"))
    benchmark.extra_info.update(limit=LIMIT, peak_bytes=peak_bytes(limited, setting.device))
    with capsys.disabled():
        print(f"\nunder a limit: {benchmark.extra_info}")
    assert benchmark.extra_info["peak_bytes"] <= LIMIT
