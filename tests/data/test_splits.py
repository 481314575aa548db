"""What is held out depends on each image's content, and on nothing else."""

import numpy as np
import pytest
from PIL import Image

import s4ext
from s4ext.data import division
from s4ext.data.identity import identity_of
from s4ext.seen import Seen
from tests.data.image_files import pixels, write
from tests.data.parquet_files import encoded, noise

pytestmark = pytest.mark.filterwarnings("ignore:.*held out")


def places(data):
    """From each image's bytes to the splits that have it."""
    found = {}
    for name, split in data.splits.items():
        for image in pixels(split):
            found.setdefault(image.tobytes(), set()).add(name)
    return found


def divided(labels, identities, seed=0, seen=None):
    rows = division.by_content({"train": labels}, identities, seed, seen or Seen()).rows
    assert sorted(np.concatenate(list(rows.values()))) == list(range(len(labels)))
    return {name: set(identities[own].tolist()) for name, own in rows.items()}, rows


def random_identities(generator, count):
    return generator.integers(-(2**63), 2**63, count)


def test_about_a_tenth_is_held_out_by_seed_with_its_labels():
    images = noise(2000, side=4)
    labels = images[:, 0, 0, 0] % 3
    data, again, other = (s4ext.load_data((images, labels), seed=seed) for seed in (0, 0, 1))
    assert data.held_out == ("val", "test") and len(places(data)) == 2000
    assert 160 < len(data.val) < 240 and 160 < len(data.test) < 240
    for split in data.splits.values():
        assert split.labels.tolist() == (split.images[:, 0, 0, 0] % 3).tolist()
    assert places(data) == places(again) != places(other)


def test_identities_and_lots_are_those_that_stored_supernets_have():
    ramp = np.arange(12, dtype=np.uint8).reshape(3, 4)
    assert identity_of(Image.fromarray(ramp)) == identity_of(ramp[None]) == -8117617753662791344
    held = divided(np.zeros(40, int), np.arange(40))[0]
    assert (held["val"], held["test"]) == ({33, 2, 39, 14, 23, 25}, {13, 29, 15})


@pytest.mark.parametrize("seed", range(3))
def test_copies_in_any_form_stay_together(tmp_path, seed):
    turned = Image.Exif()
    turned[0x0112] = 3
    for number, grey in enumerate(noise(40, channels=1)):
        jpeg = encoded(grey, "JPEG")
        write(tmp_path / f"{number % 2}/{number}.jpg", jpeg)
        picture = Image.open(tmp_path / f"{number % 2}/{number}.jpg")
        copies = {
            "bytes.jpg": jpeg,
            "colour.bmp": encoded(picture.convert("RGB"), "BMP"),
            "opaque.png": encoded(picture.convert("RGBA")),
            "palette.gif": encoded(picture.copy(), "GIF"),
            "turned.png": encoded(picture.rotate(180), exif=turned),
        }
        for name, contents in copies.items():
            write(tmp_path / f"{number % 2}/{number} {name}", contents)
        write(tmp_path / f"{1 - number % 2}/{number} mislabelled.jpg", jpeg)
    found = places(s4ext.load_data(tmp_path, seed=seed))
    assert len(found) == 40 and sorted(set(map(tuple, found.values()))) == [
        ("test",),
        ("train",),
        ("val",),
    ]


def test_a_large_jpeg_and_a_png_of_it_are_one_image(tmp_path):
    for number, image in enumerate(noise(2)):
        write(
            tmp_path / f"test/a/{number}.jpg",
            encoded(Image.fromarray(image).resize((700, 650)), "JPEG"),
        )
    write(tmp_path / "test/a/2.png", encoded(Image.open(tmp_path / "test/a/0.jpg")))
    first, second, copy = s4ext.load_data(tmp_path, image_size=8).test.identities
    assert first == copy != second


def test_the_size_the_channels_and_the_container_move_nothing(tmp_path):
    images = [Image.fromarray(image[:9]) for image in noise(60, side=12)]
    samples = [(image, number % 2) for number, image in enumerate(images)]
    for number, (image, label) in enumerate(samples):
        write(tmp_path / f"{label}/{number}.png", encoded(image))
    cropping = s4ext.Preprocessing(4, [0], [1], s4ext.Geometry("center", 0.8))
    options = [{}, {"image_size": 4}, {"channels": 1}, {"preprocessing": cropping}]
    held = [s4ext.load_data(each, **own).val for each in (tmp_path, samples) for own in options]
    assert len({tuple(split.identities) for split in held}) == 1


