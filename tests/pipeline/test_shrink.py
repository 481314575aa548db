"""`s4ext shrink` on tiny models with random weights."""

import csv
import gc
import io
import json
import shutil
import signal
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from safetensors.torch import load_file

import s4ext
from s4ext.cli import main
from s4ext.pipeline.export_data import export_data
from s4ext.pipeline.saved import open_supernet
from s4ext.pipeline.scores import StoredScorer
from s4ext.pipeline.shrink_job import shrink_job
from s4ext.shrinking.distillation import Distillation
from s4ext.supernet import Supernet
from tests.data.parquet_files import write_split
from tests.pipeline import tiny
from tests.pipeline.processes import Process, run_ranks, signal_at_call
from tests.pretrained.originals import CLASSES, HF_SWIN, timm_vit, transformers_model
from tests.targets import needs_gpu

BRIEF = {
    "fit": {"views": 128},
    "finish": {"views": 128},
    "explore": {"images": 8, "iterations": 2},
    "curve": [0.7],
    "evaluate": {"dtype": "fp32"},
    "device": "cpu",
}
FLAGS = [f"--set={key}={json.dumps(value)}" for key, value in BRIEF.items()]


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    """A saved `model`, and some demo images: as `new` classes, as `known` ones, and `flat`."""
    folder, demo = tmp_path_factory.mktemp("inputs"), s4ext.load_data("builtin:demo")
    transformers_model(num_hidden_layers=3).save_pretrained(folder / "model")
    processor = {"size": 16, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    (folder / "model/preprocessor_config.json").write_text(json.dumps(processor))
    for name, count in (("train", 240), ("test", 60)):
        split = getattr(demo, name)
        rows = (split.labels < 3).nonzero()[:count, 0]
        images, labels = split.images[rows, 0].numpy(), split.labels[rows].tolist()
        write_split(folder / f"new/{name}.parquet", images, labels, demo.class_names[:3])
    images = demo.val.images[:80, 0].numpy()
    write_split(folder / "known/test.parquet", images, [0, 1] * 40, ["zebra", "tench", "sea lion"])
    (folder / "flat").mkdir()
    for number, image in enumerate(images):
        Image.fromarray(image).save(folder / f"flat/{number}.png")
    return folder


def arguments(inputs, *more):
    own = ["shrink", inputs / "model", "--data", inputs / "new", "--params", "60%", "--epochs", 2]
    return list(map(str, [*own, "--out", "out", *FLAGS, *more]))


def shrunk(inputs, out, progress=None, **changes):
    settings = {"model": str(inputs / "model"), "data": str(inputs / "new"), "epochs": 2}
    settings |= BRIEF | {"budget": {"params": "60%"}} | changes
    return shrink_job(settings, out, progress or tiny.Listener())


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    """As in the child processes whose results are compared with this one's."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def finished(inputs):
    return inputs / "out", shrunk(inputs, inputs / "out")


def by_name(result):
    return {each["name"]: each for each in result["comparison"]}


def assert_delivers_the_best(result, measure):
    (delivered,) = (each for each in result["comparison"] if each["delivered"])
    others = [each["validation"][measure] for each in result["comparison"][1:]]
    steps = [each["validation"][measure] for each in result["finish"]]
    assert delivered["validation"][measure] == min(others) == min(steps)
    assert [each["kept"] for each in result["finish"]] == [
        own < min(steps[:number], default=np.inf) for number, own in enumerate(steps)
    ]
    assert result["best"]["subnet"] == delivered["subnet"]
    for cost, limit in result["budget"].items():
        assert all(each[cost] <= limit for each in result["comparison"][1:])


def test_the_result_describes_the_model_that_is_delivered(inputs, finished):
    folder, result = finished
    model, rows = s4ext.load_model(folder), by_name(result)
    assert list(rows) == ["original", "first blocks", "even cut", "searched"]
    assert result["budget"] == {"params": rows["original"]["params"] * 6 // 10}
    assert sum(each.numel() for each in model.parameters()) == result["best"]["params"]
    assert_delivers_the_best(result, "loss")
    seen = s4ext.Supernet.load(folder / "supernets/1").seen
    assert [len(seen.train), len(seen.val), len(seen.test)] == list(result["images"].values())
    test = s4ext.load_data(inputs / "new", preprocessing=model.preprocessing).test
    accuracy = (model(test.images).argmax(1) == test.labels).double().mean()
    assert result["best"]["test_accuracy"] == pytest.approx(float(accuracy)) and accuracy > 0.7
    assert len(result["curve"]) == 1 and len(result["training"][0]["loss"]) == 2


def test_the_other_commands_take_the_folder(inputs, finished, command):
    result = finished[1]
    shutil.copytree(finished[0], "out")
    status, output, errors = command(*arguments(inputs))
    assert status == 0 and "already done" in errors and "first blocks" in output
    assert json.loads(command(*arguments(inputs, "--json"))[1]) == result
    (delivered,) = (each["test"] for each in result["comparison"] if each["delivered"])
    scored = json.loads(command("evaluate", "out", "--json")[1])
    assert {name: scored[name] for name in delivered} == pytest.approx(delivered, abs=1e-4)
    (row,) = csv.DictReader(
        io.StringIO(command("evaluate", "out", "--csv", "--data", inputs / "flat")[1])
    )
    assert row["images"] == "80" and row["accuracy"] == "" and float(row["divergence"]) > 0
    assert "Accuracy by class" in command("evaluate", "out")[1]
    assert len(json.loads(command("evaluate", "out", "--random", 2, "--json")[1])["subnets"]) == 2
    searched = command("search", "out", "--set", "search.generations=1", "--json")[1]
    assert json.loads(searched)["budget"] == result["budget"]
    assert len(command("predict", "out", inputs / "flat", "--csv")[1].splitlines()) == 81
    assert (
        command("export", "out", "--format", "safetensors")[0] == command("report", "out")[0] == 0
    )


def test_a_second_budget_reuses_the_statistics_and_the_curves(inputs, finished, tmp_path):
    folder, listener = shutil.copytree(finished[0], tmp_path / "out"), tiny.Listener()
    result = shrunk(inputs, folder, listener, budget={"macs": 0.4}, epochs=0)
    assert {"Collect statistics already done", "Measure each cut already done"} < {*listener.lines}
    assert not listener.tasks & {"Collect statistics", "Measure each cut", "Distil"}
    assert result["best"]["macs"] <= 0.4 * by_name(result)["original"]["macs"]
    assert s4ext.load_model(folder / "earlier/1").subnet.to_dict() == finished[1]["best"]["subnet"]


def test_a_stage_leaves_no_network_in_memory(inputs, tmp_path):
    """Cycles would keep gigabytes until the next collection."""
    found = {}

    def networks():
        return sum(type(each) in (s4ext.Model, Supernet) for each in gc.get_objects())

    class Counter(tiny.Listener):
        def advance(self, task, done=0, total=None):
            if total is None and task in ("Collect statistics", "Refit in sequence", "Test"):
                found.setdefault(task, networks())

    gc.collect()
    gc.disable()
    try:
        before = networks()
        shrunk(inputs, tmp_path, Counter(), epochs=1)
    finally:
        gc.enable()
    assert list(found.values()) == [before] * 3


def test_test_images_decide_nothing(inputs, finished, tmp_path):
    shutil.copytree(inputs / "new", tmp_path / "data")
    names = finished[1]["class_names"]
    write_split(tmp_path / "data/test.parquet", tiny.noise(9, 28, 1), [2] * 9, names)
    shrunk(inputs, tmp_path / "out", data=str(tmp_path / "data"))
    ours, theirs = (each / "model.safetensors" for each in (tmp_path / "out", finished[0]))
    assert ours.read_bytes() == theirs.read_bytes()


@pytest.mark.parametrize("method", ["s3", "fixed"])
def test_each_method_gets_the_same_work(inputs, finished, tmp_path, method):
    folder, explore = shutil.copytree(finished[0], tmp_path / "out"), BRIEF["explore"]
    changes = {"explore": explore | {"method": method}, "finish": {"sequence": False}, "epochs": 0}
    result = shrunk(inputs, folder, search={"work": 1500}, **changes)
    search = result["search"]
    assert search["subnet_images"] - search["generations"][-1]["subnet_images"] < 1500
    assert search["subnet_images"] >= 1500 and result["method"].startswith(method)
    if method == "fixed":
        result = shrunk(inputs, folder, search={"work": 0}, **changes)
        assert by_name(result)["searched"]["subnet"] == search["guess"]


def test_a_killed_shrink_has_a_report_and_ends_the_same(inputs, finished, tmp_path, command):
    work = partial(main, arguments(inputs))
    for moment in ((StoredScorer, "_measure", 6), (Distillation, "run_epoch", 2)):
        kill = partial(signal_at_call, signal.SIGKILL, *moment)
        assert Process(work, tmp_path, kill).wait()[0] == -9
        assert command("report", "out")[0] == 0
    assert "no final model yet" in command("evaluate", "out")[2]
    status, output = Process(work, tmp_path).wait()
    assert status == 0 and "resumes after epoch 1" in output, output
    assert tiny.outcome(tmp_path)[0] == tiny.untimed(finished[1])
    ours, theirs = (each / "model.safetensors" for each in (tmp_path / "out", finished[0]))
    assert ours.read_bytes() == theirs.read_bytes()


def test_two_ranks_deliver_what_one_does(inputs, finished, tmp_path):
    ends = run_ranks([partial(main, arguments(inputs))] * 2, tmp_path)
    assert [status for status, _ in ends] == [0, 0], ends
    assert not list((tmp_path / "rank1").iterdir())
    ours, theirs = (each / "model.safetensors" for each in (tmp_path / "rank0/out", finished[0]))
    torch.testing.assert_close(load_file(ours), load_file(theirs), atol=1e-3, rtol=1e-3)


def test_known_classes_keep_their_rows_and_a_lone_test_file_is_divided(inputs, tmp_path, command):
    with pytest.warns(s4ext.S4Warning, match="held out"):
        result = shrunk(inputs, tmp_path / "out", data=str(inputs / "known"), epochs=0)
    assert sum(result["images"].values()) == 80
    assert_delivers_the_best(result, "divergence")
    supernet = s4ext.Supernet.load(tmp_path / "out/supernets/1")
    images, original = torch.randn(2, 3, 16, 16), transformers_model(num_hidden_layers=3)
    expected = original(images).logits[:, [4, 0, 1]]
    torch.testing.assert_close(
        supernet(images, supernet.space.largest), expected, atol=1e-4, rtol=0
    )
    # Of its own images, only those that neither fitted nor chose it are scored.
    assert json.loads(command("evaluate", "out", "--json")[1])["images"] == result["images"]["test"]


@pytest.mark.filterwarnings("ignore:.*held out")
def test_corrected_labels_of_the_model_make_it_start_again(inputs, tmp_path):
    model, heads = shutil.copytree(inputs / "model", tmp_path / "model"), []
    changes = {"model": str(model), "data": str(inputs / "known"), "epochs": 0, "curve": []}
    changes |= {"explore": {"method": "fixed"}, "search": {"work": 0}}
    config = json.loads((model / "config.json").read_text())
    for names in (CLASSES, [CLASSES[4], *CLASSES[1:4], CLASSES[0]]):
        labels = {"id2label": dict(enumerate(names)), "label2id": None}
        (model / "config.json").write_text(json.dumps(config | labels))
        shrunk(inputs, tmp_path / "out", finish={"sequence": False}, **changes)
        heads.append(Supernet.load(tmp_path / "out/supernets/1").state_dict()["head.bias"])
    torch.testing.assert_close(heads[1], heads[0][[1, 0, 2]])


def test_a_head_of_the_right_size_that_was_never_trained_is_replaced(inputs, tmp_path):
    settings = BRIEF | {"curve": [], "search.work": 0, "explore.method": "fixed"}
    options = {"params": "70%", "epochs": 0, "settings": settings, "out": tmp_path}
    result = s4ext.shrink(timm_vit(num_classes=3), inputs / "new", **options)
    (warning,) = result["warnings"]
    assert "so a new one is fitted" in warning and result["best"]["test_accuracy"] > 0.7
    assert_delivers_the_best(result, "loss")


def test_a_class_with_no_training_image_is_not_lost_in_silence(inputs, tmp_path):
    images, names = tiny.noise(60), ["zebra", "unheard of", "tench"]
    for split, part in (("train", slice(50)), ("test", slice(50, 60))):
        write_split(tmp_path / f"data/{split}.parquet", images[part], ([0, 1] * 30)[part], names)
    changes = {"data": str(tmp_path / "data"), "epochs": 0, "finish": {"sequence": False}}
    lacks, absent, chance = shrunk(inputs, tmp_path / "out", **changes)["warnings"]
    assert "unheard of" in lacks and "tench" in absent and "chance" in chance


@needs_gpu
def test_a_gpu_runs_every_stage_on_pytorch(inputs, tmp_path):
    few = {"fit": {"views": 32}, "finish": {"views": 32}, "search": {"work": 0}, "curve": []}
    result = shrunk(inputs, tmp_path / "out", **few, device="cuda", evaluate={}, epochs=1)
    assert (result["backend"], len(result["finish"])) == ("torch-cuda", 3)
    assert_delivers_the_best(result, "loss")


@pytest.mark.parametrize(
    ("build", "data", "labels"),
    [
        (timm_vit, "new", False),
        (partial(timm_vit, num_classes=0), "flat", None),
        (partial(transformers_model, "SwinModel", **HF_SWIN), "new", False),
        (partial(transformers_model, "SwinForImageClassification", **HF_SWIN), "new", False),
    ],
    ids=["classifier", "backbone", "swin backbone", "swin"],
)
def test_a_module_shrinks_without_labels(inputs, command, build, data, labels):
    original = build()
    options = {"params": "70%", "epochs": 1, "labels": labels, "settings": BRIEF, "out": "out"}
    with torch.inference_mode(data == "flat"):
        result = s4ext.shrink(original, inputs / data, **options)
    assert_delivers_the_best(result, "divergence")
    assert result["best"]["test_accuracy"] is None and result["class_names"] == []
    model = s4ext.load_model("out")
    test = s4ext.load_data(inputs / data, preprocessing=model.preprocessing, labelled=False).test
    for home in (Path("out"), open_supernet(Path("out"), None)):
        for_int8 = export_data(model, home, None, True, tiny.Listener())
        assert (for_int8.class_names, set(for_int8.test.identities)) == ((), set(test.identities))
    aim, outputs = original(model.preprocessing(test.images)), model(test.images)
    if model.family.outputs_features:
        divergence = 1 - F.cosine_similarity(getattr(aim, "pooler_output", aim), outputs).mean()
    else:
        aim = getattr(aim, "logits", aim).softmax(1)
        divergence = F.kl_div(outputs.log_softmax(1), aim, reduction="batchmean")
    (delivered,) = (each for each in result["comparison"] if each["delivered"])
    assert delivered["test"]["divergence"] == pytest.approx(divergence.item(), abs=1e-5)
    assert "Divergence from the original" in command("evaluate", "out")[1]
    assert command("export", "out", "--format", "safetensors")[0] == 0
    assert model.class_names in (None, tuple(CLASSES))


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["--params", "100"], "nothing fits in 100 params: with every block skipped"),
        (["--params", "100%"], "meets the budget already: lower it"),
        (["--params", "half"], "a share such as 50%, not 'half'"),
        (["--image-size", "18"], "pass --image-size 16 or 20"),
        (["--set", "explore.metod=s3"], "did you mean explore.method"),
        (["--architecture", "./missing"], "missing"),
        (["--data", "few"], "too few images"),
    ],
)
def test_mistakes_are_refused_before_any_long_work(inputs, tmp_path, command, more, message):
    write_split(tmp_path / "few/train.parquet", tiny.noise(12), [0, 1] * 6, ["a", "b"])
    status, _, errors = command(*arguments(inputs, *more))
    assert status == 2 and message in errors, errors
    assert not list(tmp_path.glob("out/store"))


def test_a_budget_and_a_readable_model_are_needed(inputs, command):
    assert "give --params or --macs" in command("shrink", inputs / "model", "--data", "x")[2]
    status, _, errors = command("shrink", inputs / "flat", "--data", "x", "--params", "50%")
    assert status == 2 and "flat" in errors
