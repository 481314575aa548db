"""Several processes, on gloo over the loopback interface."""

import json
import os
import shutil
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

import s4ext
from s4ext.cli import main
from s4ext.families import backbone
from s4ext.ranks import ALONE, Ranks, joined
from s4ext.training.batches import divided_batch
from s4ext.training.recipe import Recipe
from s4ext.training.trainer import Trainer, training
from tests.families.backbones import tiny_backbone
from tests.networks import random_images, randomise, small_supernet
from tests.pipeline import tiny
from tests.pipeline.processes import (
    PATIENCE_SECONDS,
    Process,
    free_port,
    run_command,
    run_ranks,
    signal_in_stage,
    start_ranks,
)
from tests.pipeline.test_delivery import SPOILT
from tests.pipeline.test_starts import BRIEF, FAMILIES


def result_in(folder):
    return json.loads((folder / "out/result.json").read_text())


def assert_all_succeed(ends):
    assert [status for status, _ in ends] == [0] * len(ends), ends


@given(st.integers(1, 70), st.integers(1, 70), st.integers(1, 9))
def test_the_ranks_parts_hold_each_image_of_a_batch_once(size, images, count):
    recipe, whole = Recipe(batch_size=size), min(size, images)
    if whole < count:
        with pytest.raises(s4ext.S4Error, match="at least"):
            divided_batch(recipe, images, Ranks(0, count))
        return
    parts = [range(whole)[divided_batch(recipe, images, Ranks(i, count))[1]] for i in range(count)]
    assert [image for part in parts for image in part] == list(range(whole))
    assert all(parts)


def trained(sampling, ranks):
    """In float64, so that the order of a sum makes no visible difference."""
    supernet = small_supernet().double()
    data = random_images(supernet.family, 33), torch.arange(33) % 7
    recipe = Recipe(epochs=2, batch_size=11, flip=False, sampling=sampling, precision="fp32")
    with training(supernet, data, recipe, 0, ranks) as trainer:
        losses = [trainer.run_epoch(epoch, None).loss for epoch in range(2)]
    return supernet.state_dict() | {"losses": torch.tensor(losses)}


def train_as_a_rank(sampling):
    with joined() as ranks:
        save_file(trained(sampling, ranks), "trained")


@pytest.mark.parametrize(("sampling", "count"), [("single", 2), ("sandwich", 3)])
def test_ranks_train_the_weights_that_one_process_would(tmp_path, sampling, count):
    assert_all_succeed(run_ranks([partial(train_as_a_rank, sampling)] * count, tmp_path))
    first, *others = (load_file(tmp_path / f"rank{rank}/trained") for rank in range(count))
    torch.testing.assert_close(first, trained(sampling, ALONE), atol=1e-6, rtol=1e-6)
    for other in others:
        torch.testing.assert_close(other, first, atol=0, rtol=0)


@pytest.mark.parametrize("count", [2, 3])
def test_ranks_score_every_image_as_one_process_does(job, finished, tmp_path, count):
    def calls(folder):
        paths = folder.glob("store/scores/*/record.json")
        return {path.parent.name: json.loads(path.read_text())["record"] for path in paths}

    (tmp_path / "rank0").mkdir()
    scored = shutil.ignore_patterns("scores", "search", "exploration", "result.json")
    out = shutil.copytree(finished[0], tmp_path / "rank0/out", ignore=scored)
    assert_all_succeed(run_ranks([run_command(job)] * count, tmp_path))
    assert calls(out) == calls(finished[0]) and calls(out)
    assert tiny.untimed(result_in(out.parent)) == tiny.untimed(finished[1])


def test_ranks_score_by_loss_and_deliver_inherited_weights(job, tmp_path):
    overrides = [*SPOILT, "search.metric=loss"]
    assert_all_succeed(
        run_ranks([run_command(job, *(f"--set={o}" for o in overrides))] * 2, tmp_path)
    )
    best, val = result_in(tmp_path / "rank0")["best"], s4ext.load_data(job / "data").val
    logits = s4ext.load_model(tmp_path / "rank0/out")(val.images)
    loss = torch.nn.functional.cross_entropy(logits, val.labels).item()
    assert best["weights"] == "inherited" and not list((tmp_path / "rank1").iterdir())
    assert best["validation"]["inherited"]["score"] == pytest.approx(-loss, abs=1e-5)


