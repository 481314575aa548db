from io import BytesIO

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

import s4ext
from s4ext.data.load import classes_and_channels
from tests.data.parquet_files import encoded, noise, write_split


def channels_first(images):
    return torch.from_numpy(images).permute(0, 3, 1, 2)


def test_each_split_keeps_its_pixels_and_labels(tmp_path):
    written = {"train": noise(6, seed=1), "validation": noise(3, seed=2), "test": noise(3, seed=3)}
    for name, images in written.items():
        write_split(tmp_path / f"{name}.parquet", images, [2, 0, 1] * (len(images) // 3), "abc")
    reports = []
    data = s4ext.load_data(tmp_path, on_progress=lambda *report: reports.append(report))
    for split, images in zip((data.train, data.val, data.test), written.values(), strict=True):
        assert torch.equal(split.images, channels_first(images))
        assert split.labels[:3].tolist() == [2, 0, 1]
    assert data.class_names == ("a", "b", "c")
    assert reports == [(6, 12), (9, 12), (12, 12)]
    assert classes_and_channels(tmp_path) == (3, 3)


def test_large_files_keep_their_order_across_threads(tmp_path):
    images = noise(12, side=64)
    write_split(tmp_path / "test.parquet", images, range(12))
    assert torch.equal(s4ext.load_data(tmp_path).test.images, channels_first(images))


def test_shards_join_in_order_and_strays_are_ignored(tmp_path):
    images, columns = noise(4), ("image", "fine_label")
    for shard in (1, 0):
        rows = slice(2 * shard, 2 * shard + 2)
        path = tmp_path / f"data/test-0000{shard}-of-00002.parquet"
        write_split(path, images[rows], range(4)[rows], columns=columns)
    (tmp_path / "data/._test-00000-of-00002.parquet").write_bytes(b"resource fork")
    (tmp_path / ".DS_Store").write_bytes(b"")
    test = s4ext.load_data(tmp_path).test
    assert torch.equal(test.images, channels_first(images))
    assert test.labels.tolist() == [0, 1, 2, 3]

    path.unlink()
    with pytest.raises(s4ext.S4Error, match="one of 2 shards"):
        s4ext.load_data(tmp_path)


@pytest.mark.parametrize("stored_as", ["numbers", "names"])
def test_labels_follow_their_class_names_across_splits(tmp_path, stored_as):
    splits = {"train": ["ant", "bee", "cat"], "val": ["cat", "ant"], "test": ["cat", "bee"]}
    for split, names in splits.items():
        labels = (range(len(names)), names) if stored_as == "numbers" else (names,)
        write_split(tmp_path / f"{split}.parquet", noise(len(names), seed=len(split)), *labels)
    data = s4ext.load_data(tmp_path)
    for split, names in splits.items():
        assert [data.class_names[label] for label in getattr(data, split).labels] == names


def test_modes_and_exif_rotation_give_the_clean_pixels(tmp_path):
    clean = noise(1)[0]
    image, exif = Image.fromarray(clean), Image.Exif()
    exif[0x0112] = 6  # Turn it clockwise for display.
    palette = Image.fromarray(np.arange(64, dtype=np.uint8).reshape(8, 8))
    palette.putpalette(clean.tobytes())
    files = [
        encoded(image.convert("RGBA")),
        encoded(image.convert("CMYK"), "TIFF"),
        encoded(palette),
        encoded(np.rot90(clean).copy(), exif=exif),
    ]
    write_split(tmp_path / "test.parquet", files, [0] * len(files))
    for loaded in s4ext.load_data(tmp_path).test.images:
        assert np.array_equal(loaded.permute(1, 2, 0), clean)


def test_greyscale_has_one_channel_unless_it_is_mixed_with_colour(tmp_path):
    grey = noise(1, channels=1)[0]
    write_split(tmp_path / "grey/test.parquet", [grey, grey.astype(np.uint16) * 257], [0, 0])
    write_split(tmp_path / "mixed/test.parquet", [grey, noise(1)[0]], [0, 0])
    assert np.array_equal(s4ext.load_data(tmp_path / "grey").test.images, [[grey], [grey]])
    assert np.array_equal(s4ext.load_data(tmp_path / "mixed").test.images[0], [grey] * 3)


def test_images_shrink_to_the_size_asked_for_but_never_grow(tmp_path):
    images = noise(2, side=16)
    write_split(tmp_path / "test.parquet", images, [0, 1])
    expected = Image.fromarray(images[0]).resize((4, 4), Image.Resampling.BICUBIC)
    shrunk = s4ext.load_data(tmp_path, image_size=4).test.images
    assert np.array_equal(shrunk[0].permute(1, 2, 0), expected)
    assert s4ext.load_data(tmp_path, image_size=224).test.images.shape == (2, 3, 16, 16)


@pytest.mark.parametrize(
    ("split", "message"),
    [
        ({"images": [noise(1)[0], b"<html>"]}, r"row 1 \(1.png\) is a broken image"),
        ({"images": [noise(1)[0], encoded(noise(1)[0])[:90]]}, "row 1 .* broken image"),
        ({"labels": [0, 2], "names": "ab"}, "row 1: label 2 is out of range"),
        ({"labels": [0, None]}, "row 1: the label is missing"),
        ({"labels": [0.0, 1.0]}, "integers or names, not 0.0"),
        ({"columns": ("photo", "label")}, "img or image, and has photo"),
    ],
)
def test_bad_data_is_refused_with_its_place(tmp_path, split, message):
    write_split(tmp_path / "train.parquet", **{"images": noise(2), "labels": [0, 1]} | split)
    with pytest.raises(s4ext.S4Error, match=message):
        s4ext.load_data(tmp_path)


def test_bad_folders_are_refused(tmp_path):
    with pytest.raises(s4ext.S4Error, match="does not exist"):
        s4ext.load_data(tmp_path / "missing")
    with pytest.raises(s4ext.S4Error, match="no labelled images"):
        s4ext.load_data(tmp_path)
    (tmp_path / "train.parquet").write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(s4ext.S4Error, match="cannot be read as Parquet"):
        s4ext.load_data(tmp_path)


def test_a_class_that_training_lacks_is_refused(tmp_path):
    write_split(tmp_path / "train.parquet", noise(2), ["ant", "bee"])
    write_split(tmp_path / "test.parquet", noise(2), ["ant", "yak"])
    with pytest.raises(s4ext.S4Error, match="class 'yak'"):
        s4ext.load_data(tmp_path)


def test_withheld_labels_are_no_test_split(tmp_path):
    write_split(tmp_path / "train.parquet", noise(10), [0, 1] * 5)
    write_split(tmp_path / "test.parquet", noise(2), [-1, -1])
    with pytest.warns(s4ext.S4Warning, match="no labelled test split, so 2 of its 10"):
        assert s4ext.load_data(tmp_path).held_out == ("val", "test")


def test_too_few_images_to_hold_out_still_load_but_cannot_be_run(tmp_path):
    write_split(tmp_path / "train.parquet", noise(2), [0, 1])
    write_split(tmp_path / "test.parquet", noise(2, seed=1), [0, 1])
    data = s4ext.load_data(tmp_path)
    assert len(data.train) == 2
    for ask in (lambda: data.val, lambda: classes_and_channels(tmp_path, ["train", "test"])):
        with pytest.raises(s4ext.S4Error, match=r"val split, .* too few"):
            ask()


def test_one_parquet_file_is_a_data_set(tmp_path):
    write_split(tmp_path / "pets.parquet", noise(3), ["b", "a", "b"])
    for path in (tmp_path, tmp_path / "pets.parquet"):
        assert s4ext.load_data(path).train.labels.tolist() == [1, 0, 1]


def test_bare_numbers_take_the_names_given(tmp_path):
    write_split(tmp_path / "test.parquet", noise(2), [2, 0])
    data = s4ext.load_data(tmp_path, class_names=["z", "y", "x", "w"])
    assert (data.test.labels.tolist(), len(data.class_names)) == ([2, 0], 4)
    with pytest.raises(s4ext.S4Error, match=r"class '2', which the class list \['.*'\] lacks"):
        s4ext.load_data(tmp_path, class_names=["z", "y"])


def test_the_demo_is_balanced_and_its_splits_share_no_image():
    data = s4ext.load_data("builtin:demo")
    splits = (data.train, data.val, data.test)
    assert [split.labels.bincount().tolist() for split in splits] == [
        [each] * 10 for each in (900, 100, 200)
    ]
    assert data.train.images.shape[1:] == (1, 28, 28)
    assert len({image.tobytes() for split in splits for image in split.images.numpy()}) == 12_000


def test_real_files_decode_as_pillow_does(reference_data, tmp_path):
    table = pq.read_table(reference_data / "tiny-imagenet/test.parquet").slice(0, 400)
    pq.write_table(table, tmp_path / "test.parquet")
    pictures = [Image.open(BytesIO(cell["bytes"])) for cell in table["image"].to_pylist()]
    assert {picture.mode for picture in pictures} == {"L", "RGB"}
    data = s4ext.load_data(tmp_path)
    expected = np.stack([picture.convert("RGB") for picture in pictures])
    assert torch.equal(data.test.images, channels_first(expected))
    assert data.test.labels.tolist() == table["label"].to_pylist()
    assert len(data.class_names) == 200
