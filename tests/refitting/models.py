"""Tiny originals with random weights, and their refitted supernets."""

from functools import cache

import torch
import torch.nn.functional as F

import s4ext
from s4ext.data import as_source
from s4ext.refitting import refit_supernet
from tests.networks import randomise

FEATURES = {"outputs_features": True, "num_classes": 24}
# Between them, every option.
VITS = {
    "plain": {},
    "backbone": FEATURES,
    "dinov2": {"prefix_tokens": 3, "pool": "cls_mean", "gated": True, "activation": "silu"},
    "deit": {"prefix_tokens": 2, "pool": "cls_dist", "qk_norm": True, "in_chans": 1},
    "mae": FEATURES | {"pool": "mean", "fc_norm": True, "prefix_tokens": 0, "image_size": 32},
    "relative": {"relative_position": True, "pool": "mean"},
    "clip": {"pre_norm": True, "activation": "quick_gelu", "feature_head": True}
    | {"outputs_features": True},
    "siglip": FEATURES
    | {"prefix_tokens": 0, "pool": "attention", "pool_channels": 20, "activation": "gelu_tanh"},
    "no norm": {"final_norm": False},
}
SWINS = {
    "swin": {"image_size": 32, "window_size": 2},
    "padded swin": {"image_size": 40, "window_size": 3, "outputs_features": True}
    | {"num_classes": 64},
}
KINDS = [*VITS, *SWINS]


def original(kind="plain"):
    if kind in SWINS:
        options = {"num_classes": 7, "num_heads": (2, 2, 2, 2), "outer_depths": (2, 1, 1)}
        family = s4ext.Swin(by_channels=True, **options | SWINS[kind])
        subnet = s4ext.Subnet(embed_dim=8, depth=1, num_heads=[2] * 5, mlp_channels=[12] * 5)
    else:
        options = {"image_size": 12, "patch_size": 4, "num_classes": 7, "head_dim": 8}
        family = s4ext.ViT(by_channels=True, **options | VITS[kind])
        subnet = s4ext.Subnet(embed_dim=24, depth=3, num_heads=4, mlp_channels=[48, 48, 45])
    return randomise(s4ext.Model(family, subnet)).eval()


def pictures(network, count, seed=0):
    """Smooth, so that their crops are much like them."""
    family = network.family
    coarse = torch.randn(
        count, family.in_chans, 3, 3, generator=torch.Generator().manual_seed(seed)
    )
    return F.interpolate(coarse, family.image_size, mode="bilinear")


def source(network, count, seed=0):
    return as_source(pictures(network, count, seed), labelled=False)


@cache
def refitted(kind="plain"):
    """The supernet and its errors, which tests share and must leave as they are."""
    model = original(kind)
    return refit_supernet(model, source(model, 64), views=64)


def cut(supernet, **changes):
    """Half of each branch, but for `changes`."""
    whole = supernet.space.largest.to_dict()
    halves = {name: [n // 2 for n in whole[name]] for name in ("num_heads", "mlp_channels")}
    return s4ext.Subnet(**whole | halves | changes)


@torch.no_grad()
def divergence(model, reference, count=128):
    """On images that nothing was fitted to."""
    images = pictures(model, count, seed=99)
    ours, theirs = model(images).double(), reference(images).double()
    if model.family.outputs_features:
        return float(1 - F.cosine_similarity(ours, theirs).mean())
    return float((theirs.softmax(1) * (theirs.log_softmax(1) - ours.log_softmax(1))).sum(1).mean())


def state(network):
    return {name: tensor.clone() for name, tensor in network.state_dict().items()}


def is_same(one, other):
    return one.keys() == other.keys() and all(torch.equal(one[name], other[name]) for name in one)
