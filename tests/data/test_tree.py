import tempfile
import unicodedata
from io import BytesIO
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torchvision.datasets import ImageFolder

import s4ext
from s4ext.data.load import classes_and_channels
from s4ext.data.statistics import data_digest
from tests.data.image_files import (
    classes_by_image,
    expected_classes,
    pixels,
    read_labels,
    touch,
    write,
    write_images,
)
from tests.data.parquet_files import encoded, noise
from tests.pipeline import tiny

pytestmark = pytest.mark.filterwarnings("error::s4ext.S4Warning")


def tree(folders, count=2):
    return [f"{folder}/{number}.png" for folder in folders for number in range(count)]


def parent(name):
    return name.split("/")[-2]


def test_a_tree_reads_as_torchvision_reads_it(tmp_path):
    write_images(tmp_path / "test", tree(["dog", "Zebra", "cat", "cat/young"]))
    data, reference = s4ext.load_data(tmp_path), ImageFolder(tmp_path / "test")
    assert data.class_names == tuple(reference.classes)
    assert data.test.labels.tolist() == reference.targets
    assert np.array_equal(pixels(data.test), [np.array(image) for image, _ in reference])
    with pytest.raises(s4ext.S4Error, match="no labelled train split, only test"):
        classes_and_channels(tmp_path, ["train"])


@pytest.mark.parametrize(
    "folders",
    [
        ("train", "val", "test"),
        ("Training", "Validation", "TEST"),
        ("pets/train", "pets/valid", "pets/test"),
        ("seg_train/seg_train", "seg_val/seg_val", "seg_test/seg_test"),
        ("trainset", "valset", "testset"),
        ("TrainImages", "eval", "TestImages"),
        ("train2017", "dev", "holdout"),
    ],
)
def test_split_folders_keep_their_roles(tmp_path, folders):
    written = [write_images(tmp_path / f, tree("ab"), seed) for seed, f in enumerate(folders)]
    data = s4ext.load_data(tmp_path)
    for split, images in zip(("train", "val", "test"), written, strict=True):
        assert classes_by_image(data, split) == expected_classes(images, parent)


@settings(max_examples=15)
@given(st.lists(st.sets(st.sampled_from("abcde"), min_size=1), min_size=2, max_size=2))
def test_labels_never_shift_whichever_classes_a_split_lacks(present):
    with tempfile.TemporaryDirectory() as folder:
        names = tree([f"train/{name}" for name in "abcde"], 1)
        for split, classes in zip(("val", "test"), present, strict=True):
            names += tree([f"{split}/{name}" for name in sorted(classes)], 1)
        images = write_images(Path(folder), names)
        found = classes_by_image(s4ext.load_data(folder), "train", "val", "test")
    assert found == expected_classes(images, parent)


def test_labels_count_along_a_networks_classes(tmp_path):
    write_images(tmp_path / "val", tree(["bee", "cat"], 1))
    data = s4ext.load_data(tmp_path / "val", class_names=["cat", "ant", "bee"])
    assert (data.val.labels.tolist(), data.class_names) == ([2, 0], ("cat", "ant", "bee"))


def test_numbered_folders_count_by_value(tmp_path):
    write_images(tmp_path / "test", tree(range(12), 1))
    assert s4ext.load_data(tmp_path).class_names == tuple(map(str, range(12)))


def test_missing_splits_are_held_out_and_share_no_image(tmp_path):
    images = write_images(tmp_path, tree(["bus"], 40) + tree(["train"], 20))
    with pytest.warns(s4ext.S4Warning, match="8 of its 60 training images are held out"):
        data = s4ext.load_data(tmp_path)
    assert sum(map(len, data.splits.values())) == 60
    assert classes_by_image(data, "train", "val", "test") == expected_classes(images, parent)
    assert "8 test (held out)" in repr(data)


def test_a_run_needs_no_test_split(tmp_path):
    write_images(tmp_path / "data", tree(["train/a", "train/b", "val/a", "val/b"], 20))
    (tmp_path / "tiny.yaml").write_text(tiny.CONFIG)
    with pytest.warns(s4ext.S4Warning, match="held out"):
        result = tiny.run(tmp_path, tmp_path / "out", "explore.iterations=1")
    assert result["images"] == {"train": 35, "val": 40, "test": 5}


