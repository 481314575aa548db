"""The `auto` back end. Most tests run the probe in this process, where they can plant faults."""

import json
import pickle
import signal
import tempfile
import warnings
from pathlib import Path

import pytest
import torch

import s4ext
from s4ext.evaluation import probe, probe_child, verdicts
from s4ext.evaluation.batching import preferred_batch
from s4ext.evaluation.call_shapes import ByShape, CallShape
from s4ext.evaluation.census import census
from s4ext.evaluation.plan import StepTable
from s4ext.evaluation.program import Program
from s4ext.evaluation.trial import Trial
from s4ext.evaluation.walk import walk
from s4ext.evaluation.weights import PreparedWeights
from s4ext.ops import triton_operators
from s4ext.ops.blas import BLAS
from s4ext.ops.kernels import Kernels
from tests.families.test_every_family import SPACES
from tests.networks import random_images, randomise, small_supernet
from tests.targets import needs_gpu

CHOICES = {"embed_dim": [16, 24], "depth": [1, 2], "num_heads": [2], "mlp_ratio": [1, 2]}
SUPERNET = small_supernet(CHOICES)
SUBNETS = list(SUPERNET.space.all_subnets())


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("S4EXT_DATA_CACHE", str(tmp_path / "cache"))


class InProcess:
    """The probe with no child and no clock. PyTorch takes `torch_seconds(shape)`, and we take 1."""

    def __init__(self, monkeypatch):
        self.jobs, self.native_seconds, self.torch_seconds = [], 1.0, lambda shape: 2.0
        monkeypatch.setattr(probe, "run_child", self.run)
        monkeypatch.setattr(probe_child._Probe, "_times", self.times)

    def run(self, job):
        self.jobs.append(job)
        with tempfile.NamedTemporaryFile("r") as log:
            probe_child.main(json.loads(json.dumps(job)), Path(log.name))
            return list(map(json.loads, log)), 0, ""

    def times(self, trial, contenders, batch):
        seconds = {"native": self.native_seconds, "torch": self.torch_seconds(str(trial._shape))}
        return {name: seconds[name] for name in contenders}


@pytest.fixture
def probed(monkeypatch):
    return InProcess(monkeypatch)


def auto(supernet=SUPERNET, **options):
    return s4ext.Evaluator(supernet, torch.float32, "auto", **options)


def logits(evaluator, subnets=SUBNETS, images=4):
    return evaluator.logits(subnets, random_images(evaluator.supernet.family, images))


def assert_right(result, images=4):
    with torch.no_grad():
        expected = [SUPERNET(random_images(SUPERNET.family, images), each) for each in SUBNETS]
    torch.testing.assert_close(result, torch.stack(expected), rtol=0, atol=1e-4)


def on_torch(evaluator):
    return {shape for shape, choice in evaluator.choices.items() if choice == "torch"}


def plant(monkeypatch, spoil):
    """`spoil(out, hidden)` changes what the native MLP gives, except to a trace."""
    mlp = Kernels.mlp

    def spoilt(kernels, x, fc1, fc2, hidden, **options):
        outs = mlp(kernels, x, fc1, fc2, hidden, **options)
        return [spoil(out, hidden) for out in outs] if type(kernels) is Kernels else outs

    monkeypatch.setattr(Kernels, "mlp", spoilt)


@pytest.mark.parametrize(
    "torch_seconds",
    [lambda shape: 0.97, lambda shape: 0.8 if "linear 16 " in shape else 2.0],
    ids=["within noise", "on a rare shape"],
)
def test_the_kernels_stay_unless_pytorch_clearly_wins(probed, torch_seconds):
    probed.torch_seconds, evaluator = torch_seconds, auto()
    assert (evaluator.choices, evaluator.backend_name) == (None, "auto-cpu")
    assert torch.equal(logits(evaluator), logits(s4ext.Evaluator(SUPERNET, torch.float32)))
    assert evaluator.backend_name == "native-cpu"


