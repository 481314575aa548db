"""Writes small data sets in Hugging Face's Parquet layout."""

import json
from io import BytesIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image


def encoded(image, format="PNG", **options):
    file = BytesIO()
    picture = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    picture.save(file, format, **options)
    return file.getvalue()


def noise(count, side=8, channels=3, seed=0):
    """[count, side, side, channels], or without the last axis for greyscale."""
    shape = (count, side, side) + ((channels,) if channels > 1 else ())
    return np.random.default_rng(seed).integers(0, 256, shape, dtype=np.uint8)


def write_split(path, images, labels, names=None, columns=("img", "label")):
    files = [image if isinstance(image, bytes) else encoded(image) for image in images]
    cells = [{"bytes": contents, "path": f"{row}.png"} for row, contents in enumerate(files)]
    table = pa.table(dict(zip(columns, [cells, list(labels)], strict=True)))
    if names is not None:
        features = {columns[1]: {"names": list(names), "_type": "ClassLabel"}}
        metadata = {"huggingface": json.dumps({"info": {"features": features}})}
        table = table.replace_schema_metadata(metadata)
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path)
