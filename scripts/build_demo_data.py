"""Rebuild the demo's images from Fashion-MNIST's four idx files.

`apt-get install dataset-fashion-mnist` puts them in the default folder.
"""

import argparse
import gzip
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

TARGET = Path(__file__).parents[1] / "s4ext/data/demo/fashion_mnist.npz"
FILE_PREFIX_AND_IMAGES_PER_CLASS = {"train": ("train", 1000), "test": ("t10k", 200)}


def read_idx(path: Path) -> NDArray[np.uint8]:
    contents = gzip.decompress(path.read_bytes())
    shape = np.frombuffer(contents, ">u4", count=contents[3], offset=4)
    return np.frombuffer(contents, np.uint8, offset=4 + shape.nbytes).reshape(shape)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default="/usr/share/datasets/fashion-mnist")
    folder = parser.parse_args().folder
    arrays = {}
    for split, (prefix, per_class) in FILE_PREFIX_AND_IMAGES_PER_CLASS.items():
        images = read_idx(folder / f"{prefix}-images-idx3-ubyte.gz")
        labels = read_idx(folder / f"{prefix}-labels-idx1-ubyte.gz")
        firsts = [np.flatnonzero(labels == label)[:per_class] for label in np.unique(labels)]
        rows = np.sort(np.concatenate(firsts))
        arrays |= {f"{split}_images": images[rows], f"{split}_labels": labels[rows]}
    np.savez_compressed(TARGET, **arrays)


if __name__ == "__main__":
    main()
