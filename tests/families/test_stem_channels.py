"""A ViT whose tokens come from convolutions."""

import pytest
import torch
import torch.nn.functional as F
from timm.layers import resample_abs_pos_embed
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import s4ext
from benchmarks.memory import peak_bytes
from s4ext.evaluation.plan import StepTable
from s4ext.evaluation.weights import PreparedWeights
from s4ext.steps.convolutions import Convolved
from tests.evaluation.test_logits import assert_matches_pytorch, native_evaluator
from tests.evaluation.test_program import both_walks
from tests.networks import CHOICES, random_images, small_supernet
from tests.reference import assert_same_bits
from tests.targets import CPU, EMULATOR, GPU

STEM = {"image_size": 24, "patch_size": 8, "stem_channels": [5, 7, 6]}
TOKENS = {"image_size": [8, 16, 24], "merged_tokens": [0, 2]}
SUBNET = s4ext.Subnet(24, 2, num_heads=3, mlp_ratio=1)


def with_fewer_tokens(**options):
    return small_supernet(**STEM | options).extended(**TOKENS)


class Plain(nn.Module):
    """`SUBNET` in `torch.nn`, with the leading slices of a supernet's weights."""

    def __init__(self, supernet, strides):
        super().__init__()
        sizes = [supernet.family.in_chans, *supernet.family.stem_channels]
        self.stem = nn.Sequential()
        for i, stride in enumerate(strides):
            self.stem.add_module(str(i), nn.Conv2d(*sizes[i : i + 2], 3, stride, 1, bias=False))
            self.stem.add_module(f"{i}_norm", nn.BatchNorm2d(sizes[i + 1]))
            self.stem.add_module(f"{i}_relu", nn.ReLU())
        self.patch_embed = nn.ModuleDict({"proj": nn.Conv2d(sizes[-1], 24, 3, 2, 1)})
        self.norm, self.head = nn.LayerNorm(24, 1e-6), nn.Linear(24, 7)
        self.cls_token = nn.Parameter(torch.zeros(1, 1, 24))
        self.pos_embed = nn.Parameter(torch.zeros(1, supernet.pos_embed.shape[1], 24))
        stored = supernet.state_dict()
        for name, own in self.double().state_dict().items():
            if own.is_floating_point():
                own.copy_(stored[name][tuple(map(slice, own.shape))])
        self.blocks = nn.Sequential(*(self._block(stored, f"blocks.{i}") for i in range(2)))
        self.train(supernet.training)

    @staticmethod
    def _block(stored, block):
        layer = nn.TransformerEncoderLayer(24, 3, 24, 0, "gelu", 1e-6, True, True).double()
        names = {"self_attn.in_proj_": "attn.qkv.", "self_attn.out_proj": "attn.proj"}
        for name, parameter in layer.named_parameters():
            for theirs, ours in (names | {"linear": "mlp.fc"}).items():
                name = name.replace(theirs, ours)
            own = stored[f"{block}.{name}"][tuple(map(slice, parameter.shape))]
            if "qkv" in name:
                own = own.unflatten(0, (3, 3, 8)).transpose(0, 1).flatten(0, 2)
            parameter.data.copy_(own)
        return layer

    def tokens(self, x):
        return self.patch_embed.proj(self.stem(x))

    def forward(self, images):
        maps = self.tokens(images)
        x = torch.cat([self.cls_token.expand(len(maps), 1, -1), maps.flatten(2).mT], 1)
        x = x + resample_abs_pos_embed(self.pos_embed, maps.shape[2:])
        return self.head(self.norm(self.blocks(x)[:, 0]))


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(
    ("options", "strides"),
    [
        (STEM, [2, 2, 1]),
        ({"image_size": 6, "patch_size": 2, "stem_channels": [3], "in_chans": 1}, [1]),
        ({"image_size": 16, "patch_size": 16, "stem_channels": [2, 3, 4]}, [2, 2, 2]),
    ],
)
def test_logits_gradients_and_counts_are_those_of_a_plain_model(options, strides, training):
    supernet = small_supernet(**options).double().train(training)
    family, plain = supernet.family, Plain(supernet, strides)
    images = random_images(family, 3).double()
    ours, theirs = supernet(images, SUBNET), plain(images)
    torch.testing.assert_close(ours, theirs)
    for name, statistic in supernet.named_buffers():
        torch.testing.assert_close(statistic, plain.get_buffer(name))
    torch.testing.assert_close(supernet.extract(SUBNET)(images), theirs)

    (ours.square().sum() + theirs.square().sum()).backward()
    for name, parameter in plain.named_parameters():
        if not name.startswith("blocks"):
            gradient = supernet.get_parameter(name).grad
            inside = gradient[tuple(map(slice, parameter.shape))]
            torch.testing.assert_close(inside, parameter.grad)
            assert inside.count_nonzero() == gradient.count_nonzero(), name

    assert family.count_params(SUBNET) == sum(each.numel() for each in plain.parameters())
    with FlopCounterMode(display=False) as counter:
        plain.tokens(images[:1])
    stem = family.steps(SUBNET)[: len(strides) + 1]
    assert 2 * sum(step.macs for step in stem) == counter.get_total_flops()


