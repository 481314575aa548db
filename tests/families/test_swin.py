import pytest
import torch
from timm.models.swin_transformer import SwinTransformer
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import s4ext
from benchmarks.memory import peak_bytes
from tests.networks import random_images, randomise

SWIN_T = s4ext.Subnet(embed_dim=96, depth=6, mlp_ratio=4)


@pytest.mark.parametrize(
    ("classes", "exact", "paper"), [(10, 27_522_988, 27_522_796), (100, 27_592_198, 27_592_006)]
)
def test_published_counts(classes, exact, paper):
    family = s4ext.Swin(num_classes=classes)
    assert family.count_params([SWIN_T]).tolist() == [exact]
    assert family.count_params([SWIN_T], formula="paper").tolist() == [paper]


def supernet_at(image_size):
    family = s4ext.Swin(image_size=image_size, num_classes=7)
    space = s4ext.SearchSpace(family, embed_dim=[6, 9], depth=[1, 2, 3], mlp_ratio=[1.5, 2])
    return randomise(s4ext.Supernet(space)).eval().double()


def as_timm(model):
    family, subnet = model.family, model.subnet
    twin = SwinTransformer(
        img_size=family.image_size,
        num_classes=family.num_classes,
        embed_dim=subnet.embed_dim,
        depths=(2, 2, subnet.depth, 2),
        num_heads=family.num_heads,
        mlp_ratio=subnet.mlp_ratio[0],
    )
    ours = {name.replace("head.", "head.fc."): value for name, value in model.state_dict().items()}
    twin.double().load_state_dict(
        {
            name: (ours[name].transpose(0, 1) if ".qkv." in name else ours[name]).reshape(own.shape)
            for name, own in twin.state_dict().items()
        }
    )
    return twin.eval()


