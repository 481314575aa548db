"""12,000 Fashion-MNIST images, by Zalando Research. LICENSE.txt has the credit and the licence."""

from __future__ import annotations

from importlib.resources import files

import numpy as np
import torch

from s4ext.data.source import TensorSource

DEMO = "builtin:demo"
SIDE = 28
CLASS_NAMES = (
    "T-shirt/top",
    "Trouser",
    "Pullover",
    "Dress",
    "Coat",
    "Sandal",
    "Shirt",
    "Sneaker",
    "Bag",
    "Ankle boot",
)


def demo_splits() -> dict[str, TensorSource]:
    with (files(__name__) / "fashion_mnist.npz").open("rb") as file, np.load(file) as arrays:
        return {
            split: TensorSource(
                torch.from_numpy(arrays[f"{split}_images"])[:, None],
                torch.from_numpy(arrays[f"{split}_labels"]).long(),
            )
            for split in ("train", "test")
        }
