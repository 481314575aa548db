"""Images without labels are split by their content, as any others are."""

import io
import json
import pickle
import shutil
import warnings

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

import s4ext
from s4ext.data import as_source

PIXELS = np.random.default_rng(0).integers(256, size=(40, 8, 8, 3), dtype=np.uint8)


def files(root, folder_of=lambda number: ""):
    for number, pixels in enumerate(PIXELS):
        (root / folder_of(number)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(root / folder_of(number) / f"{number}.png")
    return root


def parquet(root, **columns):
    contents = [io.BytesIO() for _ in PIXELS]
    for pixels, file in zip(PIXELS, contents, strict=True):
        Image.fromarray(pixels).save(file, "png")
    root.mkdir()
    table = pa.table({"image": [file.getvalue() for file in contents], **columns})
    pq.write_table(table, root / "test.parquet")
    return root


def npz(root, **arrays):
    np.savez(root.with_suffix(".npz"), images=PIXELS, **arrays)
    return root.with_suffix(".npz")


def contents(data):
    return {name: sorted(split.identities.tolist()) for name, split in data.splits.items()}


def load(source, labelled):
    with warnings.catch_warnings(action="error", category=s4ext.S4Warning):
        return s4ext.load_data(source, labelled=labelled)


BARE = {
    "flat": files,
    "wrapped": lambda root: files(root, lambda n: "a/b" if n else ""),
    "named val": lambda root: files(root / "val"),
    "zip": lambda root: shutil.make_archive(str(root), "zip", files(root)),
    "parquet": parquet,
    "withheld": lambda root: parquet(root, label=[-1] * 40),
    "npz": npz,
    "array": lambda _: PIXELS,
    "tensors": lambda _: list(torch.from_numpy(PIXELS)),
    "dicts": lambda _: [{"image": Image.fromarray(pixels)} for pixels in PIXELS],
}
LABELLED = {
    "nested": lambda root: files(root, lambda n: f"{2020 + n % 2}/{n % 6}"),
    "parquet": lambda root: parquet(root, label=[0, 1] * 20),
    "npz": lambda root: npz(root, labels=np.arange(40) % 2),
    "pair": lambda _: (PIXELS, np.arange(40) % 2),
}


@pytest.mark.parametrize("layout", BARE)
def test_every_layout_without_labels_gives_the_same_splits(layout, tmp_path):
    source = BARE[layout](tmp_path / "photos")
    with pytest.raises(s4ext.S4Error, match=r"label|only one class"):
        s4ext.load_data(source)
    expected = contents(load(PIXELS, False))
    assert len({each for own in expected.values() for each in own}) == 40 and len(expected) == 3
    for labelled in (None, False):
        data = load(source, labelled)
        assert contents(data) == expected
        assert data.class_names == () and (data.val.labels == -1).all()


@pytest.mark.filterwarnings("ignore::s4ext.S4Warning")
@pytest.mark.parametrize("layout", LABELLED)
def test_labels_are_kept_unless_they_are_declined(layout, tmp_path):
    source = LABELLED[layout](tmp_path / "photos")
    assert len(s4ext.load_data(source, labelled=None).class_names) == 2
    assert contents(load(source, False)) == contents(load(PIXELS, False))


def test_folders_named_as_splits_stay_splits(tmp_path):
    data = load(files(tmp_path, lambda n: "test" if n < 7 else "train"), None)
    assert len(data.test) == 7 and data.held_out == ("val",)


def test_labels_that_cannot_be_read_are_not_dropped_in_silence(tmp_path):
    for source in (parquet(tmp_path / "a", kind=[0, 1] * 20), npz(tmp_path / "b", kind=[0])):
        with pytest.raises(s4ext.S4Error, match="kind"):
            load(source, None)
    with pytest.raises(s4ext.S4Error, match="one label for each"):
        load((PIXELS, np.arange(39)), None)
    with pytest.warns(s4ext.S4Warning, match="no labelled test split"):
        s4ext.load_data(files(tmp_path / "c", lambda n: "ab"[n % 2]), labelled=None)


def test_they_serve_whatever_needs_no_labels(tmp_path):
    split = pickle.loads(pickle.dumps(load(files(tmp_path), None).train))
    preprocessing = s4ext.Preprocessing(4, [0] * 3, [1] * 3, s4ext.Geometry("center"))
    source = as_source(split, preprocessing=preprocessing, labelled=False)
    assert source.read(slice(2))[0].shape[:2] == (2, 3)
    smaller = s4ext.load_data(tmp_path, image_size=2, labelled=False).train
    assert as_source(smaller, preprocessing=preprocessing, labelled=False).shape[-1] == 4
    with pytest.raises(s4ext.S4Error, match="without labels"):
        as_source(split, num_classes=2)


COCO = {
    "images": [{"id": 1, "file_name": "1.png"}],
    "annotations": [{"image_id": 1, "category_id": 1, "bbox": [0, 0, 4, 4]}],
    "categories": [{"id": 1, "name": "cat"}],
}


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("_annotations.coco.json", json.dumps(COCO), "COCO annotations"),
        ("labels.csv", "file,label\nx.jpg,0\ny.jpg,0\nz.jpg,1\nw.jpg,1", "no image .* x.jpg, 0"),
        ("train.csv", "id;label\n901;cat\n902;cat\n903;dog", "no image .* 901, cat"),
        ("labels.json", '{"x.jpg": "cat", "y.jpg": "cat"}', "no image .* x.jpg, cat"),
    ],
)
def test_a_file_of_labels_that_gives_none_is_named(tmp_path, name, text, message):
    flat, folders = files(tmp_path / "a"), files(tmp_path / "b", lambda n: "xy"[n % 2])
    for root in (flat, folders):
        (root / name).write_text(text)
    for labelled in (True, None):
        with pytest.raises(s4ext.S4Error, match=f"{name} .*{message}"):
            load(flat, labelled)
    with pytest.raises(s4ext.S4Warning, match=f"{name} .*{message}.* folders are the classes"):
        load(folders, True)
    assert load(flat, False).class_names == ()
