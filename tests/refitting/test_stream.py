import numpy as np
import pytest
import torch
import torch.nn.functional as F

from s4ext.refitting.stream import fold_norm, principal_rotation, rotate


def normed(x):
    return F.layer_norm(x, x.shape[-1:])


def randn(*shape):
    return torch.randn(
        shape, dtype=torch.float64, generator=torch.Generator().manual_seed(sum(shape))
    )


def stream_and_rotation(width, head=None):
    x = randn(200, width) @ randn(width, width) + randn(width)
    halves = normed(x).chunk(2)
    moments = [(half.mean(0), half.T.cov(correction=0)) for half in halves]
    return x, principal_rotation(moments, torch.zeros(1, width) if head is None else head)


@pytest.mark.parametrize("width", [2, 5, 24])
def test_the_rotation_commutes_with_layer_norm(width):
    x, rotation = stream_and_rotation(width)
    torch.testing.assert_close(rotation @ rotation.T, torch.eye(width).double())
    torch.testing.assert_close(normed(x @ rotation.T), normed(x) @ rotation.T)


@pytest.mark.parametrize("kept", [2, 7, 24])
def test_a_centred_slice_holds_the_first_principal_components(kept):
    x, rotation = stream_and_rotation(24)
    ours = (normed(x) @ rotation.T)[:, :kept]
    ours = ours - ours.mean(1, keepdim=True)
    left, values, _ = np.linalg.svd(normed(x).numpy(), full_matrices=False)
    components = left[:, : kept - 1] * values[: kept - 1]
    np.testing.assert_allclose(ours @ ours.T, components @ components.T, atol=1e-8)


def test_a_slice_keeps_what_the_head_reads_however_little_that_varies():
    faintest = stream_and_rotation(24)[1][-1:]
    head = 1e-3 * (faintest - faintest.mean())
    turned = head @ stream_and_rotation(24, head)[1].T
    kept = turned[:, :2] - turned[:, :2].mean()
    assert kept.norm() > 0.95 * head.norm()


@pytest.mark.parametrize("vectors", [(), (2,)])
def test_a_folded_norm_and_a_rotated_reader_give_the_same_outputs(vectors):
    rotation, x = stream_and_rotation(6)[1], randn(9, *vectors, 6)
    tensors = {"n.weight": randn(6), "n.bias": randn(1, 6)[0]}
    tensors |= {"r.weight": randn(4, *vectors, 6), "r.bias": randn(4)}

    def output(x):
        x = F.layer_norm(x, (6,), tensors["n.weight"], tensors["n.bias"])
        return F.linear(x.flatten(1), tensors["r.weight"].flatten(1), tensors["r.bias"])

    expected = output(x)
    fold_norm(tensors, "n", "r")
    rotate(tensors, {"r.weight": -1}, rotation)
    torch.testing.assert_close(output(x @ rotation.T), expected)
