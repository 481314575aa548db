"""The commands with `--device cuda`, each in a process that has the pretend GPU."""

import json
import shutil
import signal
from functools import partial

import numpy as np
import pytest
import torch

import s4ext
from s4ext.pipeline.saved import open_supernet
from tests.pipeline import tiny
from tests.pipeline.processes import signal_in_stage
from tests.pretend_gpu import fashion
from tests.pretend_gpu.agreement import assert_agrees, check_run
from tests.pretend_gpu.fashion import kernels
from tests.pretrained.originals import transformers_model

NATIVE = "--set=evaluate.backend=native"
KERNELS = {"norm_gemm", "attention", "gemm", "fused_mlp"}
INT8_KERNELS = {"quantise", "int8_gemm", "attention"}


@pytest.fixture(scope="module")
def finished(job, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    ended = fashion.run(job, folder)
    assert ended.status == 0, ended.output
    return folder, ended


def test_a_run_goes_from_image_files_to_a_report_with_the_scores_of_the_cpu(job, finished):
    folder, ended = finished
    result = check_run(job, folder)
    assert (result["backend"], result["dtype"]) == ("native-cuda", "bfloat16")
    assert kernels(ended.calls) >= KERNELS and kernels(ended.probed) >= kernels(ended.calls)
    assert {call["operator"] for call in ended.calls} == {"run_program"}
    assert "PyTorch" not in ended.output


def test_a_killed_run_resumes_to_the_same_end(job, finished, tmp_path):
    outputs = ""
    shutil.copytree(finished[0] / "cache", tmp_path / "cache")
    # An epoch has 8 steps.
    for moment in [("train_supernets", 12), ("search", 1), ("retrain", 20)]:
        kill = partial(signal_in_stage, signal.SIGKILL, *moment)
        ended = fashion.run(job, tmp_path, prepare=kill)
        assert ended.status == -signal.SIGKILL and not ended.probed, ended.output
        outputs += ended.output
    last = fashion.run(job, tmp_path)
    assert last.status == 0 and not last.probed, last.output
    assert "resumes after epoch 1" in outputs and "resumes after epoch 2" in last.output
    assert tiny.outcome(tmp_path) == tiny.outcome(finished[0])


@pytest.mark.parametrize("dtype", ["bf16", "fp16", "int8"])
def test_evaluate(job, finished, tmp_path, dtype):
    arguments = ["evaluate", finished[0] / "out", "--random", 4, f"--set=evaluate.dtype={dtype}"]
    ended = fashion.s4ext(tmp_path, *arguments, NATIVE, "--device", "cuda", "--json")
    scores, subnets = (
        [row[key] for row in ended.json()["subnets"]] for key in ("accuracy", "subnet")
    )
    supernet = open_supernet(finished[0] / "out", None).supernet
    assert_agrees(scores, supernet, subnets, s4ext.load_data(job / "data").val)
    assert kernels(ended.calls) >= (INT8_KERNELS if dtype == "int8" else KERNELS)
    stream = "Fp16" if dtype == "fp16" else "Bf16"
    assert any(stream in name for call in ended.calls for name in call["kernels"])


def test_search(job, finished, tmp_path):
    supernet = open_supernet(finished[0] / "out", None).supernet
    most = int(supernet.family.count_params(supernet.space.largest)) // 2
    arguments = ["search", finished[0] / "out", "--params", most, NATIVE, "--device", "cuda"]
    settings = "--set=search={generations: 2, population: 4, parents: 2}"
    ended = fashion.s4ext(tmp_path, *arguments, settings, "--json")
    best = ended.json()["best"]
    val = s4ext.load_data(job / "data").val
    assert_agrees([best["score"]], supernet, [best["subnet"]], val)
    assert best["params"] <= most and kernels(ended.calls) >= KERNELS


def test_export(job, finished, tmp_path):
    import onnxruntime

    paths = fashion.s4ext(
        tmp_path, "export", finished[0] / "out", "--out", "files", "--json"
    ).json()
    images = s4ext.load_data(job / "data").test.images
    expected = s4ext.load_model(finished[0] / "out")(images).detach()
    program = torch.export.load(tmp_path / paths["pt2"]).module()
    session = onnxruntime.InferenceSession(tmp_path / paths["onnx"])
    in_onnx = session.run(None, {session.get_inputs()[0].name: images.numpy()})[0]
    for logits in (program(images).detach(), in_onnx):
        np.testing.assert_allclose(logits, expected, atol=1e-3)


def test_shrink(job, tmp_path):
    sizes = {"image_size": 28, "patch_size": 14, "num_attention_heads": 2, "intermediate_size": 8}
    transformers_model(**sizes).save_pretrained(tmp_path / "model")
    processor = {"size": 28, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    (tmp_path / "model/preprocessor_config.json").write_text(json.dumps(processor))
    brief = ["fit.views=64", "finish.views=64", "explore={images: 4, iterations: 1}", "curve=[]"]
    arguments = ["shrink", "model", "--data", job / "data", "--params", "70%", "--epochs", 1]
    arguments += ["--out", "out", NATIVE, *(f"--set={each}" for each in brief)]
    ended = fashion.s4ext(tmp_path, *arguments, "--device", "cuda", "--json")
    result = ended.json()
    assert (result["backend"], result["dtype"]) == ("native-cuda", "bfloat16")
    assert kernels(ended.calls) >= KERNELS and len(result["finish"]) == 3
    model = s4ext.load_model(tmp_path / "out")
    data = s4ext.load_data(job / "data", preprocessing=model.preprocessing)
    hits = model(data.test.images).argmax(1) == data.test.labels
    assert hits.double().mean() == result["best"]["test_accuracy"] > 0.7  # Chance is 0.25.
    # The kernels measured this one.
    kept = [step for step in result["finish"] if step["kept"]][-1]
    loss = torch.nn.functional.cross_entropy(model(data.val.images), data.val.labels)
    assert kept["validation"]["loss"] == pytest.approx(loss.item(), rel=0.05)


def test_bench(tmp_path):
    rows = ["small-one", "small-random", "small-random-graphed", "small-relative", "cifar-mlp"]
    ended = fashion.s4ext(tmp_path, "bench", *rows, "--device", "cuda", "--rounds", 1, "--json")
    report = ended.json()
    assert "Pretend GPU" in report["machine"]["device"] and kernels(ended.calls) >= KERNELS
    assert [row["name"] for row in report["rows"] if row["ratio"] > 0] == rows


def test_bench_by_shape(tmp_path):
    ended = fashion.s4ext(tmp_path, "bench", "--shapes", "--device", "cuda", "--json")
    contenders = {tuple(row["seconds"]) for row in ended.json()["shapes"]}
    assert contenders == {("native", "torch")} and kernels(ended.probed) >= KERNELS
