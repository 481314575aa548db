import json
from dataclasses import replace
from importlib import import_module

import pytest
import torch

import s4ext
from s4ext.bench import contest, operators, subnets, suite
from s4ext.bench.baseline import PlainLoop, graphed
from s4ext.bench.contest import Contest, Side, large_gemm
from s4ext.bench.workloads import CIFAR, SMALL
from s4ext.evaluation.plan import StepTable
from s4ext.ops.kernels import Kernels
from tests.bench.toy import CPU, FAMILY, TOY, run_command
from tests.evaluation.test_auto import InProcess
from tests.targets import needs_gpu


@pytest.fixture(autouse=True)
def little_work(monkeypatch):
    monkeypatch.setattr(contest, "large_gemm", lambda _: Side(lambda: None, 1, 1000))
    monkeypatch.setitem(operators._FLOPS_TO_TIME, "cpu", 1)


def test_the_baseline_computes_the_supernets_logits():
    supernet = TOY.supernet(CPU.device).double()
    images = TOY.images(3, CPU.device, torch.float64)
    for subnet in TOY.space.sample(5, seed=0):
        logits = PlainLoop(supernet, torch.float64).forward_of(subnet)(images)
        torch.testing.assert_close(logits, supernet(images, subnet))


def test_a_row_follows_from_the_times(monkeypatch):
    clock = {"gemm": iter([2, 1] * 3), "theirs": iter([8, 12, 10]), "ours": iter([2, 1, 4])}
    monkeypatch.setattr(contest, "large_gemm", lambda _: Side(lambda: "gemm", 1, 100))
    monkeypatch.setattr(contest, "seconds", lambda work, _: next(clock[work()]))
    ours, theirs = Side(lambda: "ours", 20, 160), Side(lambda: "theirs", 40, 640)
    row = Contest("row", "images", "them", CPU, ours, theirs).run(rounds=3)
    assert (row.rate, row.baseline_rate, row.ratios, row.ratio) == (10, 4, [2, 6, 1.25], 2)
    assert (row.arithmetic_saved, row.share_of_product) == (2, 0.8)
    assert row.baseline_share_of_product == 0.64


@pytest.mark.parametrize(("int8_flops", "peak"), [(400, 400), (10, 100)])
def test_each_side_is_set_against_the_peak_of_its_type(monkeypatch, int8_flops, peak):
    monkeypatch.setattr(
        contest, "large_gemm", lambda setting: Side(list, 1, int8_flops if setting.int8 else 100)
    )
    monkeypatch.setattr(contest, "seconds", lambda *_: 1)
    sides = Side(list, 1, 80, int8=True), Side(list, 1, 50)
    row = Contest("row", "images", "them", replace(CPU, int8=True), *sides).run(rounds=1)
    assert (row.share_of_product, row.baseline_share_of_product) == (80 / peak, 0.5)


def test_the_peak_in_int8_multiplies_integers(monkeypatch):
    monkeypatch.setitem(contest._GEMM_SIZE, "cpu", 32)
    assert large_gemm(replace(CPU, int8=True)).work().dtype == torch.int32


def test_in_int8_the_evaluator_alone_is_quantised(monkeypatch, capsys):
    monkeypatch.setitem(suite.ROWS, "small-uniform", lambda *a: suite._uniform(TOY, *a))
    arguments = ("small-uniform", "--dtype", "int8", "--rounds", "1", "--json")
    report = json.loads(run_command(capsys, *arguments)[1])
    assert report["machine"]["dtype"] == "int8" and "float" in report["rows"][0]["against"]
    prepared = suite.prepare("small-uniform", suite.named_setting("cpu", "int8", "native"))
    assert prepared.ours.int8 and not prepared.baseline.int8


def test_the_baseline_is_scaled_by_arithmetic():
    chosen = TOY.uniform_subnets()
    prepared = subnets.against_plain_loop("toy", TOY, chosen, CPU)
    mean_flops = 2 * FAMILY.count_macs(chosen).mean()
    assert prepared.baseline.flops / prepared.baseline.units == pytest.approx(mean_flops)
    assert prepared.ours.units == len(chosen) * prepared.details["images"]