def torchrun(folder, command):
    """Also checks that the ranks' threads end first: one that outlives Python can abort it."""
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    loopback = ["--master-addr", "127.0.0.1", "--master-port", str(free_port())]
    done = subprocess.run(
        [*launcher, *loopback, Path(__file__).with_name("listing_threads.py"), *command.args[0]],
        cwd=folder,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=PATIENCE_SECONDS,
    )
    left = [line for line in done.stderr.splitlines() if "threads left:" in line]
    assert left and not any("gloo" in line for line in left), done.stderr
    return done


def test_torchrun_reports_an_error_in_training_once(job, tmp_path):
    done = torchrun(tmp_path, run_command(job, "--set", "train.lr=1e6"))
    assert done.returncode and done.stderr.count("Training diverged") == 1, done.stderr


def test_torchrun_runs_the_whole_job_and_prints_it_once(job, tmp_path):
    done = torchrun(tmp_path, run_command(job, "--json"))
    assert done.returncode == 0 and done.stderr.count("Train supernet 1     begins") == 1
    result, test = json.loads(done.stdout), s4ext.load_data(job / "data").test
    hits = s4ext.load_model(tmp_path / "out")(test.images).argmax(1) == test.labels
    assert result == result_in(tmp_path)
    assert result["best"]["test_accuracy"] == hits.double().mean() > 0.7


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_runs_and_only_the_first_rank_writes(job, tmp_path, name):
    overrides = [
        f"family={FAMILIES[name].replace('BACKBONE', tiny_backbone(tmp_path))}",
        "space={embed_dim: [4, 8], depth: [1, 2], mlp_ratio: [1, 2]}",
        "budget.params=1M",
        "evaluate.backend=auto",
        *BRIEF,
        "train={recipe: deit, epochs: 2, batch_size: 94}",
    ]
    command = run_command(job, *(f"--set={override}" for override in overrides))
    ends = run_ranks([command] * 2, tmp_path)
    # So brief a training may end at chance, which the first rank alone reports.
    failed = result_in(tmp_path / "rank0")["failure"]
    assert [status for status, _ in ends] == [2 if failed else 0, 0], ends
    test = s4ext.load_data(job / "data").test
    hits = s4ext.load_model(tmp_path / "rank0/out")(test.images).argmax(1) == test.labels
    assert result_in(tmp_path / "rank0")["best"]["test_accuracy"] == hits.double().mean()
    assert not list((tmp_path / "rank1").iterdir())


def test_a_dead_rank_ends_the_job_which_resumes_with_another_number(job, tmp_path):
    outputs = ""
    for count, moment in [(2, ("train_supernets", 9)), (3, ("search", 2)), (2, ("retrain", 15))]:
        kill = partial(signal_in_stage, signal.SIGKILL, *moment)
        *others, last = run_ranks([run_command(job)] * count, tmp_path, kill)
        assert last[0] == -signal.SIGKILL
        for status, output in others:
            assert status == 1 and "another rank has ended" in output, output
            outputs += output
    status, output = Process(run_command(job), tmp_path / "rank0").wait()
    assert "Train supernet 1     resumes after epoch 1" in outputs
    assert status == 0 and "Retrain the winner   resumes after epoch 2" in output
    assert result_in(tmp_path / "rank0")["best"]["test_accuracy"] > 0.7


def test_ranks_that_are_killed_and_resumed_end_as_if_left_alone(job, tmp_path_factory):
    alone, killed = (tmp_path_factory.mktemp(name) for name in ("alone", "killed"))
    # Three, since the order of a sum of two cannot matter.
    command = [run_command(job)] * 3
    assert_all_succeed(run_ranks(command, alone))
    for moment in [("train_supernets", 9), ("retrain", 15)]:
        ends = run_ranks(command, killed, partial(signal_in_stage, signal.SIGTERM, *moment))
        assert [status for status, _ in ends] == [1, 1, -signal.SIGTERM]
    assert_all_succeed(run_ranks(command, killed))
    assert tiny.outcome(killed / "rank0") == tiny.outcome(alone / "rank0")


def test_a_rank_that_hangs_ends_the_job_after_the_timeout(job, tmp_path):
    freeze = partial(signal_in_stage, signal.SIGSTOP, "train_supernets", 2)
    first, frozen = start_ranks([run_command(job, "--rank-timeout", 10)] * 2, tmp_path, freeze)
    try:
        status, output = first.wait()
    finally:
        frozen.process.kill()
    assert status == 1 and "no answer for 10 s" in output and "Train supernet 1" in output


def fail_with(message):
    def step(*_):
        raise RuntimeError(message)

    Trainer._step = step