def test_a_messy_copy_gives_the_clean_result(tmp_path):
    classes, splits = ("café", "cafz", "猫"), ("train", "val", "test")
    images = write_images(tmp_path / "clean", tree([f"{s}/{c}" for s in splits for c in classes]))
    messy = tmp_path / "Données/unpacked"
    for number, (name, image) in enumerate(images.items()):
        name = name.replace("png", ("JPG", "jpeg", "PNG")[number % 3])
        write(messy / unicodedata.normalize("NFD" if "val" not in name else "NFC", name), image)
    for folder in (messy.parent, messy, messy / "train", messy / "train/猫"):
        for stray in (".DS_Store", "._0.jpg", "Thumbs.db", "desktop.ini", "notes.txt"):
            write(folder / stray, b"\0\5\26\7")
        write_images(folder, [".ipynb_checkpoints/0-checkpoint.png", "__MACOSX/train/a/0.png"])
    (messy / "train/New folder").mkdir()
    (messy / "train/猫/loop").symlink_to(messy / "train")
    clean, loaded = s4ext.load_data(tmp_path / "clean"), s4ext.load_data(messy.parent)
    assert data_digest(loaded) == data_digest(clean)


def test_linked_class_folders_are_followed(tmp_path):
    images = write_images(tmp_path / "elsewhere", tree("ab"))
    (tmp_path / "test").mkdir()
    for name in "ab":
        (tmp_path / "test" / name).symlink_to(tmp_path / "elsewhere" / name)
    data = s4ext.load_data(tmp_path / "test")
    assert classes_by_image(data, "test") == expected_classes(images, parent)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_exif_orientation_is_undone(tmp_path, orientation):
    upright = noise(1, side=12)[0, :8]
    turned = upright.transpose(1, 0, 2)
    # What the first row and column show, from the EXIF standard.
    views = [(v, v[:, ::-1], v[::-1, ::-1], v[::-1]) for v in (upright, turned)]
    stored = [*views[0], turned, turned[::-1], views[1][2], views[1][1]][orientation - 1]
    exif = Image.Exif()
    exif[0x0112] = orientation
    for format in ("PNG", "TIFF", "WEBP"):
        file = encoded(stored.copy(), format, exif=exif, lossless=True)
        write(tmp_path / f"test/a/0.{format}", file)
    whole = Image.fromarray(upright).resize((8, 8), Image.Resampling.BICUBIC)
    assert np.array_equal(pixels(s4ext.load_data(tmp_path).test), [whole] * 3)


def test_every_kind_of_grey_file_gives_the_same_pixels(tmp_path):
    grey = noise(1, channels=1)[0]
    deep, picture = grey.astype(np.uint16) * 257, Image.fromarray(grey)
    files = {
        "alpha.png": encoded(picture.convert("LA")),
        "palette.gif": encoded(picture, "GIF"),
        "deep.png": encoded(deep),
        "deep.tif": encoded(deep.astype(">u2"), "TIFF"),
        "deep.pgm": b"P5 8 8 65535\n" + deep.astype(">u2").tobytes(),
        "float.tif": encoded(grey.astype(np.float32) / 255, "TIFF"),
        "int.tif": encoded(grey.astype(np.int32), "TIFF"),
    }
    for name, contents in files.items():
        write(tmp_path / "test/a" / name, contents)
    assert np.array_equal(s4ext.load_data(tmp_path).test.images, [[grey]] * len(files))


def test_cmyk_and_progressive_jpegs_of_any_size_keep_their_colour(tmp_path):
    colour = (200, 30, 90)
    cmyk = Image.new("RGB", (40, 25), colour).convert("CMYK")
    write(tmp_path / "test/a/0.jpg", encoded(cmyk, "JPEG", quality=95))
    write(
        tmp_path / "test/a/1.jpg",
        encoded(Image.new("RGB", (5, 9), colour), "JPEG", progressive=True),
    )
    loaded = pixels(s4ext.load_data(tmp_path, image_size=16).test)
    assert loaded.shape == (2, 16, 16, 3) and np.abs(loaded - np.array(colour)).max() <= 2


def test_all_broken_images_are_named_at_once(tmp_path):
    write_images(tmp_path, tree(["train/a", "train/b", "test/a"]))
    write(tmp_path / "train/a/!empty.jpg", b"")
    write(tmp_path / "train/b/page.jpg", b"<html>")
    write(tmp_path / "test/a/cut.jpg", encoded(noise(1, side=64)[0], "JPEG")[:-500])
    (tmp_path / "test/a/gone.png").symlink_to("nowhere")
    with pytest.raises(s4ext.S4Error, match=r"(?s)4 images.*empty.*page.*a/cut\.jpg.*gone"):
        s4ext.load_data(tmp_path)


@pytest.mark.parametrize("extra", ["cover.png", "test/0.png", "train/0.png", "train/a/scan.dcm"])
def test_what_is_left_out_is_named(tmp_path, extra):
    write_images(tmp_path, [*tree(["train/a", "train/b", "val/a"]), extra])
    with pytest.warns(s4ext.S4Warning, match=f"{extra} is left out"):
        assert len(s4ext.load_data(tmp_path).train) == 4


