"""A zip gives what the folder that it unpacks to gives."""

import shutil
import zipfile

import numpy as np
import pytest

import s4ext
from s4ext.data.layouts import archive
from s4ext.data.statistics import data_digest
from tests.data.image_files import read_labels, write, write_images
from tests.data.parquet_files import encoded, noise, write_split
from tests.data.test_published import write_sun397, write_tiny_imagenet

pytestmark = pytest.mark.filterwarnings("ignore::s4ext.S4Warning")


def class_folders(root):
    names = ["1.png", "1 copy.png", "10.png", "no ending"]
    write_images(
        root, [f"{s}/{c}/{n}" for s in ("train", "test") for c in ("é", "猫") for n in names]
    )


def table(root):
    write_images(root, [f"train/{number}.png" for number in range(6)])
    write(root / "train.csv", "id,label\n" + "\n".join(f"{n},{'ab'[n % 2]}" for n in range(6)))


def parquet(root):
    write_split(root / "data/test-00000-of-00001.parquet", noise(4), [0, 1, 1, 0], "ab")


def npz(root):
    root.mkdir(parents=True)
    np.savez_compressed(root / "test.npz", x=noise(4), y=[0, 1, 1, 0])


def digest(path):
    return data_digest(s4ext.load_data(path))


@pytest.mark.parametrize("wrapper", ["", "My data/"])
@pytest.mark.parametrize(
    "layout", [class_folders, table, parquet, npz, write_tiny_imagenet, write_sun397]
)
def test_every_layout_is_read_in_place(tmp_path, layout, wrapper):
    layout(root := tmp_path / "unpacked")
    (tmp_path / "download").mkdir()
    with zipfile.ZipFile(
        path := tmp_path / "download/set.ZIP", "w", zipfile.ZIP_DEFLATED
    ) as zipped:
        for file in sorted(root.rglob("*"), reverse=True):
            zipped.write(file, name := f"{wrapper}{file.relative_to(root)}")
            zipped.writestr(f"__MACOSX/{name}", b"\0\5\26\7")
    assert digest(path) == digest(path.parent) == digest(root)
    assert list(path.parent.iterdir()) == [path]


def test_a_zip_for_each_split_may_lie_beside_the_table(tmp_path):
    table(tmp_path)
    unpacked = digest(tmp_path)
    shutil.make_archive(tmp_path / "train", "zip", tmp_path, "train")
    assert digest(tmp_path) == unpacked
    shutil.rmtree(tmp_path / "train")
    assert digest(tmp_path) == unpacked


@pytest.mark.parametrize("encoding", ["utf-8", "cp437"])
def test_names_are_read_as_macos_and_windows_write_them(tmp_path, encoding):
    spelt = "café".encode(encoding)
    with zipfile.ZipFile(path := tmp_path / "test.zip", "w") as zipped:
        zipped.writestr("#" * len(spelt) + "\\1.png", b"")
        zipped.writestr("./tea/1.png", b"")
        zipped.writestr("../outside/1.png", b"")
    path.write_bytes(path.read_bytes().replace(b"#" * len(spelt), spelt))
    assert list(read_labels(path)["test"].values()) == ["café", "tea"]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("cut short", "cannot be read as a zip archive"),
        ("flipped bits", r"test\.zip/a/1\.png cannot be read: Bad CRC"),
        ("password", "needs a password"),
        ("Deflate64", "unpack the archive first"),
        ("too large", r"a/1\.png unpacks to more than"),
    ],
)
def test_a_zip_that_cannot_be_read_says_why(tmp_path, monkeypatch, fault, message):
    with zipfile.ZipFile(path := tmp_path / "test.zip", "w") as zipped:
        zipped.writestr("a/1.png", encoded(noise(1)[0]))
        zipped.filelist[0].flag_bits |= fault == "password"
        zipped.filelist[0].compress_type = 9 if fault == "Deflate64" else 0
    if fault == "too large":
        monkeypatch.setattr(archive, "MAX_MEMBER_BYTES", 99)
    whole = path.read_bytes()
    damaged = {"cut short": whole[:200], "flipped bits": whole.replace(b"IDAT", b"idat")}
    path.write_bytes(damaged.get(fault, whole))
    with pytest.raises(s4ext.S4Error, match=message):
        s4ext.load_data(path)
