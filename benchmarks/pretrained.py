"""What the refit gains over plain slices, before and after a short training, and what it costs.

python -m benchmarks.pretrained DATA
"""

from __future__ import annotations

import argparse
import time
from typing import Any

import torch
import torch.nn.functional as F
from transformers import AutoModel

import s4ext

MODEL, SIZE = "facebook/dinov2-small", 84
CHOICES: dict[str, Any] = {"embed_dim": [320, 384], "num_heads": [4, 5, 6], "mlp_ratio": [2, 3, 4]}
SUBNETS = [
    s4ext.Subnet(width, 12, heads, ratio)
    for width, heads, ratio in ((384, 6, 4), (384, 5, 3), (384, 4, 2), (320, 4, 2))
]
FEW, RIDGE = 8, 1.0
TRAINING: dict[str, Any] = {"epochs": 2, "batch_size": 32, "lr": 1e-4, "relative_lr": True}


def with_a_head(folder: str, most: int | None = None) -> tuple[s4ext.Pretrained, s4ext.Data]:
    """The backbone, with a classifier that ridge regression fits to `most` training images."""
    backbone = s4ext.Pretrained(MODEL).model(SIZE)
    data = s4ext.load_data(folder, preprocessing=backbone.preprocessing)
    train = data.train.take(slice(most))
    x = s4ext.Evaluator(backbone).logits([backbone.subnet], train)[0].double()
    centred, targets = x - x.mean(0), 10 * F.one_hot(train.labels).double()
    gram = centred.T @ centred
    gram.diagonal().add_(RIDGE * gram.diagonal().mean())
    weight = torch.linalg.solve(gram, centred.T @ targets).T
    head = {"classifier.weight": weight.float(), "classifier.bias": (-weight @ x.mean(0)).float()}
    state = {f"dinov2.{k}": v for k, v in AutoModel.from_pretrained(MODEL).state_dict().items()}
    return s4ext.Pretrained(state | head, architecture=MODEL), data


def report(name: str, supernet: s4ext.Supernet, data: s4ext.Data, started: float) -> None:
    seconds = time.process_time() - started
    accuracies = s4ext.Evaluator(supernet).accuracy(SUBNETS, data.test)
    print(f"{name:>18}:", *(f"{each:6.1%}" for each in accuracies), f"{seconds:.0f} s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a few hundred labelled images in each of train and test")
    pretrained, data = with_a_head(parser.parse_args().data)
    space = pretrained.space(image_size=SIZE, **CHOICES)
    print(f"{len(data.train)} images to fit and {len(data.test)} to test. Times are the CPU's.")
    print("Parameters:", space.family.count_params(SUBNETS).tolist())
    for name, options, trains in (
        ("slices", {"order": False}, True),
        ("synthetic images", {}, False),
        (f"{FEW} images", {"images": data.train.read(slice(FEW))}, False),
        ("all images", {"images": data.train}, True),
    ):
        started = time.process_time()
        supernet = pretrained.supernet(space, **options)
        report(name, supernet, data, started)
        if trains:
            started = time.process_time()
            s4ext.train(supernet, data.train, **TRAINING)
            report("then trained", supernet, data, started)


if __name__ == "__main__":
    main()