@pytest.mark.parametrize(
    ("folders", "message"),
    [
        (["."], "no labelled images"),
        (["train", "test"], "no labelled images"),
        (["images"], "only one class folder, images"),
        (["train/a", "train/b", "test/c"], "class 'c', which .*train lacks"),
        (["train/steam", "bus/city"], "could be a split, or a class like bus"),
        (["val/a", "valid/a"], "both val and valid"),
        (["cat/train", "cat/test", "dog/train", "dog/test"], "cat holds the splits test and train"),
        (
            ["x/cat", "x/dog", "y/cat", "y/dog"],
            "x and y .* could be splits, .* cat and dog, or classes",
        ),
        (["train/a", "train/b", "augmented/a"], "a split of its own or part of that one"),
        (["pets/cat", "pets/dog", "samples"], "could be the data, .* or a class like samples"),
        (["train_photos", "test_photos"], "named as splits"),
        (["cat", "dog", "test"], "test could hold images without labels, or be a class"),
        (["images", "masks"], "images could hold images without labels"),
    ],
)
def test_unclear_trees_are_refused(tmp_path, folders, message):
    write_images(tmp_path, tree(folders))
    with pytest.raises(s4ext.S4Error, match=message):
        s4ext.load_data(tmp_path)


def test_real_photos_give_the_same_pixels_as_files_and_as_parquet(reference_data, tmp_path):
    table = pq.read_table(reference_data / "imagenet-sample/test.parquet").slice(0, 40)
    pq.write_table(table, tmp_path / "test.parquet")
    files = [cell["bytes"] for cell in table["image"].to_pylist()]
    for row, contents in enumerate(files):
        write(tmp_path / f"tree/test/{row}/photo.JPEG", contents)
    expected = [Image.open(BytesIO(f)).convert("RGB").resize((64, 64)) for f in files]
    from_tree = s4ext.load_data(tmp_path / "tree", image_size=64).test
    from_table = s4ext.load_data(tmp_path / "test.parquet", image_size=64)
    order = from_tree.labels.argsort()
    assert np.array_equal(pixels(from_tree)[order], expected)
    assert torch.equal(from_tree.images[order], from_table.test.images)
    assert len(from_table.class_names) == 1000


@pytest.mark.parametrize(
    ("train", "test"),
    [("train", "eval"), ("train", "essai"), ("learn", "test"), ("trainval", "test")],
)
def test_a_folder_with_the_same_classes_as_a_split_is_the_other_one(tmp_path, train, test):
    files = {"train": tree([f"{train}/a", f"{train}/b"], 3), "test": tree([f"{test}/b"])}
    touch(tmp_path, files["train"] + files["test"])
    assert read_labels(tmp_path) == {s: {f: parent(f) for f in own} for s, own in files.items()}


@pytest.mark.parametrize(
    "folders",
    [
        ["valid", "invalid"],
        ["test tube", "bullet train", "cat"],
        ["cat/images", "dog/images"],
        ["cat/siamese", "cat/manx", "dog/pug", "dog/collie"],
        ["train/ill/men", "train/ill/women", "train/well/men", "train/well/women"],
        ["test_data/cat", "test_data/dog"],
    ],
)
def test_classes_that_resemble_splits_stay_classes(tmp_path, folders):
    touch(tmp_path, files := tree(folders))
    level = folders[0].startswith(("train/", "test_data/"))
    assert read_labels(tmp_path) == {"train": {name: name.split("/")[level] for name in files}}


def test_an_image_is_known_by_its_contents_where_its_name_says_nothing(tmp_path):
    names = {"1": "JPEG", "2.3.4": "PNG", "a.jpg_large": "WEBP", "b.php": "GIF", "c": "TIFF"}
    for name, format in (names | {"d": "BMP", "e": "PPM", "1.jpg.part": "JPEG"}).items():
        write(tmp_path / "test/cow" / name, encoded(noise(1)[0], format))
    write(tmp_path / "test/cow/LICENSE", "BMW owns these")
    with pytest.warns(s4ext.S4Warning, match="part and 1 more are left out"):
        assert len(s4ext.load_data(tmp_path).test) == 7


def test_a_class_in_a_format_that_is_not_read_does_not_vanish(tmp_path):
    touch(tmp_path, [*tree("ab"), "c/scan.dcm"])
    with (
        pytest.warns(s4ext.S4Warning),
        pytest.raises(s4ext.S4Error, match=r"c has only .*scan\.dcm"),
    ):
        read_labels(tmp_path)


def test_a_run_of_format_1_finds_the_images_and_classes_that_it_had(tmp_path):
    touch(tmp_path, files := tree(["trainset/a", "trainset/b", "testset/a"]))
    write(tmp_path / "trainset/a/no ending", noise(1)[0])
    write(tmp_path / "labels.csv", "\n".join(f"{name},{name[-5]}" for name in files))
    assert read_labels(tmp_path, format_1=True) == {"train": {f: f.split("/")[0] for f in files}}