def test_every_option_of_a_refitted_supernet_is_checked_and_runs_mixed(probed):
    choices = {"embed_dim": 24, "depth": 2, "num_heads": [0, 1, 2], "mlp_channels": [0, 8, 24]}
    options = dict.fromkeys(("by_channels", "refit", "gated", "qk_norm", "fc_norm"), True)
    supernet = small_supernet(choices, activation="silu", pool="mean", **options)
    probed.torch_seconds = lambda shape: 0.1 if "hidden=8" in shape else 2.0
    evaluator, subnets = auto(supernet), supernet.space.sample(12, seed=0)
    with torch.no_grad():
        expected = [supernet(random_images(supernet.family, 4), each) for each in subnets]
    torch.testing.assert_close(logits(evaluator, subnets), torch.stack(expected), rtol=0, atol=1e-4)
    assert on_torch(evaluator) == {"mlp 10x24 hidden=8 bias norm add_input refit gated silu"}
    assert evaluator.choices.keys() >= {
        "attention 10x24 heads=2 head_dim=8 bias norm add_input refit qk_norm",
        "add_bias 10x24",
        "norm 9x24 mean_only",
    }


def test_a_fault_in_a_smaller_refitted_sibling_is_caught(monkeypatch):
    shape = CallShape.of("mlp", (10, 24), hidden=32, bias=True, refit=True)
    trial, mlp = Trial(shape, torch.device("cpu"), torch.float32), Kernels.mlp
    error, allowed = trial.check(Kernels(), 3)
    assert error <= allowed

    def sharing(kernels, x, fc1, fc2, hidden, **options):
        return mlp(kernels, x, fc1, fc2[-1], hidden, **options)

    monkeypatch.setattr(Kernels, "mlp", sharing)
    error, allowed = trial.check(Kernels(), 3)
    assert error > allowed


def test_each_shape_gets_its_own_winner_and_choices_repeat(probed, tmp_path, monkeypatch):
    probed.torch_seconds = lambda shape: 0.1 if "hidden=48" in shape else 2.0
    first = auto()
    assert_right(mixed := logits(first))
    assert first.backend_name == "mixed-cpu"
    assert on_torch(first) == {f"mlp {n}x24 hidden=48 bias norm add_input" for n in (1, 10)}
    assert torch.equal(logits(pickle.loads(pickle.dumps(first))), mixed)

    monkeypatch.setenv("S4EXT_DATA_CACHE", str(tmp_path / "another machine"))
    probed.torch_seconds = lambda shape: 0.1 if "attention" in shape else 2.0
    again = s4ext.Evaluator(SUPERNET, torch.float32, choices=json.loads(json.dumps(first.choices)))
    assert torch.equal(logits(again), mixed) and again.choices == first.choices


def test_choices_for_other_shapes_do_no_harm(probed):
    evaluator = auto(choices={"stem": "native", "mlp 5x5 hidden=5": "triton"})
    assert_right(logits(evaluator))
    assert evaluator.backend_name == "native-cpu"


@pytest.mark.parametrize(
    "spoil",
    [
        lambda out, hidden: out * (1.01 if hidden[-1] == 48 else 1),
        lambda out, hidden: out.index_fill(0, torch.tensor([2] * (hidden[-1] == 48)).long(), 0),
        lambda out, hidden: out * (torch.nan if hidden[-1] == 48 and len(hidden) > 1 else 1),
        lambda out, hidden: out.view(7) if hidden[-1] == 48 else out,
    ],
    ids=["at one width", "in one image", "with siblings", "raising"],
)
def test_a_wrong_kernel_costs_one_warning_even_if_it_was_chosen_elsewhere(
    probed, monkeypatch, spoil
):
    plant(monkeypatch, spoil)
    evaluator = auto(choices={"mlp 10x24 hidden=48 bias norm add_input": "native"})
    with pytest.warns(s4ext.S4Warning, match="native mlp kernels failed") as caught:
        assert_right(logits(evaluator))
        assert_right(logits(evaluator, images=9), images=9)
    assert len(caught) == 1 and len(on_torch(evaluator)) == 2
    with warnings.catch_warnings(action="error"):
        assert_right(logits(auto(choices=evaluator.choices)))


def test_the_probe_takes_the_images_given_and_checks_again_for_more(probed, monkeypatch):
    plant(monkeypatch, lambda out, _: out + (len(out) > 8))
    evaluator = auto()
    with warnings.catch_warnings(action="error"):
        logits(evaluator, images=8)
        logits(evaluator, images=5)
        assert_right(logits(evaluator, images=16), images=16)
    (job,) = probed.jobs
    assert {batch for _, batch, _ in job["trials"]} == {8}
    with pytest.warns(s4ext.S4Warning, match="native mlp kernels failed"):
        assert_right(logits(evaluator, images=17), images=17)


