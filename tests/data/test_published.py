"""Tiny ImageNet, SUN397 and CIFAR, laid out as their archives are."""

import hashlib
import pickle
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest
from torchvision import datasets

import s4ext
from tests.data.image_files import classes_by_image, expected_classes, pixels, write, write_images
from tests.data.parquet_files import noise

WNIDS = ("n03", "n01", "n02")
VAL = {"val_0.JPEG": "n03", "val_1.JPEG": "n02", "val_10.JPEG": "n03", "val_2.JPEG": "n01"}
SCENES = ("/a/abbey", "/a/apartment_building/outdoor", "/b/bakery/shop", "/t/train_railway")


def write_tiny_imagenet(root):
    names = [f"train/{w}/images/{w}_{i}.JPEG" for w in WNIDS for i in range(10)]
    train = write_images(root, names)
    for wnid in WNIDS:
        write(root / f"train/{wnid}/{wnid}_boxes.txt", f"{wnid}_0.JPEG\t0\t0\t7\t7\n")
    write(root / "wnids.txt", "\n".join(WNIDS))
    write(root / "words.txt", "n01\tgoldfish, Carassius auratus\n")
    write_images(root, ["test/images/test_0.JPEG"], seed=1)
    lines = [f"{name}\t{wnid}\t0\t0\t7\t7\n" for name, wnid in VAL.items()]
    write(root / "val/val_annotations.txt", "".join(lines[::-1]))
    return train, write_images(root / "val/images", VAL, seed=2)


@pytest.mark.filterwarnings("error::s4ext.S4Warning")
@pytest.mark.parametrize("state", ["as unpacked", "sorted into classes", "saved on Windows"])
def test_tiny_imagenets_val_is_its_test_split(tmp_path, state):
    root = tmp_path / "tiny-imagenet-200"
    train, val = write_tiny_imagenet(root)
    if state == "sorted into classes":
        for name, wnid in VAL.items():
            (root / "val" / wnid).mkdir(exist_ok=True)
            (root / "val/images" / name).rename(root / "val" / wnid / name)
    if state == "saved on Windows":
        path = root / "val/val_annotations.txt"
        path.write_text(path.read_text() + "\n", encoding="utf-8-sig", newline="\r\n")
    for data in map(s4ext.load_data, (root, tmp_path)):
        assert data.class_names == ("n01", "n02", "n03") and data.held_out == ("val",)
        assert classes_by_image(data, "test") == expected_classes(val, VAL.get)
        assert classes_by_image(data, "train", "val") == expected_classes(train, lambda n: n[6:9])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("val_1.", "val_7.", r"no line for val_1\.JPEG"),
        ("val_1.", "val_0.", r"line 4: val_0\.JPEG already has the class n02"),
        ("val_0", "gone.JPEG n01\nval_0", r"lists gone\.JPEG, which is missing"),
        ("\t", ",", "line 1: expected a file and its class"),
        ("n02", "n09", "class 'n09'"),
    ],
)
def test_wrong_annotations_are_refused(tmp_path, old, new, message):
    write_tiny_imagenet(tmp_path)
    path = tmp_path / "val/val_annotations.txt"
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(s4ext.S4Error, match=message):
        s4ext.load_data(tmp_path)


def test_real_tiny_imagenet_files_match_their_parquet(reference_data, tmp_path):
    table = pq.read_table(reference_data / "tiny-imagenet/test.parquet").slice(0, 200)
    pq.write_table(table, tmp_path / "test.parquet")
    expected, root = s4ext.load_data(tmp_path), tmp_path / "tiny"
    classes = [f"n{label:08}" for label in table["label"].to_pylist()]
    for row, cell in enumerate(table["image"].to_pylist()):
        write(root / f"train/{classes[row]}/images/{row}.JPEG", cell["bytes"])
        write(root / f"val/images/val_{row:03}.JPEG", cell["bytes"])
    lines = (f"val_{row:03}.JPEG\t{wnid}\t0\t0\t63\t63" for row, wnid in enumerate(classes))
    write(root / "val/val_annotations.txt", "\n".join(lines))
    data = s4ext.load_data(root)
    assert np.array_equal(data.test.images, expected.test.images)
    assert [data.class_names[label] for label in data.test.labels] == classes


def write_sun397(root):
    write(root / "ClassName.txt", "\n".join(SCENES) + "\n")
    write(root / "README.txt", "SUN397")
    return write_images(root, [f"{scene[1:]}/sun_{i}.jpg" for scene in SCENES for i in range(6)])


def scene_of(name):
    return name[2 : name.rindex("/")]


