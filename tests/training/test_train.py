import copy
import math
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler

import s4ext
from s4ext.ops import library
from s4ext.ops.training import HAS_AMX
from tests.networks import small_supernet

CHOICES = {"embed_dim": [8, 16], "depth": [1, 2], "num_heads": [1, 2], "mlp_ratio": [1, 2]}


def supernet():
    return small_supernet(CHOICES, image_size=8, num_classes=3)


def coloured(count, seed=0):
    """Noise whose class is its brightest channel."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(3, (count,), generator=generator)
    images = torch.randint(160, (count, 3, 8, 8), generator=generator)
    return (images + 90 * F.one_hot(labels, 3)[:, :, None, None]).to(torch.uint8), labels


def weights(network):
    return torch.nn.utils.parameters_to_vector(network.parameters()).detach()


def trained(data=None, **settings):
    network = supernet()
    s4ext.train(network, data or coloured(32), **{"epochs": 2, "batch_size": 16} | settings)
    return weights(network)


def watch_calls(network):
    calls = []
    network.register_forward_pre_hook(lambda _, arguments: calls.append(arguments))
    return calls


@pytest.mark.parametrize(
    ("sampling", "epochs"), [("anchored", 12), ("single", 12), ("sandwich", 5)]
)
def test_every_subnet_learns(sampling, epochs):
    network, held_out = supernet(), coloured(200, seed=1)
    subnets, evaluator = network.space.all_subnets(), s4ext.Evaluator(network, backend="native")
    assert evaluator.accuracy(subnets, held_out).mean() < 0.6
    curve = s4ext.train(
        network, coloured(256), epochs=epochs, batch_size=32, lr=0.01, sampling=sampling
    )
    assert evaluator.accuracy(subnets, held_out).min() > 0.9
    assert len(curve) == epochs and curve[-1].loss < curve[0].loss


@pytest.mark.parametrize("sampling", ["single", "sandwich"])
def test_updates_equal_a_plain_adamw_loop(sampling):
    """Full batches, so that the shuffle does not matter. The subnets are replayed."""
    network, (images, labels) = supernet(), coloured(24)
    reference, calls = copy.deepcopy(network), watch_calls(network)
    steps, warmup, lr = 8, 2, 0.01
    curve = s4ext.train(
        network,
        (images, labels),
        optimizer="adamw",
        epochs=steps,
        lr=lr,
        warmup=warmup / steps,
        weight_decay=0.3,
        sampling=sampling,
    )

    named = dict(reference.named_parameters())
    matrices = [k for k, value in named.items() if k.endswith("weight") and value.dim() > 1]
    optimizer = torch.optim.AdamW(
        [
            {"params": [named[k] for k in matrices], "weight_decay": 0.3},
            {"params": [named[k] for k in named if k not in matrices], "weight_decay": 0},
        ]
    )
    paths = len(calls) // steps
    for step, epoch in enumerate(curve):
        cosine = (1 + math.cos(math.pi * (step - warmup) / (steps - warmup))) / 2
        rate = lr * (0.01 + 0.99 * (step / warmup if step < warmup else cosine))
        for group in optimizer.param_groups:
            group["lr"] = rate
        subnets = [subnet for _, subnet in calls[step * paths : (step + 1) * paths]]
        loss = sum(
            F.cross_entropy(reference(images, subnet), labels, label_smoothing=0.1)
            for subnet in subnets
        )
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(reference.parameters(), 1.0)
        optimizer.step()
        assert (epoch.lr, epoch.loss) == pytest.approx((rate, loss.item() / paths), rel=1e-4)

    for name, value in network.named_parameters():
        # The keys' bias has no gradient but rounding noise, which Adam scales up to a full step.
        if not name.endswith("qkv.bias"):
            torch.testing.assert_close(value, named[name], atol=1e-4, rtol=0)


def test_a_relative_rate_follows_each_layers_scale():
    """Adam's first step moves every weight by its rate."""
    network = supernet()
    network = network.extract(network.space.largest)
    scales = {"attn.proj": 0.002, "attn.qkv": 0.05, "mlp.fc1": 0.5, "mlp.fc2": 5e-4}
    with torch.no_grad():
        for name, scale in scales.items():
            network.get_parameter(f"blocks.0.{name}.weight").sign_().mul_(scale)
        network.head.weight.sign_().mul_(0.02)
        network.pos_embed.sign_().mul_(0.03)
    before = copy.deepcopy(network)
    settings = {"epochs": 1, "lr": 0.01, "warmup": 0, "weight_decay": 0, "clip_grad": 0}
    (epoch,) = s4ext.train(network, coloured(24), relative_lr=True, **settings)
    shares = {"head.weight": 1, "pos_embed": 0.3}
    for name, share in zip(scales, (0.02, 0.5, 1, 0.01), strict=True):
        shares |= {f"blocks.0.{name}.{leaf}": share for leaf in ("weight", "bias")}
    for name, share in shares.items():
        moved = (network.get_parameter(name) - before.get_parameter(name)).abs().max()
        assert moved.item() == pytest.approx(0.01 * share, rel=0.02), name
    assert epoch.lr == pytest.approx(0.01)