def test_one_probe_serves_a_whole_search(probed):
    images = random_images(SUPERNET.family, 20)
    scorer = auto().scorer((images, torch.zeros(20, dtype=torch.int64)))
    scorer.correct([s4ext.Subnet(16, 1, 2, 1)], [3])
    scorer.correct(SUBNETS, range(7))
    scorer(SUBNETS[:1])
    assert len(probed.jobs) == 1


def hidden_sizes(job):
    return {dict(shape.options).get("hidden") for shape, _, _ in job["trials"]} - {None}


def refitted(channels):
    choices = {"embed_dim": [16, 24], "depth": 2, "num_heads": 2, "mlp_channels": channels}
    return small_supernet(choices, by_channels=True, refit=True)


def test_a_space_of_many_sizes_is_checked_only_as_far_as_calls_need(probed):
    evaluator = auto(refitted(range(0, 64, 4)))
    for channels in [(8, 20), (20, 20), (8, 20), (0, 12)]:
        logits(evaluator, [s4ext.Subnet(embed_dim=24, depth=2, num_heads=2, mlp_channels=channels)])
    # The last block computes one token, which is another shape.
    assert list(map(hidden_sizes, probed.jobs)) == [{8, 20}, {20}, {12}]


def test_a_size_between_the_spaces_choices_is_checked_too(probed, monkeypatch):
    plant(monkeypatch, lambda out, hidden: out + (hidden[-1] == 11))
    evaluator = auto(supernet := refitted([8, 24]))
    logits(evaluator, [supernet.space.largest])
    subnet = s4ext.Subnet(embed_dim=24, depth=2, num_heads=2, mlp_channels=11)
    with pytest.warns(s4ext.S4Warning, match="native mlp kernels failed"):
        (found,) = logits(evaluator, [subnet])
    expected = supernet(random_images(supernet.family, 4), subnet).detach()
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-4)
    assert list(map(hidden_sizes, probed.jobs)) == [{8, 24}, {11}]


def test_a_child_that_lacks_memory_checks_a_smaller_batch_and_none_larger_runs(probed, monkeypatch):
    def crowded(out, _):
        if len(out) > 300:
            raise RuntimeError("Triton Error [CUDA]: out of memory")
        return out

    plant(monkeypatch, crowded)
    batches, walk = [], Program.walk
    monkeypatch.setattr(Program, "walk", lambda *a: batches.append(len(a[2])) or walk(*a))
    evaluator = auto(batch_size=1000)
    with warnings.catch_warnings(action="error"):
        for _ in range(2):
            logits(evaluator, SUBNETS[:1], images=1000)
    assert (len(probed.jobs), set(batches)) == (1, {250})


def test_a_kernel_that_drops_the_positions_is_caught(probed, monkeypatch):
    linear = Kernels.linear

    def careless(kernels, x, *given, residual=None, **options):
        whole = residual is not None and len(residual) == x[..., 0].numel()
        return linear(kernels, x, *given, residual=residual if whole else None, **options)

    monkeypatch.setattr(Kernels, "linear", careless)
    with pytest.warns(s4ext.S4Warning, match="native linear kernels failed"):
        assert_right(logits(auto()))


@needs_gpu
def test_a_batch_that_would_wait_for_python_takes_the_native_kernels(probed, monkeypatch):
    probed.native_seconds, probed.torch_seconds = 400e-6, lambda shape: 200e-6
    supernet = small_supernet(CHOICES | {"embed_dim": [16], "mlp_ratio": [1]}).cuda()
    monkeypatch.setattr(probe_child._Probe, "_fault", lambda *_: None)
    monkeypatch.setattr(triton_operators, "why_unsupported", lambda *_: "not in this test")
    batches, walk = [], Program.walk
    monkeypatch.setattr(Program, "walk", lambda *a: batches.append(len(a[2])) or walk(*a))
    evaluator = s4ext.Evaluator(supernet)
    whole, few = (logits(evaluator, SUBNETS[:1], images) for images in (16, 3))
    assert (evaluator.backend_name, batches) == ("torch-cuda", [3])
    torch.testing.assert_close(few, whole[:, :3], atol=0.1, rtol=0)


def test_a_gpus_batch_fits_a_grid():
    steps = SUPERNET.steps(SUBNETS[0])
    assert preferred_batch(steps, torch.device("cuda"), torch.bfloat16) == 65535