@pytest.mark.parametrize(("workload", "saved"), [(SMALL, 3.17), (CIFAR, 3.29)])
def test_sharing_saves_what_a_count_of_the_prefix_tree_predicts(workload, saved):
    with torch.device("meta"):
        supernet = s4ext.Supernet(workload.space)
    chosen = workload.uniform_subnets()
    executed = sum(plan.macs for plan in StepTable(supernet, chosen).plans())
    assert workload.family.count_macs(chosen).sum() / executed == pytest.approx(saved, abs=0.01)


@pytest.mark.parametrize(
    "prepare",
    [
        lambda: subnets.against_plain_loop("toy", TOY, TOY.uniform_subnets(), CPU),
        lambda: subnets.relative_against_absolute("toy", TOY, CPU),
        lambda: operators.against_strided_views(TOY, "mlp", "toy", CPU),
    ],
)
def test_sides_that_disagree_are_not_timed(monkeypatch, prepare):
    prepare()
    mlp = Kernels.mlp
    monkeypatch.setattr(Kernels, "mlp", lambda *a, **k: [1.01 * out for out in mlp(*a, **k)])
    with pytest.raises(s4ext.BackendError, match="disagree"):
        prepare()


@pytest.mark.parametrize("kind", ["linear", "mlp", "attention"])
def test_operator_rows_count_the_arithmetic_that_pytorch_counts(kind):
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.utils.flop_counter import FlopCounterMode

    baseline = operators.against_strided_views(TOY, kind, "toy", CPU).baseline
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        baseline.work()
    assert counter.get_total_flops() == baseline.flops


@needs_gpu
@torch.inference_mode()
def test_a_graph_gives_the_logits_of_each_new_batch():
    gpu = torch.device("cuda")
    forward = PlainLoop(TOY.supernet(gpu), torch.float32).forward_of(TOY.space.largest)
    batches = TOY.images(6, gpu, torch.float32).split(2)
    replay = graphed(forward, batches[0])
    for images in batches[::-1]:
        torch.testing.assert_close(replay(images), forward(images))


def test_shapes_are_timed_for_every_back_end(monkeypatch, capsys):
    InProcess(monkeypatch).torch_seconds = lambda shape: 0.5 if "attention" in shape else 2.0
    monkeypatch.setattr(import_module("s4ext.bench.workloads"), "SMALL", TOY)
    rows = json.loads(run_command(capsys, "--shapes", "--json")[1])["shapes"]
    # At each of two widths: a stem, a head, and two sizes of each branch for all tokens or one.
    assert len(rows) == 2 * (2 + 2 * 2 * 2)
    assert all((row["fastest"] == "torch") == ("attention" in row["shape"]) for row in rows)
    assert "native on 12, torch on 8" in " ".join(run_command(capsys, "--shapes")[1].split())


def test_the_command_prints_json_or_a_table(monkeypatch, capsys):
    toy = replace(TOY, name="small")
    monkeypatch.setitem(suite.ROWS, "small-uniform", lambda *a: suite._uniform(toy, *a))
    status, out, _ = run_command(capsys, "small-uniform", "--json", "--rounds", "2")
    (row,) = json.loads(out)["rows"]
    assert (status, row["name"], len(row["ratios"])) == (0, "small-uniform", 2)
    assert row["details"]["backend"] == "native-cpu"
    assert "plain PyTorch" in run_command(capsys, "small-uniform")[1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["smal"], "small-random"),
        (["--dtype", "int4"], "'int4'"),
        (["operators", "--dtype", "int8"], "float types only"),
        (["--shapes", "--dtype", "int8"], "only the native one"),
        (["--dtype", "fp16"], "float16"),
        (["--backend", "cublas"], "'cublas'"),
        (["graphed"], "need a GPU"),
        (["small-one", "--shapes"], "in place of rows"),
    ],
)
def test_a_mistake_is_named(capsys, arguments, message):
    status, out, err = run_command(capsys, *arguments)
    assert (status, out) == (2, "")
    assert message in err