def test_sun397s_classes_lie_at_two_depths(tmp_path):
    images = write_sun397(tmp_path / "SUN397")
    with pytest.warns(s4ext.S4Warning, match="held out"):
        data = s4ext.load_data(tmp_path)
    reference = datasets.SUN397(tmp_path)
    assert data.class_names == tuple(reference.classes)
    found = classes_by_image(data, "train", "val", "test")
    assert found == {image.tobytes(): reference.classes[label] for image, label in reference}
    assert found == expected_classes(images, scene_of)


@pytest.mark.parametrize("folder", ["Partitions", "SUN397", "SUN397/Partitions"])
def test_sun397s_first_partition_is_used_if_it_is_there(tmp_path, folder):
    images = write_sun397(tmp_path / "SUN397")
    train = {name: image for name, image in images.items() if name[-5] in "012"}
    test = {name: image for name, image in images.items() if name[-5] in "34"}
    write(tmp_path / folder / "ClassName.txt", "\n".join(SCENES))
    write(tmp_path / folder / "Training_01.txt", "".join(f"/{name}\r\n" for name in train))
    with pytest.raises(s4ext.S4Error, match="needs both"):
        s4ext.load_data(tmp_path)
    write(tmp_path / folder / "Testing_01.txt", "".join(f"/{name}\n" for name in test))
    data = s4ext.load_data(tmp_path)
    assert classes_by_image(data, "train", "val") == expected_classes(train, scene_of)
    assert classes_by_image(data, "test") == expected_classes(test, scene_of)

    (tmp_path / "SUN397/a/abbey/sun_4.jpg").unlink()
    with pytest.raises(s4ext.S4Error, match=r"Testing_01\.txt, line 2: .*abbey/sun_4"):
        s4ext.load_data(tmp_path)


@pytest.fixture(params=["CIFAR10", "CIFAR100"])
def cifar(request, tmp_path, monkeypatch):
    """A small CIFAR whose checksums torchvision accepts, and a record of its downloads."""
    kind, downloads = getattr(datasets, request.param), []
    images, key = noise(12, side=32), "labels" if request.param == "CIFAR10" else "fine_labels"

    def saved(name, contents):
        write(tmp_path / kind.base_folder / name, pickled := pickle.dumps(contents))
        return hashlib.md5(pickled).hexdigest()

    # A row is an image's red values, then its green, then its blue.
    for files, own in {"train_list": ~images, "test_list": images}.items():
        batch = {"data": own.transpose(0, 3, 1, 2).reshape(12, -1), key: [2, 0, 1] * 4}
        monkeypatch.setattr(kind, files, [[n, saved(n, batch)] for n, _ in getattr(kind, files)])
    checksum = saved(kind.meta["filename"], {kind.meta["key"]: ["z", "y", "x"]})
    monkeypatch.setitem(kind.meta, "md5", checksum)
    monkeypatch.setattr(kind, "download", lambda self: downloads.append(self.root))
    return kind, images, downloads


def test_cifar_is_read_from_its_folder_with_no_download(cifar, tmp_path):
    kind, images, downloads = cifar
    zipped = shutil.make_archive(tmp_path / "cifar", "zip", tmp_path, kind.base_folder)
    for data in map(s4ext.load_data, (tmp_path, tmp_path / kind.base_folder, zipped)):
        assert np.array_equal(pixels(data.test), images)
        assert data.test.labels.tolist() == [2, 0, 1] * 4 and data.class_names == ("z", "y", "x")
        assert len(data.train) + len(data.val) == 12 * len(kind.train_list)
    write(tmp_path / kind.base_folder / kind.test_list[0][0], b"cut short")
    with pytest.raises(s4ext.S4Error, match="differs from the official"):
        s4ext.load_data(tmp_path)
    assert not downloads


def test_cifar_is_downloaded_only_by_name(cifar, tmp_path, monkeypatch):
    kind, images, downloads = cifar
    monkeypatch.setenv("S4EXT_DATA_CACHE", str(tmp_path))
    data = s4ext.load_data(f"torchvision:{kind.__name__.lower()}")
    assert np.array_equal(pixels(data.test), images) and downloads == [tmp_path]
    with pytest.raises(s4ext.S4Error, match="use torchvision:cifar10 or"):
        s4ext.load_data("torchvision:mnist")


def test_an_archive_is_to_be_unpacked(tmp_path):
    write(tmp_path / "cifar-10-python.tar.gz", b"")
    with pytest.raises(s4ext.S4Error, match=r"unpack cifar-10-python\.tar\.gz first"):
        s4ext.load_data(tmp_path)
