"""What int8 costs in accuracy, in the ranking of subnets, and in the winner of a search.

python -m benchmarks.int8 --data FOLDER

FOLDER holds cifar100/{train,test}.parquet and imagenet-sample/test.parquet.
"""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from scipy.stats import kendalltau
from torch import Tensor

import s4ext
from benchmarks.pretrained import SIZE, with_a_head
from s4ext.data.split import Split

SUBNETS, HEAD_IMAGES, SEEDS = 100, 2000, 8
# ImageNet photographs that refit the supernet, and on which the method was chosen.
SET_ASIDE = 100


@dataclass(frozen=True)
class Case:
    """A whole model with its test images, and a supernet of it with those that rank subnets."""

    model: s4ext.Model
    test: Split
    supernet: s4ext.Supernet
    ranking: Split


def dinov2(data: Path) -> Case:
    pretrained, images = with_a_head(str(data / "cifar100"), HEAD_IMAGES)
    choices: dict[str, Any] = {"num_heads": [2, 3, 4, 5, 6], "mlp_ratio": [1, 2, 3, 4]}
    space = pretrained.space(image_size=SIZE, embed_dim=[192, 256, 320, 384], **choices)
    supernet = pretrained.supernet(space, images=images.train.take(slice(200)))
    return Case(pretrained.model(SIZE), images.test, supernet, images.test)


def vit(data: Path) -> Case:
    """Its subnets run at 96 px, for a fifth of the work."""
    pretrained = s4ext.Pretrained("google/vit-base-patch16-224")

    def images_for(model: s4ext.Model) -> Split:
        return s4ext.load_data(data / "imagenet-sample", preprocessing=model.preprocessing).test

    model, small, rest = (
        pretrained.model(),
        images_for(pretrained.model(96)),
        slice(SET_ASIDE, None),
    )
    choices: dict[str, Any] = {"num_heads": [6, 8, 10, 12], "mlp_ratio": [1, 2, 3, 4]}
    space = pretrained.space(image_size=96, embed_dim=[384, 512, 640, 768], **choices)
    supernet = pretrained.supernet(space, images=small.take(slice(SET_ASIDE)))
    return Case(model, images_for(model).take(rest), supernet, small.take(rest))


def logits_of(network: Any, dtype: str, subnets: Sequence[s4ext.Subnet], images: Split) -> Tensor:
    return s4ext.Evaluator(network, dtype).logits(subnets, images)


def compare_accuracy(exact: Tensor, rough: Tensor, labels: Tensor) -> str:
    """The logits are [images, classes]."""
    hits, own = ((each.argmax(1) == labels).double() * 100 for each in (exact, rough))
    agreement = (exact.argmax(1) == rough.argmax(1)).double().mean()
    return (
        f"{len(labels)} images: fp32 {hits.mean():.2f}%, int8 {own.mean():.2f}%, a difference of "
        f"{(own - hits).mean():+.2f} ±{(own - hits).std() / len(labels) ** 0.5:.2f} points; "
        f"the same top class for {agreement:.1%}"
    )


def compare_ranks(exact: Tensor, rough: Tensor, labels: Tensor, widths: Sequence[int]) -> str:
    """The logits are [subnets, images, classes]. Subnets of one width lie closer together."""

    def scores(logits: Tensor) -> dict[str, np.ndarray]:
        losses = F.cross_entropy(logits.mT, labels.expand(len(logits), -1), reduction="none")
        hits = (logits.argmax(2) == labels).double()
        return {"accuracy": hits.mean(1).numpy(), "loss": losses.double().mean(1).numpy()}

    lines, groups = [], [np.equal(widths, width) for width in set(widths)]
    for (name, true), own in zip(scores(exact).items(), scores(rough).values(), strict=True):
        within = np.mean([kendalltau(true[group], own[group]).statistic for group in groups])
        lines.append(
            f"{name} ({true.min():.3f} to {true.max():.3f}, off by {np.mean(own - true):+.4f}): "
            f"tau {kendalltau(true, own).statistic:.3f}, and {within:.3f} within a width"
        )
    return "; ".join(lines)


def accuracy(case: Case, count: int) -> None:
    images, model = case.test.take(slice(count)), case.model
    exact, rough = (logits_of(model, each, [model.subnet], images)[0] for each in ("fp32", "int8"))
    print(compare_accuracy(exact, rough, images.labels), flush=True)


def ranks(case: Case, count: int) -> None:
    images, subnets = case.ranking.take(slice(count)), case.supernet.space.sample(SUBNETS, seed=0)
    exact, widths = (
        logits_of(case.supernet, "fp32", subnets, images),
        [s.embed_dim for s in subnets],
    )
    for dtype in ("int8", "bf16"):
        rough = logits_of(case.supernet, dtype, subnets, images)
        print(f"{dtype}, {len(images)} images:", compare_ranks(exact, rough, images.labels, widths))


def search() -> None:
    """One supernet on the demo's images, searched with each seed in fp32 and with a screen."""
    family = s4ext.ViT(image_size=28, patch_size=7, in_chans=1, num_classes=10, head_dim=16)
    choices: dict[str, Any] = {
        "depth": [3, 4, 5],
        "num_heads": [1, 2, 3],
        "mlp_ratio": [1, 2, 3, 4],
    }
    space, budget = (
        s4ext.SearchSpace(family, embed_dim=[32, 48], **choices),
        s4ext.Budget(params="60k"),
    )
    torch.manual_seed(0)
    supernet, data = s4ext.Supernet(space), s4ext.load_data("builtin:demo")
    s4ext.train(supernet, data.train, epochs=10)
    exact, rough = (s4ext.Evaluator(supernet, each) for each in ("fp32", "int8"))
    print(f"{len(data.val)} validation and {len(data.test)} test images, and {SEEDS} seeds")
    for name, screen in (("fp32", None), ("int8", rough.scorer(data.val))):
        results = [
            s4ext.evolve(space, budget, exact.scorer(data.val), 10, 30, seed, screen=screen)
            for seed in range(SEEDS)
        ]
        winners = [result.best for result in results]
        for split in ("val", "test"):
            own = 100 * exact.accuracy(winners, getattr(data, split))
            print(f"{name}, {split}: {own.mean():.2f}% ±{own.std(ddof=1) / SEEDS**0.5:.2f}")
        print(f"{np.mean([len(result.history) for result in results]):.0f} of 300 scored in full")


def main() -> None:
    cases = {"dinov2": (dinov2, 10_000, 300), "vit": (vit, 900, 100)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, metavar="FOLDER")
    parser.add_argument("--part", action="append", choices=[*cases, "search"])
    parser.add_argument("--ranking-images", type=int, metavar="N")
    arguments = parser.parse_args()
    parts = arguments.part or [*cases, "search"]
    if arguments.data is None and set(parts) & set(cases):
        parser.error("the pretrained models need --data")
    for part in parts:
        print(f"\n{part}")
        if part == "search":
            search()
            continue
        build, tested, ranking = cases[part]
        case = build(arguments.data)
        accuracy(case, tested)
        ranks(case, arguments.ranking_images or ranking)


if __name__ == "__main__":
    main()
