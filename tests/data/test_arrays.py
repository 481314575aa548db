""".npz files and datasets."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset
from torchvision.datasets import ImageFolder
from torchvision.transforms import ToTensor

import s4ext
from s4ext.data import as_source, spool
from s4ext.data.layouts import npz
from s4ext.data.statistics import data_digest
from tests.data.image_files import pixels, write
from tests.data.parquet_files import noise

IMAGES, LABELS = noise(6), np.array([2, 0, 1, 1, 0, 2])
IMAGE_FORMS = {
    "channels last": IMAGES,
    "channels first": IMAGES.transpose(0, 3, 1, 2).copy(),
    "column-major": np.asfortranarray(IMAGES),
    "with alpha": np.concatenate([IMAGES, np.full_like(IMAGES[..., :1], 255)], -1),
    "0 to 1": IMAGES / 255,
    "half precision": (IMAGES / 255).astype(np.float16),
    "0.0 to 255.0": IMAGES.astype(np.float32),
    "int64": IMAGES.astype(np.int64),
    "16-bit": (IMAGES.astype(np.uint16) * 257).astype(">u2"),
}
LABEL_FORMS = {
    "column": LABELS[:, None].astype(np.uint8),
    "floats": LABELS.astype(float),
    "one-hot": np.eye(3)[LABELS],
    "names": np.array(["ant", "bee", "cat"])[LABELS],
    "bytes": np.array([b"ant", b"bee", b"cat"])[LABELS],
}
FORMS = {name: (images, LABELS) for name, images in IMAGE_FORMS.items()}
FORMS |= {name: (IMAGES, labels) for name, labels in LABEL_FORMS.items()}


def assert_is_the_original(split):
    assert np.array_equal(pixels(split), IMAGES)
    assert split.labels.tolist() == LABELS.tolist()


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_array_gives_the_same_split(tmp_path, monkeypatch, form):
    monkeypatch.setattr(npz, "_BYTES_AT_ONCE", 800)
    images, labels = FORMS[form]
    np.savez_compressed(tmp_path / "set.npz", images=images, labels=labels)
    assert_is_the_original(s4ext.load_data(tmp_path / "set.npz").train)
    assert_is_the_original(s4ext.load_data((images, labels)).train)


@pytest.mark.parametrize(
    "keys", [("x_{}", "y_{}"), ("{}_images", "{}_labels"), ("X_{}", "Y_{}"), ("{}_data", "{}_y")]
)
def test_keys_name_the_splits(tmp_path, keys):
    arrays = {"class_names": ["z", "y", "x"]}
    for seed, (split, count) in enumerate({"train": 6, "val": 1, "test": 2}.items()):
        images, labels = noise(count, seed=seed), LABELS[:count]
        arrays |= {keys[0].format(split): images, keys[1].format(split): labels}
    np.savez(tmp_path / "set.npz", **arrays)
    data = s4ext.load_data(tmp_path)
    assert_is_the_original(data.train)
    assert (len(data.val), len(data.test), data.class_names) == (1, 2, ("z", "y", "x"))


def test_files_name_the_splits_and_a_dark_one_keeps_its_scale(tmp_path):
    grey = noise(2, side=16, channels=1)
    np.savez(tmp_path / "train.npz", grey.astype(float), ["bee", "ant"])
    np.savez(tmp_path / "test.npz", np.ones((1, 16, 16)), ["bee"])
    data = s4ext.load_data(tmp_path, image_size=4)
    assert np.array_equal(data.train.images[0, 0], Image.fromarray(grey[0]).resize((4, 4)))
    assert data.test.images.unique().tolist() == [1] and data.test.labels.tolist() == [1]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"photos": IMAGES, "y": LABELS}, "and has photos, y"),
        ({"x": IMAGES, "images": IMAGES, "y": LABELS}, "both x and images"),
        ({"x": IMAGES, "y": LABELS[:5]}, "6 images, but y has 5"),
        ({"x": IMAGES.reshape(6, -1), "y": LABELS}, r"not \[6, 192\]"),
        ({"x": IMAGES / 128 - 1, "y": LABELS}, "without normalising"),
        ({"x": IMAGES * np.nan, "y": LABELS}, "from nan"),
        ({"x": IMAGES, "y": LABELS / 2}, "row 2: .* not 0.5"),
        ({"x": IMAGES, "y": LABELS - 1}, "label -1 is out of range"),
        ({"x": IMAGES, "y": np.ones((6, 3))}, "one class for each image"),
        ({"x": IMAGES, "y": LABELS.astype(object)}, "not of objects"),
        ({"x": IMAGES.astype(object), "y": LABELS}, "must be numbers"),
    ],
)
def test_wrong_arrays_are_refused(tmp_path, arrays, message):
    np.savez(tmp_path / "set.npz", **arrays)
    with pytest.raises(s4ext.S4Error, match=message):
        s4ext.load_data(tmp_path)


def test_a_damaged_archive_is_refused(tmp_path):
    np.savez(path := tmp_path / "set.npz", x=IMAGES, y=LABELS)
    whole = path.read_bytes()
    for damaged in (whole[:900], whole[:900] + bytes(8) + whole[908:]):
        path.write_bytes(damaged)
        with pytest.raises(s4ext.S4Error, match=r"cannot be read as \.npz"):
            s4ext.load_data(path)


class Once(IterableDataset):
    def __init__(self):
        self.samples = zip(map(Image.fromarray, IMAGES), LABELS.tolist(), strict=True)

    def __iter__(self):
        return self.samples


class Rows(list):
    """As Hugging Face's datasets are."""

    @property
    def features(self):
        return {"image": None, "label": SimpleNamespace(names=["z", "y", "x"])}


