"""Floats from 0 to 1 are refused only by a network that is known to expect others."""

from pathlib import Path

import pytest
import torch

import s4ext
from s4ext.data import as_source

PIXELS = torch.randint(256, (20, 3, 4, 4), generator=torch.Generator().manual_seed(0)).byte()
LABELS = torch.arange(20) % 2
IMAGENET = s4ext.Preprocessing(4, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
HALVES = s4ext.Preprocessing(4, [0.5] * 3, [0.5] * 3)
REFUSAL = "divided by 255, as ToTensor"


def read(images, preprocessing):
    return as_source(images, preprocessing=preprocessing, labelled=False).read(slice(None))[0]


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize("preprocessing", [IMAGENET, HALVES])
def test_only_unnormalised_pixels_are_refused(preprocessing, dtype):
    for pixels in (PIXELS, PIXELS[:1], PIXELS // 8):
        with pytest.raises(s4ext.S4Error, match=REFUSAL):
            read((pixels / 255).to(dtype), preprocessing)
    bright = preprocessing(PIXELS // 9 + 130)
    assert 0 <= bright.min() < bright.max() <= 1
    noise = torch.rand(2, 3, 4, 4, generator=torch.Generator().manual_seed(0))
    for fine in (bright, bright[:1], noise, noise.round(), noise * 0, preprocessing(PIXELS)):
        assert torch.equal(read(fine.to(dtype), preprocessing), fine.to(dtype))


def test_a_network_that_does_not_normalise_takes_them():
    assert torch.equal(read(PIXELS / 255, s4ext.Preprocessing(4, [0] * 3, [1] * 3)), PIXELS / 255)


@pytest.mark.filterwarnings("ignore::s4ext.S4Warning")
@pytest.mark.parametrize("trained_on", ["floats", "split", "uint8"])
def test_a_new_network_takes_them_until_it_trains_on_uint8(tmp_path, trained_on):
    family = s4ext.ViT(num_classes=2, image_size=4, patch_size=2, head_dim=4)
    space = s4ext.SearchSpace(family, embed_dim=[4], depth=[1], mlp_ratio=[1], num_heads=[1])
    supernet, floats = s4ext.Supernet(space), (PIXELS / 255, LABELS)
    data = {
        "floats": floats,
        "uint8": (PIXELS, LABELS),
        "split": s4ext.load_data((PIXELS, LABELS)).train,
    }
    s4ext.train(supernet, data[trained_on], epochs=1)
    supernet.save(tmp_path)
    evaluator = s4ext.Evaluator(s4ext.Supernet.load(tmp_path), dtype=torch.float32)
    if trained_on == "floats":
        expected = supernet.eval()(floats[0], space.largest)
        torch.testing.assert_close(evaluator.logits([space.largest], floats)[0], expected)
    else:
        with pytest.raises(s4ext.S4Error, match=REFUSAL):
            evaluator.accuracy([space.largest], floats)


def test_a_network_of_format_1_is_known_by_its_own_statistics():
    model = s4ext.load_model(Path(__file__).parents[1] / "stored/image-files/finished")
    with pytest.raises(s4ext.S4Error, match=REFUSAL):
        read(PIXELS / 255, model.preprocessing)
