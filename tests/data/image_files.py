"""Writes image files, and reads a split back in a form that is easy to compare."""

import os
from pathlib import Path

import numpy as np

from s4ext.data.layouts.detect import read_path
from tests.data.parquet_files import encoded, noise


def write(path, contents):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(contents, str):
        contents = contents.encode()
    path.write_bytes(contents if isinstance(contents, bytes) else encoded(contents))


def write_images(root, names, seed=0):
    """Lossless whatever the names say. Gives each name's pixels."""
    images = dict(zip(names, noise(len(names), seed=seed), strict=True))
    for name, image in images.items():
        write(root / name, image)
    return images


def pixels(split):
    return split.images.permute(0, 2, 3, 1).numpy()


def classes_by_image(data, *splits):
    """From each image's bytes to the name of its class."""
    return {
        image.tobytes(): data.class_names[label]
        for split in (getattr(data, name) for name in splits)
        for image, label in zip(pixels(split), split.labels, strict=True)
    }


def expected_classes(images, class_of):
    return {np.asarray(image).tobytes(): class_of(name) for name, image in images.items()}


def touch(root, names):
    """Empty files, for tests of layouts that decode nothing."""
    for name in names:
        write(root / name, b"")


def read_labels(path, **options):
    """For each split, from each image's path below `path` to the name of its class."""
    return {
        split: {
            Path(os.path.relpath(name, path)).as_posix(): shard.class_names[label]
            for shard in shards
            for (name, _), label in zip(shard.images(), shard.labels, strict=True)
        }
        for split, shards in read_path(path, **options).items()
    }