def test_a_dataset_is_read_in_one_pass_even_when_it_spills_to_disk(monkeypatch):
    monkeypatch.setattr(spool, "_MAX_BYTES_IN_MEMORY", 500)
    assert_is_the_original(s4ext.load_data(Once()).train)


def test_samples_may_be_dicts():
    rows = Rows({"image": image, "label": label} for image, label in Once())
    data = s4ext.load_data({"validation": rows})
    assert_is_the_original(data.val)
    assert data.class_names == ("z", "y", "x")
    assert torch.equal(as_source(rows).read(slice(None))[0], data.val.images)


@pytest.mark.parametrize("transform", [None, ToTensor()])
def test_image_folders_give_what_their_files_do_and_are_matched_by_name(tmp_path, transform):
    folders = ("train/ant", "train/bee", "train/cat", "val/cat", "test/bee", "test/cat")
    for number, folder in enumerate(folders):
        write(tmp_path / folder / "0.png", noise(1, side=20, seed=number)[0, : 7 + 2 * number])
    splits = {name: ImageFolder(tmp_path / name, transform) for name in ("train", "val", "test")}
    splits["val"] = Subset(splits["val"], [0])
    data = s4ext.load_data(splits, image_size=8)
    assert data.test.labels.tolist() == [1, 2]
    assert data_digest(data) == data_digest(s4ext.load_data(tmp_path, image_size=8))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (TensorDataset(-torch.ones(2, 3, 8, 8), torch.arange(2)), "sample 0: .*normalising"),
        ([(IMAGES[0] / 255, 0), (IMAGES[0] / 1, 1)], "sample 1: .*another scale"),
        ([{"photo": IMAGES[0]}], "needs the keys image and label"),
        ([], "at least one image"),
        ({"holdout": Once()}, r"not \['holdout'\]"),
        (DataLoader(Once()), r"pass its \.dataset"),
        (None, "not NoneType"),
    ],
)
def test_wrong_datasets_are_refused(data, message):
    with pytest.raises(s4ext.S4Error, match=message):
        s4ext.load_data(data)