def test_single_path_draws_from_the_whole_space():
    network = supernet()
    calls = watch_calls(network)
    s4ext.train(network, coloured(40), epochs=2, batch_size=2, sampling="single")
    subnets = [subnet for _, subnet in calls]
    assert len(subnets) == 40 and subnets[:20] != subnets[20:]
    assert {(s.embed_dim, s.depth) for s in subnets} == {(8, 1), (8, 2), (16, 1), (16, 2)}


def test_by_default_every_other_step_is_widest_and_every_fourth_largest_across_epochs():
    def trained_on(**settings):
        calls = watch_calls(network := supernet())
        s4ext.train(network, coloured(6), epochs=12, batch_size=2, **settings)
        return [subnet for _, subnet in calls]

    anchored, uniform = trained_on(), trained_on(optimizer="adamw")
    assert anchored[::2] == uniform[::2]
    assert anchored[1::4] == [supernet().space.largest] * 9
    assert {subnet.embed_dim for subnet in uniform[3::4]} == {8, 16}
    widened = [subnet.to_dict() | {"embed_dim": 16} for subnet in uniform[3::4]]
    assert [subnet.to_dict() for subnet in anchored[3::4]] == widened


def test_sandwich_runs_both_ends_and_two_random_subnets_on_one_batch():
    network = supernet()
    calls = watch_calls(network)
    s4ext.train(network, coloured(12), epochs=1, batch_size=2, sampling="sandwich")
    images, subnets = zip(*calls, strict=True)
    assert subnets[0::4] == (network.space.largest,) * 6
    assert subnets[1::4] == (network.space.smallest,) * 6
    assert len(set(subnets[2::4] + subnets[3::4])) > 4
    assert all(torch.equal(batch, images[i - i % 4]) for i, batch in enumerate(images))


def test_an_epoch_shows_each_image_once_in_a_new_order():
    network, reports = supernet(), []
    calls = watch_calls(network)
    numbered = torch.arange(12.0)[:, None, None, None].expand(-1, 3, 8, 8)
    data = (numbered, torch.zeros(12, dtype=torch.int64))
    s4ext.train(network, data, epochs=2, batch_size=4, on_step=lambda *r: reports.append(r))
    first, second = torch.cat([images[:, 0, 0, 0] for images, _ in calls]).view(2, 12).tolist()
    assert sorted(first) == sorted(second) == list(range(12)) and first != second
    assert reports == [(step, 6) for step in range(1, 7)]


@pytest.mark.parametrize(
    "settings",
    [{}, {"sampling": "sandwich"}, {"recipe": "deit"}, {"precision": "bf16"}],
    ids=["single", "sandwich", "deit", "bf16"],
)
def test_a_seed_repeats_a_run_whatever_the_global_state(settings):
    first = trained(seed=5, **settings)
    torch.rand(1), np.random.rand(), random.random()
    assert torch.equal(trained(seed=5, **settings), first)
    assert not torch.equal(trained(seed=6, **settings), first)


@pytest.mark.parametrize(
    "setting",
    [
        {"drop_path": 0.5},
        {"flip": True},
        {"shift": 0.25},
        {"min_crop_area": 0.3},
        {"rand_augment": 9},
        {"mixup": 0.8},
        {"cutmix": 1.0},
        {"erasing": 0.9},
        {"clip_grad": 0},
    ],
    ids=lambda setting: next(iter(setting)),
)
def test_each_setting_takes_effect(setting):
    assert not torch.equal(trained(**setting), trained())


