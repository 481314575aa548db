# ruff: noqa: F811

import copy
import math

import pytest
import torch

import s4ext
from s4ext.ops.pytorch import leading
from s4ext.training.in_use import slices_in_use
from s4ext.training.muon import ADAM_BETAS, SlicedMuon, orthogonalised, output_dimensions
from s4ext.training.recipe import make_recipe
from s4ext.training.trainer import training
from tests.families.test_every_family import space  # noqa: F401
from tests.networks import inputs, random_images, randomise
from tests.training.test_train import coloured, supernet, trained, weights


@pytest.mark.parametrize("shape", [(3, 5, 5), (2, 4, 19), (1, 1, 7)])
def test_newton_schulz_applies_its_quintic_to_the_singular_values(shape):
    matrices = torch.randn(shape) * 10 ** torch.randn(shape[0], 1, 1)
    u, values, v = torch.linalg.svd(matrices.double(), full_matrices=False)
    values /= values.norm(dim=1, keepdim=True)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    expected = u * values[:, None] @ v
    torch.testing.assert_close(orthogonalised(matrices).double(), expected, atol=1e-4, rtol=0)
    assert not orthogonalised(0 * matrices).any()


def step_in_pytorch(name, weight, gradient, state, rate):
    """On copies of the slices, which are then written back."""
    is_matrix = name.endswith("weight") and weight.dim() > 1
    is_muons = is_matrix and name != "head.weight"
    slices = {key: leading(own, *gradient.shape) for key, own in state.items() if key != "step"}
    slices["weight"] = leading(weight, *gradient.shape)
    own = {key: (x.flatten(1) if is_muons else x).clone() for key, x in slices.items()}
    parameter, options = own["weight"], {"lr": rate, "weight_decay": 0.3 * is_matrix}
    if is_muons:
        options["momentum"] = 0.85
        optimizer = torch.optim.Muon([parameter], adjust_lr_fn="match_rms_adamw", **options)
    else:
        optimizer = torch.optim.AdamW([parameter], betas=ADAM_BETAS, **options)
    optimizer.state[parameter] = own | {"step": state["step"]}
    parameter.grad = gradient.view(parameter.shape)
    optimizer.step()
    for key, x in slices.items():
        x.copy_(own[key].view(x.shape))


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize("native", [False, True])
@torch.no_grad()
def test_slices_move_as_under_pytorchs_muon_and_adamw(bf16, native, monkeypatch):
    """PyTorch's Muon works in bf16, which limits the agreement."""
    monkeypatch.setattr("s4ext.training.muon.runs_natively", lambda *_: native)
    network, rates = supernet(), [0.01, 0.02, 0.03, 0.0225, 0.015, 0.0075]
    settings = {"lr": 0.03, "warmup": 0.34, "weight_decay": 0.3, "clip_grad": 50}
    optimizer = SlicedMuon(network, make_recipe("default", settings), len(rates), bf16)
    start, expected = (copy.deepcopy(network.state_dict()) for _ in range(2))
    moments = ("momentum_buffer", "exp_avg", "exp_avg_sq")
    states = {
        name: {moment: torch.zeros_like(own) for moment in moments} | {"step": torch.zeros(())}
        for name, own in start.items()
    }
    for number, subnet in enumerate(network.space.sample(len(rates), seed=1)):
        model = network.extract(subnet)
        gradients = {name: torch.randn_like(own) for name, own in model.named_parameters()}
        clipped = min(50 / torch.nn.utils.get_total_norm(gradients.values()), 1)
        for name, gradient in gradients.items():
            parameter = network.get_parameter(name)
            parameter.grad = torch.full_like(parameter, torch.nan)
            leading(parameter.grad, *gradient.shape).copy_(gradient)
            step_in_pytorch(name, expected[name], gradient * clipped, states[name], rates[number])
        assert optimizer.step(number, [subnet]) == pytest.approx(rates[number])
    for name, own in network.named_parameters():
        tolerance = 0.05 if states[name]["momentum_buffer"].any() else 1e-4
        assert (own - expected[name]).norm() < tolerance * (own - start[name]).norm(), name


