"""Files and tensors become the square that a network's own preprocessing gives."""

import pickle

import numpy as np
import pytest
import torch
from PIL import Image
from timm.data import create_transform
from torch.utils.data import DataLoader, Subset

import s4ext
from s4ext.data import as_source
from tests.data.image_files import pixels, write
from tests.data.parquet_files import noise
from tests.networks import randomise

MEAN, STD = (0.3, 0.5, 0.6), (0.2, 0.25, 0.4)
LEVEL = 1 / 255 / min(STD)
SIZES = [(16, 16), (18, 18), (40, 41), (40, 47), (53, 40), (40, 56), (9, 30), (7, 7), (60, 40)]


def pictures(sizes=SIZES):
    return [
        Image.fromarray(noise(1, side=6, seed=number)[0]).resize(size)
        for number, size in enumerate(sizes)
    ]


def folder_of(root, images):
    for number, image in enumerate(images):
        write(root / f"test/{'ab'[2 * number >= len(images)]}/{number}.png", np.asarray(image))
    return root


def as_tensor(image):
    return torch.tensor(np.asarray(image)).permute(2, 0, 1)[None]


def supernet_with(geometry):
    family = s4ext.ViT(image_size=16, patch_size=8, num_classes=2, head_dim=4)
    space = s4ext.SearchSpace(family, embed_dim=[8], depth=[1], num_heads=[1], mlp_ratio=[1])
    return randomise(s4ext.Supernet(space, s4ext.Preprocessing(16, MEAN, STD, geometry))).eval()


def timm_input(images, geometry):
    options = {"crop_pct": geometry.crop_pct, "interpolation": geometry.interpolation}
    transform = create_transform(16, mean=MEAN, std=STD, crop_mode=geometry.mode, **options)
    return torch.stack([transform(image) for image in images])


@pytest.mark.parametrize("mode", ["center", "squash"])
@pytest.mark.parametrize(
    ("crop_pct", "interpolation"),
    [(0.875, "bicubic"), (0.9, "bilinear"), (0.74, "bicubic"), (1, "bilinear")],
)
def test_files_datasets_and_tensors_give_timms_input(tmp_path, mode, crop_pct, interpolation):
    geometry, images = s4ext.Geometry(mode, crop_pct, interpolation), pictures()
    preprocessing = s4ext.Preprocessing(16, MEAN, STD, geometry)
    expected, samples = timm_input(images, geometry), [(image, 0) for image in images]
    sources = [
        s4ext.load_data(folder_of(tmp_path, images), preprocessing=preprocessing).test,
        s4ext.load_data({"test": samples}, preprocessing=preprocessing).test,
        as_source(samples, preprocessing=preprocessing),
    ]
    for source in sources:
        torch.testing.assert_close(preprocessing(source.read(slice(None))[0]), expected)
    errors = (torch.cat([preprocessing(as_tensor(image)) for image in images]) - expected).abs()
    # Each of the two passes may round a tie the other way.
    assert errors.max() < 2.01 * LEVEL and errors.mean() < 0.05 * LEVEL


def test_a_crop_between_two_pixels_can_round_down(tmp_path):
    columns = np.broadcast_to(np.arange(7, dtype=np.uint8), (4, 7))
    write(tmp_path / "test/a/0.png", columns.copy())
    for round_down, first in {True: 1, False: 2}.items():
        geometry = s4ext.Geometry("center", round_down=round_down)
        preprocessing = s4ext.Preprocessing(4, [0], [1], geometry)
        stored = s4ext.load_data(tmp_path, preprocessing=preprocessing).test.images
        for images in (stored, torch.tensor(columns)[None, None]):
            assert preprocessing.fitted(images)[0, 0, 0].tolist() == [*range(first, first + 4)]


def test_small_squares_are_kept_small_and_enlarged_once(tmp_path):
    geometry, images = s4ext.Geometry("center", 0.875), pictures([(7, 7)] * 2)
    preprocessing = s4ext.Preprocessing(16, MEAN, STD, geometry)
    stored = s4ext.load_data(folder_of(tmp_path, images), preprocessing=preprocessing).test.images
    assert stored.shape[-1] == 7
    assert (preprocessing(stored) - timm_input(images, geometry)).abs().max() < 1.01 * LEVEL