@pytest.mark.parametrize("name", library.instruction_sets())
def test_bf16_takes_effect_only_where_the_processor_multiplies_in_it(name):
    with library.using_instruction_set(name):
        differs = not torch.equal(trained(precision="bf16"), trained())
    assert differs == (HAS_AMX or name == "avx512_bf16")


def test_containers_train_alike():
    dataset = TensorDataset(*coloured(32))
    for data in (dataset, DataLoader(dataset, batch_size=5, shuffle=True)):
        assert torch.equal(trained(data), trained())


def test_the_callers_state_is_left_alone():
    def generators():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    network, (images, labels) = supernet().eval(), coloured(16)
    model, original = network.extract(network.space.largest), images.clone()
    start, states = weights(model), generators()
    with torch.no_grad():
        s4ext.train(model, (images, labels), recipe="deit", epochs=2)
    assert not torch.equal(weights(model), start)
    assert generators() == states and torch.equal(images, original)
    assert not model.training and all(p.grad is None for p in model.parameters())


def test_a_loss_that_is_not_finite_stops_with_its_cause():
    images, labels = coloured(16)
    with pytest.raises(s4ext.S4Error, match=r"diverged at .* set a lower lr"):
        trained(lr=1e6, epochs=20, weight_decay=1000)
    with pytest.raises(s4ext.S4Error, match="images hold NaN"):
        trained((images.float().index_fill(0, torch.tensor(3), torch.nan), labels))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"epoch": 3}, "did you mean epochs"),
        ({"epochs": 0}, "epochs must be greater than or equal to 1, not 0"),
        ({"sampling": "both"}, "'single' or 'sandwich', not 'both'"),
        ({"recipe": "swin"}, "default or deit, not 'swin'"),
        ({"data": (coloured(2)[0], torch.tensor([0, 3]))}, "label 3 is out of range"),
        ({"data": (torch.zeros(2, 3, 9, 9), torch.tensor([0, 1]))}, r"not \[2, 3, 9, 9\]"),
    ],
)
def test_mistakes_are_named(settings, message):
    with pytest.raises(s4ext.S4Error, match=message):
        trained(**settings)


def test_by_default_a_few_images_are_learnt_and_told_from_their_mirror_images():
    images = torch.randint(120, (40, 3, 8, 8), dtype=torch.uint8)
    images[:20, ..., 0] += 40
    images[20:] = images[:20].flip(-1)
    model, labels = supernet().extract(supernet().space.largest), torch.arange(40) // 20
    assert len(s4ext.train(model, (images, labels))) == 300
    assert torch.equal(model.eval()(images).argmax(1), labels)


@pytest.mark.parametrize("count", [1, 2, 15])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32, torch.float16])
@pytest.mark.parametrize("channels", [1, 2, 3])
def test_deit_takes_any_images_that_the_default_recipe_takes(count, dtype, channels):
    network = small_supernet(CHOICES, image_size=8, num_classes=3, in_chans=channels)
    shape = (count, channels, 8, 8)
    images = torch.randn(shape) if dtype.is_floating_point else torch.randint(256, shape)
    data, start = (images.to(dtype), torch.arange(count) % 3), weights(network)
    s4ext.train(network, data, recipe="deit", epochs=2, batch_size=7)
    assert 0 < (weights(network) - start).abs().max() < 1e-4


def test_a_loader_brings_its_batch_size_and_its_sampler():
    network, reports = supernet(), []
    calls = watch_calls(network)
    numbered = torch.arange(40.0)[:, None, None, None].expand(-1, 3, 8, 8) / 8 - 2
    dataset = TensorDataset(numbered, torch.zeros(40, dtype=torch.int64))
    sampler = WeightedRandomSampler([1] * 30 + [0] * 10, 10)
    loader = DataLoader(dataset, batch_size=5, sampler=sampler)
    s4ext.train(network, loader, min_steps=24, on_step=lambda *r: reports.append(r))
    seen = torch.stack([images[:, 0, 0, 0] for images, _ in calls]) * 8 + 16
    assert reports[-1] == (24, 24) and seen.shape == (24, 5)
    assert len(seen.unique()) > 25 and seen.max() < 30