def test_verdicts_are_kept_for_one_build_and_type(probed, monkeypatch):
    logits(auto())
    logits(auto(small_supernet(CHOICES | {"depth": [2, 3]})), [s4ext.Subnet(24, 3, 2, 2)])
    assert len(probed.jobs) == 1
    path = verdicts.verdicts_path(torch.device("cpu"), torch.float32)
    path.write_bytes(path.read_bytes()[:-9])
    logits(auto())
    logits(s4ext.Evaluator(SUPERNET, torch.bfloat16, "auto"))
    monkeypatch.setattr(verdicts, "_build_digest", lambda: "another")
    logits(auto())
    assert len(probed.jobs) == 4


def test_a_cache_that_cannot_be_written_costs_only_time(probed, tmp_path):
    (tmp_path / "cache").touch()
    assert_right(logits(auto()))


@pytest.mark.parametrize(
    "ending",
    [
        ([{"running": "native"}], -signal.SIGUSR1, ""),
        ([{"running": None}], 1, "torch.OutOfMemoryError: full"),
    ],
    ids=["killed", "out of memory"],
)
def test_a_probe_that_cannot_finish_blames_no_kernel(probed, monkeypatch, ending):
    given = {"mlp 10x24 hidden=48 bias norm add_input": "native"}
    evaluator = auto(choices=given)
    with monkeypatch.context() as patch, pytest.warns(s4ext.S4Warning) as caught:
        patch.setattr(probe, "run_child", lambda job: ending)
        assert_right(logits(evaluator))
        logits(evaluator, images=50)
    assert ["could not check" in str(each.message) for each in caught] == [True]
    assert (evaluator.backend_name, evaluator.choices) == ("torch-cpu", given)
    logits(later := auto())
    assert later.backend_name == "native-cpu"


def test_a_kernel_that_crashes_ends_only_the_child(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(
        "import ctypes\n"
        "from s4ext.ops.kernels import Kernels\n"
        "Kernels.mlp = lambda *_, **__: ctypes.string_at(8)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    for _ in range(2):
        evaluator = auto()
        with pytest.warns(s4ext.S4Warning, match="native mlp .*Segmentation fault") as caught:
            assert_right(logits(evaluator))
        assert len(caught) == 1
        assert {shape for shape in evaluator.choices if "mlp" in shape} <= on_torch(evaluator)
        monkeypatch.setattr(probe, "run_child", None)


@pytest.mark.parametrize("share", [True, False])
@pytest.mark.parametrize("family", SPACES)
def test_the_census_finds_every_shape_that_subnets_call(family, share, tmp_path):
    assert_census_is_whole(randomise(s4ext.Supernet(SPACES[family](tmp_path))).eval(), share)


def test_the_census_takes_skipped_branches_and_choices_for_each_block():
    choices = {"num_heads": [[0, 2], [1, 3]], "mlp_channels": [0, 8, 24]}
    options = {"by_channels": True, "refit": True}
    assert_census_is_whole(small_supernet(choices | {"embed_dim": [16, 24], "depth": 2}, **options))
    choices = {"embed_dim": 16, "depth": [1, 3], "num_heads": [0, 2], "mlp_channels": [0, 8]}
    assert_census_is_whole(small_supernet(choices, **options))


def assert_census_is_whole(supernet, share=True):
    uses, called = census(supernet, supernet.covering_subnets, torch.float32, share), {}
    ops = ByShape(
        lambda shape, x: called.update({shape: max(len(x), called.get(shape, 0))}) or BLAS
    )
    x = supernet.first_input(random_images(supernet.family, 2), torch.float32)
    subnets = supernet.space.sample(8, seed=0)
    for some in (subnets, *([each] for each in subnets)):
        for plan in StepTable(supernet, some).plans(share):
            list(walk(plan, PreparedWeights(supernet, ops, torch.float32), x))
    assert called.items() <= {(shape, 2 * use.batch_per_image) for shape, use in uses.items()}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("family", SPACES)
def test_right_kernels_pass_on_every_familys_shapes(probed, family, dtype, tmp_path):
    supernet = s4ext.Supernet(SPACES[family](tmp_path))
    evaluator = s4ext.Evaluator(supernet, dtype, "auto")
    with warnings.catch_warnings(action="error", category=s4ext.S4Warning):
        logits(evaluator, [supernet.space.largest])
    assert evaluator.backend_name == "native-cpu"