def test_a_smaller_image_goes_through_the_same_convolutions(tmp_path):
    supernet = with_fewer_tokens().double()
    subnet = s4ext.Subnet(**SUBNET.to_dict() | {"image_size": 16, "merged_tokens": 0})
    images = random_images(supernet.family, 2).double()
    shrunk = F.interpolate(images, 16, mode="bicubic", antialias=True)
    expected = Plain(supernet, [2, 2, 1])(shrunk)
    torch.testing.assert_close(supernet(images, subnet), expected, rtol=0, atol=1e-5)
    supernet.extract(subnet).save(tmp_path)
    model = s4ext.Model.load(tmp_path)
    torch.testing.assert_close(model(shrunk), expected, rtol=0, atol=1e-5)
    assert supernet.family.count_params(subnet) == sum(p.numel() for p in model.parameters())


@pytest.mark.parametrize("target", [*CPU[:2], EMULATOR[0], GPU[0]], indirect=True)
def test_the_kernels_meet_the_tolerance_and_keep_their_bits(target):
    supernet = small_supernet(**STEM)
    subnets, images = supernet.space.sample(3, seed=1), random_images(supernet.family, 2)
    together = native_evaluator(target, supernet).logits(subnets, images)
    assert_matches_pytorch(together, supernet, subnets, images, target.dtype)
    alone = native_evaluator(target, supernet).logits(subnets[:1], images[1:])
    assert_same_bits(alone, together[:1, 1:])


@pytest.mark.parametrize("options", [{}, {"prefix_tokens": 0, "pool": "mean", "pre_norm": True}])
def test_it_runs_in_cpp_and_on_the_other_back_ends(options):
    supernet = with_fewer_tokens(**options)
    subnets, images = supernet.space.sample(5), random_images(supernet.family, 2)
    assert_same_bits(*both_walks(supernet, subnets, 3))
    logits = s4ext.Evaluator(supernet, torch.float32, "torch").logits(subnets, images)
    assert_matches_pytorch(logits, supernet, subnets, images, torch.float32)


def test_all_widths_share_the_first_convolutions():
    supernet = small_supernet(**STEM)
    pair = [s4ext.Subnet(width, 1, 1, 1) for width in CHOICES["embed_dim"]]
    shared = sum(step.macs for step in supernet.steps(pair[0]) if isinstance(step, Convolved))

    def executed(subnets):
        return sum(plan.macs for plan in StepTable(supernet, subnets).plans())

    assert executed(pair[:1]) + executed(pair[1:]) - executed(pair) == shared > 0


@pytest.mark.parametrize("target", [CPU[0], EMULATOR[0], GPU[0]], indirect=True)
def test_scratch_is_a_bound(target):
    supernet, x = small_supernet(**STEM), target.put(torch.zeros(16, 3, 24, 24))
    weights = PreparedWeights(supernet.to(x.device), target.kernels, x.dtype)
    for step in supernet.steps(SUBNET)[:4]:
        output = step.run(target.kernels, weights, x)
        peak = peak_bytes(lambda: step.run(target.kernels, weights, x), x.device)  # noqa: B023
        assert peak <= len(x) * (step.scratch_elements + step.output_elements) * x.itemsize
        assert output.numel() == len(x) * step.output_elements
        x = output


def test_a_family_without_it_is_stored_as_before():
    assert "stem_channels" not in s4ext.ViT().to_dict()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stem_channels": 8}, "is a list.*not 8"),
        ({"stem_channels": [8, 0]}, "stem_channels.*at least 1, not 0"),
        ({"stem_channels": [8]}, "needs 2 entries or more"),
        ({"patch_size": 6}, "not patch_size 6"),
        ({"patch_size": 1}, "not patch_size 1"),
        ({"refit": True}, "needs refit=False"),
    ],
)
def test_wrong_options_are_named(options, message):
    with pytest.raises(s4ext.S4Error, match=message):
        s4ext.ViT(**STEM | options)