def test_the_default_is_the_whole_image(tmp_path):
    images = pictures()
    expected = np.stack([image.resize((16, 16), Image.Resampling.BICUBIC) for image in images])
    split = s4ext.load_data(folder_of(tmp_path, images), image_size=16).test
    assert np.array_equal(pixels(split), expected)
    fitted = torch.cat([s4ext.Preprocessing(16, MEAN, STD).fitted(as_tensor(i)) for i in images])
    assert (fitted - split.images).abs().mean() < 0.5


WRAPPERS = {
    "split": lambda split: split,
    "pickled": lambda split: pickle.loads(pickle.dumps(split)),
    "loader": lambda split: DataLoader(Subset(split, range(len(split))), 4),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_split_of_another_geometry_is_decoded_again_for_scoring(tmp_path, wrapper):
    geometry, images = s4ext.Geometry("center", 0.875), pictures()
    supernet = supernet_with(geometry)
    split = s4ext.load_data(folder_of(tmp_path, images), image_size=16).test
    write(tmp_path / "test/a/0 added.png", noise(1)[0])
    evaluator = s4ext.Evaluator(supernet, dtype=torch.float32)
    ours = evaluator.logits([supernet.space.largest], WRAPPERS[wrapper](split))
    expected = supernet(timm_input(images, geometry), supernet.space.largest)
    torch.testing.assert_close(ours[0], expected, atol=1e-4, rtol=0)


def test_training_does_not_depend_on_the_geometry_that_was_loaded():
    samples = [(image, number % 2) for number, image in enumerate(pictures())]
    networks = [supernet_with(s4ext.Geometry("center", 0.875)) for _ in range(2)]
    for supernet, given in zip(networks, (None, networks[1].preprocessing), strict=True):
        s4ext.train(supernet, s4ext.load_data(samples, preprocessing=given).train, epochs=1)
    torch.testing.assert_close(*(supernet.state_dict() for supernet in networks))


@pytest.mark.parametrize(
    ("change", "message"), [("file", "changed since they were loaded"), ("tensor", "would undo")]
)
def test_a_split_that_cannot_be_decoded_again_is_refused(tmp_path, change, message):
    supernet = supernet_with(s4ext.Geometry("center"))
    split = s4ext.load_data(folder_of(tmp_path, pictures())).test
    if change == "file":
        write(tmp_path / "test/a/0.png", noise(1)[0])
    else:
        split.images[0] = 0
    with pytest.raises(s4ext.S4Error, match=f"{message}.*preprocessing=network.preprocessing"):
        s4ext.Evaluator(supernet).accuracy([supernet.space.largest], split)


@pytest.mark.parametrize("geometry", [s4ext.Geometry(), s4ext.Geometry("center", 0.875)])
def test_whole_images_come_larger_and_with_their_aspects(tmp_path, geometry):
    images, preprocessing = pictures(), s4ext.Preprocessing(16, MEAN, STD, geometry)
    split = s4ext.load_data(folder_of(tmp_path, images), preprocessing=preprocessing).test
    for side, stored in {28: 28, 100: 60}.items():
        whole, aspects = split.whole(side)
        assert np.array_equal(pixels(whole), [i.resize((stored, stored)) for i in images])
        assert aspects.tolist() == pytest.approx([width / height for width, height in SIZES])
        assert torch.equal(whole.labels, split.labels)


def test_images_that_were_not_shrunk_are_whole_already():
    for split in (
        s4ext.load_data((noise(4), np.arange(4))).train,
        s4ext.load_data("builtin:demo").val,
    ):
        assert split.whole(384)[0] is split


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mode": "border"}, "mode is one of"),
        ({"interpolation": "cubic"}, "interpolation is one of"),
        ({"mode": "center", "crop_pct": 87.5}, "at most 1"),
        ({"crop_pct": 0.9}, "goes with the mode"),
    ],
)
def test_a_geometry_that_means_nothing_is_refused(options, message):
    with pytest.raises(s4ext.S4Error, match=message):
        s4ext.Geometry(**options)
