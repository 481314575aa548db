import pytest
import torch

from s4ext.training.precision import trains_in_bf16
from s4ext.training.recipe import make_recipe


def test_deits_rate_follows_the_batch_size_unless_it_is_given():
    assert make_recipe("deit", {}).lr == 5e-4
    assert make_recipe("deit", {"batch_size": 1024}).lr == 1e-3
    assert make_recipe("deit", {"batch_size": 1024, "lr": 3e-4}).lr == 3e-4


@pytest.mark.parametrize(
    ("precision", "has_bf16", "width", "expected"),
    [
        ("auto", True, 384, True),
        ("auto", True, 64, False),
        ("auto", False, 384, False),
        ("fp32", True, 384, False),
        ("bf16", False, 64, True),
    ],
)
def test_a_cpu_trains_in_bf16_only_where_that_pays(
    monkeypatch, precision, has_bf16, width, expected
):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: has_bf16)
    assert trains_in_bf16(precision, torch.device("cpu"), width) is expected
