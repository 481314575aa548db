import numpy as np
import pytest
import torch

import s4ext
from s4ext.pretrained.refitted import whole_supernet
from s4ext.refitting.keys import order_keys
from tests.refitting.models import cut, original, pictures, refitted, source

HEADS, HEAD_DIM = 3, 8


def scores(tensors, x, channels=HEAD_DIM):
    """Less each query's mean, which the softmax removes."""
    rows = (x @ tensors["a.weight"].T + tensors["a.bias"]).view(-1, HEADS, 3, HEAD_DIM)
    found = torch.einsum("qhc,khc->hqk", rows[:, :, 0, :channels], rows[:, :, 1, :channels])
    return found - found.mean(-1, keepdim=True)


def layer_and_inputs(width):
    torch.manual_seed(width)
    rows = 3 * HEADS * HEAD_DIM
    tensors = {"a.weight": torch.randn(rows, width).double(), "a.bias": torch.randn(rows).double()}
    return tensors, (torch.randn(60, width) * torch.rand(width) + torch.randn(width)).double()


@pytest.mark.parametrize("width", [3, 20])
def test_the_first_channels_give_about_the_best_scores_of_their_rank(width):
    tensors, x = layer_and_inputs(width)
    whole, values = scores(tensors, x), tensors["a.weight"].view(HEADS, 3, -1)[:, 2].clone()
    order_keys(tensors, "a", HEAD_DIM, x.mean(0), x.T.cov(correction=0))
    torch.testing.assert_close(scores(tensors, x), whole)
    assert torch.equal(tensors["a.weight"].view(HEADS, 3, -1)[:, 2], values)
    singular = np.linalg.svd(whole.numpy(), compute_uv=False)
    for channels in (1, 2):
        error = float((scores(tensors, x, channels) - whole).square().sum())
        assert error == pytest.approx((singular[:, channels:] ** 2).sum(), rel=0.05)


def test_a_dead_head_stays_finite():
    tensors, x = layer_and_inputs(5)
    tensors["a.weight"][: 2 * HEAD_DIM] = tensors["a.bias"][: 2 * HEAD_DIM] = 0
    whole = scores(tensors, x)
    order_keys(tensors, "a", HEAD_DIM, x.mean(0), 0 * x.T.cov())
    torch.testing.assert_close(scores(tensors, x), whole)


@pytest.mark.parametrize(("kind", "width"), [("plain", 18), ("plain", 24), ("clip", 24)])
@torch.no_grad()
def test_thin_keys_are_whole_ones_with_zeros_on_every_path(kind, width, tmp_path):
    supernet, _ = refitted(kind)
    thin, images = cut(supernet, embed_dim=width, key_dim=3), pictures(supernet, 3)
    padded = supernet.extract(cut(supernet, embed_dim=width)).double()
    for name, tensor in padded.state_dict().items():
        if ".qkv." in name:
            tensor.unflatten(0, (-1, 3, 8))[:, :2, 3:] = 0
    supernet.extract(thin).save(tmp_path)
    model = s4ext.Model.load(tmp_path)
    narrowed = supernet.narrowed(supernet.space.replaced({"key_dim": [2, 3]}))
    for outputs in (
        supernet(images, thin),
        narrowed(images, thin),
        model(images),
        s4ext.Evaluator(model, torch.float32, "native").logits([thin], images)[0],
        *(
            s4ext.Evaluator(supernet, torch.float32, each).logits([thin], images)[0]
            for each in ("native", "torch")
        ),
    ):
        torch.testing.assert_close(outputs, padded(images.double()).float(), rtol=0, atol=1e-4)
    counted = sum(each.numel() for each in model.parameters())
    assert supernet.family.count_params(thin) == model.family.count_params(thin) == counted
    tokens, dropped = 10, 3 * 2 * (8 - 3)
    saved = padded.family.count_macs(padded.subnet) - supernet.family.count_macs(thin)
    assert saved == dropped * tokens * (2 * width + tokens)


def test_a_pretrained_supernet_takes_key_dim_once_extended():
    model = original()
    supernet = whole_supernet(model, source(model, 16), head_is_trained=True)
    assert "key_dim" not in supernet.space.dimensions
    extended, images = supernet.extended(key_dim=[4, 8]), pictures(model, 2)
    torch.testing.assert_close(
        extended(images, extended.space.largest), model(images), rtol=0, atol=1e-4
    )


def test_keys_that_cannot_be_cut_are_refused():
    plain = s4ext.SearchSpace(
        s4ext.ViT(head_dim=8), embed_dim=16, depth=1, num_heads=1, mlp_ratio=1
    )
    with pytest.raises(s4ext.S4Error, match="refitted from pretrained"):
        s4ext.Supernet(plain.extended(key_dim=[4]))
    with pytest.raises(s4ext.S4Error, match="at most the 8"):
        plain.extended(key_dim=[9])
    with pytest.raises(s4ext.S4Error, match="key_dim needs"):
        refitted("deit")[0].extended(key_dim=[4])