@pytest.mark.parametrize("seed", range(10))
def test_adding_removing_and_reordering_move_no_other_image(seed):
    generator = np.random.default_rng(seed)
    labels, identities = generator.integers(3, size=900), random_identities(generator, 900)
    everything = divided(labels, identities, seed)[0]
    some = generator.permutation(900)[:600]
    for name, own in divided(labels[some], identities[some], seed)[0].items():
        assert own <= everything[name]


@pytest.mark.parametrize("seed", range(10))
def test_a_class_of_three_images_is_in_every_split_and_any_class_is_trained_on(seed):
    sizes = np.array([200, *[1, 2, 3, 4, 9] * 6])
    labels = np.repeat(np.arange(len(sizes)), sizes)
    identities = random_identities(np.random.default_rng(seed), len(labels))
    labels, identities = np.tile(labels, 2), np.tile(identities, 2)
    for name, rows in divided(labels, identities, seed)[1].items():
        assert set(np.flatnonzero(sizes >= (1 if name == "train" else 3))) <= set(labels[rows])


def test_a_large_set_holds_out_a_smaller_share_and_only_gives_images_back(monkeypatch):
    monkeypatch.setattr(division, "_MAX_HELD_IMAGES", 100)
    labels, identities = np.zeros(3000, int), random_identities(np.random.default_rng(0), 3000)
    small, large = divided(labels[:1000], identities[:1000])[0], divided(labels, identities)[0]
    assert 50 < len(large["val"]) < 100 and 50 < len(large["test"]) < 100
    assert small["train"] < large["train"]


@pytest.mark.parametrize("seed", range(1, 6))
def test_what_was_seen_stays_on_its_side_whatever_the_seed_and_the_labels(seed):
    generator = np.random.default_rng(seed)
    identities = random_identities(generator, 150)
    before = divided(generator.integers(20, size=100), identities[:100])[0]
    seen = Seen(**{name: np.array(list(own)) for name, own in before.items()})
    after = divided(generator.integers(30, size=150), identities, seed, seen)[0]
    assert all(before[name] <= after[name] for name in before)


def test_an_image_of_several_splits_stays_in_the_last():
    images, labels = noise(9), np.arange(9) % 2
    rows = {"train": [0, 1, 2, 3, 4, 6], "val": [4, 5, 6, 7], "test": [6, 7, 8]}
    with pytest.warns(s4ext.S4Warning, match="leaves out . of its images, since they are also in"):
        data = s4ext.load_data({name: (images[own], labels[own]) for name, own in rows.items()})
    for name, kept in {"train": [0, 1, 2, 3], "val": [4, 5], "test": [6, 7, 8]}.items():
        assert np.array_equal(pixels(data.splits[name]), images[kept])
        assert data.splits[name].labels.tolist() == labels[kept].tolist()


@pytest.mark.filterwarnings("ignore:.*leaves out")
def test_a_split_of_nothing_but_test_images_is_held_out_anew_or_named():
    test, train = (noise(5), np.arange(5) % 2), (noise(30, seed=1), np.arange(30) % 2)
    assert s4ext.load_data({"train": train, "val": test, "test": test}).held_out == ("val",)
    with pytest.raises(s4ext.S4Error, match="no train images left, since they are also in the te"):
        _ = s4ext.load_data({"train": test, "test": test}).train


def test_a_held_out_split_that_a_supernet_trained_on_is_not_scored():
    images = np.random.default_rng(0).integers(256, size=(200, 4, 4), dtype=np.uint8)
    pairs = images, np.arange(200) % 2
    first = s4ext.load_data(pairs)
    seen, other = first.train.seen, s4ext.load_data(pairs, seed=1)
    for fine in (first.val, other.train, s4ext.load_data(pairs, seed=1, seen=seen).val):
        assert s4ext.data.as_source(fine, seen=seen) is fine
    assert s4ext.data.as_source(first.val, seen=seen | first.val.seen) is first.val
    with pytest.raises(s4ext.S4Error, match=r"has trained on .* seen=supernet\.seen"):
        s4ext.data.as_source(other.val, seen=seen)