@pytest.mark.parametrize(
    ("message", "is_lost"), [("Application timeout caused pair closure", True), ("a bug", False)]
)
def test_only_gloos_errors_are_blamed_on_another_rank(job, tmp_path, message, is_lost):
    """DDP has two operations waiting, and which of them times out first is a race."""
    _, (status, output) = run_ranks([run_command(job)] * 2, tmp_path, partial(fail_with, message))
    assert status == 1 and message in output
    assert ("the same command resumes" in output, "Traceback" in output) == (is_lost, not is_lost)


def poison_the_images():
    inputs = Trainer._inputs
    Trainer._inputs = lambda self, images, *rest: inputs(self, images * torch.nan, *rest)


def test_what_one_rank_finds_wrong_stops_them_all(job, tmp_path):
    def assert_stopped(message, first, second, prepare=None):
        for status, output in run_ranks([first, second], tmp_path, prepare):
            assert status == 2 and output.count("error: ") == 1 and message in output, output

    command, other = run_command(job), tiny.write_job(tmp_path / "other", seed=1)
    assert_stopped("seed is 0 on rank 0 and 1 here", command, run_command(job, "--seed", 1))
    assert_stopped("on rank 1, nowhere does not", command, run_command(job, "--data", "nowhere"))
    assert_stopped("are not those of rank 0", command, run_command(other))
    lone = run_command(job, "--set", "retrain.batch_size=1")
    assert_stopped("retrain: 2 ranks need a batch of at least 2", lone, lone)
    assert not tiny.contents(tmp_path / "rank0")
    assert_stopped("Some training images hold NaN", command, command, poison_the_images)


def load_other_backbone_weights():
    digest = backbone._digest
    backbone._digest = lambda config, model: digest(config, randomise(model, seed=9))


def test_ranks_with_different_backbones_are_refused(job, tmp_path):
    overrides = [
        f"family={FAMILIES['ladder'].replace('BACKBONE', tiny_backbone(tmp_path))}",
        "space={embed_dim: [4, 8], depth: 1, mlp_ratio: 1}",
        "budget.params=1M",
    ]
    command = run_command(job, *(f"--set={override}" for override in overrides))
    for status, output in run_ranks([command] * 2, tmp_path, load_other_backbone_weights):
        assert status == 2 and "weights or their settings are not those of rank 0" in output


def test_a_launch_that_cannot_work_is_refused(command, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.delenv("RANK", raising=False)
    status, _, err = command("run")
    assert status == 2 and "RANK is not set" in err
    assert command("presets")[0] == 0
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "job")
    status, _, err = command("export", "out")
    assert status == 2 and "without torchrun" in err


def test_each_rank_takes_the_gpu_of_its_number(monkeypatch):
    chosen = []
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "set_device", chosen.append)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    monkeypatch.setattr(torch, "set_num_threads", chosen.append)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert Ranks(3, 4, 1).device("cuda") == torch.device("cuda", 1) and chosen == [1, 8]
    with pytest.raises(s4ext.S4Error, match="lower --nproc-per-node"):
        Ranks(2, 4, 2).device("cuda")
    with pytest.raises(s4ext.S4Error, match="every rank would use cuda:1"):
        Ranks(0, 2, 0).device("cuda:1")


def test_each_stage_on_its_own_runs_on_several_ranks(job, command, tmp_path):
    def on_ranks(*arguments):
        ends = run_ranks([partial(main, [*map(str, arguments), "--json"])] * 2, tmp_path)
        assert_all_succeed(ends)
        assert "{" not in ends[1][1] and not list((tmp_path / "rank1").iterdir())
        return json.loads(ends[0][1][ends[0][1].index("{") :])

    on_ranks("train", job / "tiny.yaml", "--data", job / "data", "--out=S")
    shutil.copytree("rank0/S", "S")
    for name, option in [("evaluate", "--random=3"), ("search", "--set=search.generations=1")]:
        found = on_ranks(name, "S", option)
        assert found == json.loads(command(name, "S", option, "--json")[1])
    (tmp_path / "best.json").write_text(json.dumps(found))
    trained = on_ranks(
        "train",
        "--start=S",
        "--subnet",
        tmp_path / "best.json",
        "--out=M",
        "--set=retrain.epochs=2",
    )
    val = s4ext.load_data(job / "data").val
    hits = s4ext.load_model("rank0/M")(val.images).argmax(1) == val.labels
    assert trained["epochs"][-1]["validation"] == hits.double().mean() > 0.5
