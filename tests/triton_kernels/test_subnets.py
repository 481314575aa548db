"""Whole subnets. Runs on a card, and in the interpreter through test_interpreter.py."""

import copy
import json
import pickle

import pytest
import torch

import s4ext
from s4ext.evaluation.verdicts import verdicts_path
from s4ext.families import FAMILIES
from tests.evaluation.test_logits import assert_matches_pytorch
from tests.families.test_every_family import SPACES
from tests.networks import random_images, randomise, small_supernet


@pytest.fixture
def target(target):
    if target.dtype == torch.float32:
        pytest.skip("would double the interpreter's time")
    return target


@pytest.mark.parametrize("family", sorted(FAMILIES))
def test_logits_meet_the_tolerance(target, family, tmp_path):
    space = SPACES[family](tmp_path)
    supernet, images = randomise(s4ext.Supernet(space)).eval(), random_images(space.family, 2)
    subnets = [space.smallest, *space.sample(1 if target.kind == "interpreter" else 12, seed=0)]
    evaluator = s4ext.Evaluator(copy.deepcopy(supernet).to(target.device), target.dtype, "triton")
    assert evaluator.backend_name == f"triton-{target.device.type}"
    logits = evaluator.logits(subnets, images)
    assert_matches_pytorch(logits, supernet, subnets, images, target.dtype)


def test_auto_passes_triton_and_runs_it_where_it_is_chosen(target, tmp_path, monkeypatch):
    monkeypatch.setenv("S4EXT_DATA_CACHE", str(tmp_path))
    supernet = small_supernet({"embed_dim": 24, "depth": 1, "num_heads": 2, "mlp_ratio": [1, 2]})
    subnets, images = list(supernet.space.all_subnets()), random_images(supernet.family, 2)
    on_device = copy.deepcopy(supernet).to(target.device)
    # On a CPU the native kernels take no float16, and `auto` would warn of it.
    dtype = torch.float32 if target.kind == "interpreter" else target.dtype
    first = s4ext.Evaluator(on_device, dtype, "auto")
    first.logits(subnets, images)
    verdicts = json.loads(verdicts_path(first.device, dtype).read_text())
    assert {shape.split()[0] for shape in verdicts} == {"linear", "attention", "mlp"}
    for shape, verdict in verdicts.items():
        assert "triton" in verdict["seconds"] and not verdict["faults"], (shape, verdict)

    chosen = s4ext.Evaluator(on_device, dtype, choices=dict.fromkeys(first.choices, "triton"))
    chosen = pickle.loads(pickle.dumps(chosen))
    assert_matches_pytorch(chosen.logits(subnets, images), supernet, subnets, images, dtype)
    assert chosen.backend_name == f"triton-{target.device.type}"