def test_a_step_changes_all_that_has_a_gradient_and_nothing_outside_the_slices(space):
    network = randomise(s4ext.Supernet(space))
    parameters, images = dict(network.named_parameters()), random_images(space.family, 2)
    optimizer = SlicedMuon(network, make_recipe("default", {"clip_grad": 0}), 4, bf16=False)
    for number, subnet in enumerate([space.largest, space.smallest, *space.sample(1)]):
        network(images, subnet).square().sum().backward()
        tensors = {name: [own, *optimizer.state[own].values()] for name, own in parameters.items()}
        before = {name: [x.clone() for x in own] for name, own in tensors.items()}
        reached = {name: own.grad.abs() for name, own in parameters.items() if own.grad is not None}
        in_use = slices_in_use(network.steps(subnet), parameters)
        optimizer.step(number, [subnet])
        for name, parameter in parameters.items():
            outside = torch.ones_like(parameter, dtype=torch.bool)
            leading(outside, *in_use.get(name, [0])).fill_(False)
            for old, new in zip(before[name], tensors[name], strict=True):
                assert not old.dim() or torch.equal(old[outside], new[outside]), name
            if name in reached:
                assert not reached[name][outside].any(), name
                moved = (parameter != before[name][0])[reached[name] > 1e-6]
                assert moved.sum() >= 0.9 * len(moved), name
        if not space.family.refit:
            assert sum(map(math.prod, in_use.values())) == space.family.count_params(subnet)


def test_a_matrix_has_a_column_for_each_input_of_its_layer(space):
    network = s4ext.Supernet(space)
    found = output_dimensions(network.steps(space.largest))
    for name, own in network.named_parameters():
        is_dense = name.endswith("weight") and own.dim() > 1
        if is_dense and not any(word in name for word in ("head", "norm", "local")):
            assert own.shape[found.pop(name) :].numel() == inputs(name, own), name
    assert not found


def test_a_resumed_training_ends_in_the_same_bits():
    def after(epochs, state=None):
        recipe = make_recipe("default", {"epochs": 2, "batch_size": 4})
        with training(supernet(), coloured(16), recipe, 0) as trainer:
            if state:
                trainer.restore(state)
            for epoch in epochs:
                trainer.run_epoch(epoch, None)
            return trainer.state()

    torch.testing.assert_close(after([1], after([0])), after([0, 1]), atol=0, rtol=0)


@pytest.mark.parametrize("native", [False, True])
def test_weights_with_their_channels_last_train_alike(native, monkeypatch):
    monkeypatch.setattr("s4ext.training.muon.runs_natively", lambda *_: native)
    plain = supernet()
    turned = copy.deepcopy(plain).to(memory_format=torch.channels_last)
    assert not turned.patch_embed.proj.weight.is_contiguous()
    for network in (plain, turned):
        s4ext.train(network, coloured(8), epochs=2, clip_grad=0)
    torch.testing.assert_close(turned.state_dict(), plain.state_dict())


def test_frozen_weights_stay():
    network = supernet().requires_grad_(False)
    start = weights(network)
    network.head.requires_grad_(True)
    s4ext.train(network, coloured(8), epochs=2)
    assert 0 < (weights(network) != start).sum() <= len(weights(network.head))


def test_trained_weights_and_deit_keep_to_adamw():
    assert make_recipe("default", {"lr": 1e-3}).optimizer == "muon"
    for name, settings in [("deit", {}), ("default", {"relative_lr": True})]:
        assert make_recipe(name, settings).optimizer == "adamw"
    with pytest.raises(s4ext.S4Error, match="relative_lr is for the optimizer adamw"):
        trained(optimizer="muon", relative_lr=True)


def test_a_parameter_that_no_step_names_is_trained_too():
    network = supernet()
    network.offset = torch.nn.Parameter(torch.zeros(network.family.num_classes))
    network.register_forward_hook(lambda module, _, logits: logits + module.offset)
    s4ext.train(network, coloured(8), epochs=2)
    assert network.offset.all()