# Maps of 56 to 7; of 8 to 1; odd ones, of 19, 10, 5 and 3; and one patch with pixels left over.
@pytest.mark.parametrize("image_size", [224, 32, 76, 6])
def test_an_extracted_subnet_is_timms_swin(image_size):
    supernet, subnet = supernet_at(image_size), s4ext.Subnet(6, 2, mlp_ratio=1.5)
    images = random_images(supernet.family, 2).double()
    model = supernet.extract(subnet)
    expected = as_timm(model)(images)
    torch.testing.assert_close(model(images), expected, rtol=0, atol=1e-10)
    native = s4ext.Evaluator(supernet.float(), torch.float32, "native").logits([subnet], images)
    torch.testing.assert_close(native[0].double(), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("classes", [7, 0])
def test_by_channels_holds_timms_swin_and_a_cut_is_timms_with_zeros(classes):
    options = {"num_heads": (2, 3, 4, 6), "window_size": (3, 2, 4, 2)}
    twin = SwinTransformer(
        img_size=40, num_classes=classes, embed_dim=6, depths=(1, 2, 3, 1), **options
    )
    twin = randomise_parameters(twin).double().eval()
    family = s4ext.Swin(
        image_size=40,
        num_classes=classes or 48,
        outer_depths=(1, 2, 1),
        outputs_features=not classes,
        by_channels=True,
        **options,
    )
    blocks = [block for stage in twin.layers for block in stage.blocks]
    heads = [block.attn.num_heads for block in blocks]
    channels = [block.mlp.fc1.out_features for block in blocks]
    space = s4ext.SearchSpace(
        family,
        embed_dim=6,
        depth=3,
        num_heads=[[0, 1, n] for n in heads],
        mlp_channels=[[0, 5, n] for n in channels],
    )
    supernet, theirs = s4ext.Supernet(space).double(), twin.state_dict()
    for name, own in supernet.state_dict().items():
        value = theirs[name.replace("head.", "head.fc.")]
        if ".qkv." in name:
            count = twin.get_submodule(name.partition(".qkv.")[0]).num_heads
            value = value.unflatten(0, (3, count, -1)).transpose(0, 1)
        own.copy_(value.reshape(own.shape))
    images = random_images(family, 2).double()
    torch.testing.assert_close(supernet(images, space.largest), twin(images), rtol=0, atol=1e-10)
    assert family.count_params(space.largest) == sum(p.numel() for p in twin.parameters())

    cut = space.sample(1, seed=0)[0]
    for block, count, kept, hidden in zip(
        blocks, heads, cut.num_heads, cut.mlp_channels, strict=True
    ):
        block.attn.proj.weight.data[:, kept * block.dim // count :] = 0
        block.mlp.fc2.weight.data[:, hidden:] = 0
    native = s4ext.Evaluator(supernet, torch.float32, "native").logits([cut], images)
    torch.testing.assert_close(native[0].double(), twin(images), rtol=0, atol=1e-4)


def randomise_parameters(twin):
    """timm's buffers are indices and masks."""
    buffers = [buffer.clone() for buffer in twin.buffers()]
    for buffer, kept in zip(randomise(twin).buffers(), buffers, strict=True):
        buffer.copy_(kept)
    return twin


# AutoFormerV2's configs, and the sizes in its README.
@pytest.mark.parametrize(
    ("depth", "windows", "millions"),
    [(6, [7, 7, 14, 7], 28), (18, [14] * 4, 50), (30, [7, 7, 14, 7], 71)],
    ids=["S3-T", "S3-S", "S3-B"],
)
def test_by_stage_holds_the_models_of_s3(depth, windows, millions):
    depths, heads = [2, 2, depth, 2], [3, 6, 12, 24]
    subnet = s4ext.Subnet(96, depths, heads, 4, window_size=windows)
    with torch.device("meta"):
        twin = SwinTransformer(window_size=windows, depths=depths, num_heads=heads)
    params = s4ext.Swin(by_stage=True).count_params(subnet)
    assert params == sum(parameter.numel() for parameter in twin.parameters())
    assert round(params / 1e6) == millions


def test_a_subnet_by_stage_is_timms_swin_with_the_middle_of_the_table():
    """On maps of 28 to 4: windows of 14 shifted, of 7 within 14, and cut to the map."""
    family = s4ext.Swin(image_size=112, num_classes=7, by_stage=True, head_dim=4)
    space = s4ext.SearchSpace(
        family,
        embed_dim=[4, 6],
        depth=[1, 2, 3],
        num_heads=[[1, 2], [2, 3], [4], [8, 9]],
        mlp_ratio=[1, 2],
        window_size=[7, 14],
    )
    supernet = randomise(s4ext.Supernet(space)).eval().double()
    subnet = s4ext.Subnet(4, [2, 3, 1, 2], [1, 2, 4, 8], 1, window_size=[14, 7, 14, 7])
    options = {"depths": subnet.depth, "num_heads": subnet.num_heads, "mlp_ratio": 1}
    twin = SwinTransformer(
        window_size=subnet.window_size, img_size=112, num_classes=7, embed_dim=4, **options
    )
    model, twin = supernet.extract(subnet), twin.double().eval()
    for name, own in twin.named_parameters():
        value = model.get_parameter(name.replace("head.fc.", "head."))
        if ".qkv." in name:
            value = value.unflatten(0, (-1, 3, 4)).transpose(0, 1)
        elif name.endswith("table"):
            whole, reach = supernet.get_parameter(name), len(value) // 2
            stored = sorted(range(-(len(whole) // 2), len(whole) // 2 + 1), key=abs)
            middle = [stored.index(offset) for offset in range(-reach, reach + 1)]
            value = whole[middle][:, middle, : own.shape[1]]
        own.data.copy_(value.reshape(own.shape))
    images = random_images(family, 1).double()
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        expected = twin(images)
    assert 2 * family.count_macs(subnet) == counter.get_total_flops()
    torch.testing.assert_close(model(images), expected, rtol=0, atol=1e-10)
    native = s4ext.Evaluator(supernet.float(), torch.float32, "native").logits([subnet], images)
    torch.testing.assert_close(native[0].double(), expected, rtol=0, atol=1e-4)


def test_count_macs_is_what_torch_counts_in_timms_swin():
    supernet, subnet = supernet_at(224), s4ext.Subnet(6, 3, mlp_ratio=2)
    twin = as_timm(supernet.extract(subnet))
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        twin(random_images(supernet.family, 1).double())
    assert 2 * supernet.family.count_macs([subnet])[0] == counter.get_total_flops()


def test_the_memory_limit_counts_the_bias_of_every_pair_in_a_window():
    family = s4ext.Swin(image_size=192, num_classes=7, window_size=12)
    supernet = s4ext.Supernet(s4ext.SearchSpace(family, embed_dim=3, depth=36, mlp_ratio=1))
    subnets, images = [supernet.space.largest], random_images(family, 1)

    def run(limit):
        evaluator = s4ext.Evaluator(supernet, torch.float32, "native", memory_limit=limit)
        evaluator.logits(subnets, images)

    with pytest.raises(s4ext.S4Error, match="one image need") as refusal:
        run(1)
    least = int(str(refusal.value).split()[-1].replace(",", ""))
    assert peak_bytes(lambda: run(least), images.device) <= least


def test_a_channel_keeps_its_head_and_its_quarter_at_every_width():
    supernet = supernet_at(32)
    narrow, wide = (
        as_timm(supernet.extract(s4ext.Subnet(width, 1, mlp_ratio=2))).layers for width in (6, 9)
    )
    assert torch.equal(
        narrow[0].blocks[0].attn.qkv.weight.view(3, 3, 2, 6),
        wide[0].blocks[0].attn.qkv.weight.view(3, 3, 3, 9)[..., :2, :6],
    )
    assert torch.equal(
        narrow[1].downsample.reduction.weight.view(12, 4, 6),
        wide[1].downsample.reduction.weight.view(18, 4, 9)[:12, :, :6],
    )


@pytest.mark.parametrize(
    ("options", "width", "message"),
    [
        ({}, 100, "multiple of 3, such as 99 or 102"),
        ({}, 2, "such as 3$"),
        ({}, 195, "nearest that works is 192"),
        ({"num_heads": [2, 4, 8, 48]}, 64, "multiple of 6, such as 60 or 66"),
        ({"num_heads": [3, 6, 12]}, 96, r"4 positive whole numbers, not \[3, 6, 12\]"),
        ({"image_size": 3}, 96, "at least 4"),
        ({"outer_depths": [2, 2, 6, 2]}, 96, "outer_depths must be 3"),
        ({"refit": True}, [96, 192], "or refit a Swin has one embed_dim"),
        ({"by_stage": True, "window_size": 14}, 96, "window_size does not go with by_stage"),
        ({"by_stage": True, "refit": True}, 96, "refit does not go with by_stage"),
        ({"by_stage": True, "head_dim": 129}, 96, "head_dim is at most 128"),
        ({"head_dim": 16}, 96, "head_dim needs by_stage"),
        ({}, [[96], [192]], "so it takes one list. The family's option by_stage"),
        ({"outputs_features": True}, 96, "its 768 channels, but num_classes is 1000"),
    ],
)
def test_what_cannot_be_built_is_refused_with_what_can(options, width, message):
    with pytest.raises(s4ext.S4Error, match=message):
        s4ext.SearchSpace(s4ext.Swin(**options), embed_dim=width, depth=6, mlp_ratio=4)
