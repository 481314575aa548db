import json

import pytest
import torch
import yaml

import s4ext
from s4ext.cli.options import load_config
from s4ext.pipeline.preparation import set_up
from s4ext.pipeline.progress import Clock, Progress
from tests.evaluation.test_auto import InProcess
from tests.pipeline import tiny
from tests.pipeline.tiny import journal


def accuracy(model, split):
    with torch.no_grad():
        return (model(split.images).argmax(1) == split.labels).double().mean().item()


def searched_supernet(folder):
    return s4ext.Supernet.load(max((folder / "supernets").iterdir()))


def test_the_result_describes_the_saved_networks(job, finished):
    folder, result = finished
    best, data = result["best"], s4ext.load_data(job / "data")
    model, subnet = s4ext.load_model(folder), s4ext.Subnet(**best["subnet"])
    inherited = searched_supernet(folder).extract(subnet)
    assert json.loads((folder / "result.json").read_text()) == result
    assert (result["format"], result["backend"]) == (1, "native-cpu")
    assert result["budget"] == {"params": 4500} and result["images"] == tiny.IMAGES
    assert model.subnet == subnet and model.class_names == tiny.CLASS_NAMES
    assert sum(p.numel() for p in model.parameters()) == best["params"] <= 4500
    assert best["test_accuracy"] == accuracy(model, data.test) > 0.7
    assert best["inherited_test_accuracy"] == accuracy(inherited, data.test)
    assert best["inherited_accuracy"] == accuracy(inherited, data.val)
    hits = (model(data.test.images).argmax(1) == data.test.labels).double()
    expected = hits.std(correction=0).item() / len(hits) ** 0.5
    assert best["standard_error"]["test_accuracy"] == pytest.approx(expected)


def test_each_space_gets_one_supernet_and_follows_the_last_move(finished):
    folder, result = finished
    spaces = [s4ext.Supernet.load(path).space for path in sorted((folder / "supernets").iterdir())]
    moves = [iteration["direction"] for iteration in result["iterations"] if iteration["direction"]]
    assert moves and len(spaces) == len(moves) + 1
    assert [space.shifted(move) for space, move in zip(spaces, moves, strict=False)] == spaces[1:]
    assert {name: list(own) for name, own in spaces[-1].choices.items()} == result["space"]


def test_a_supernet_where_exploration_stops_is_not_trained_again(job, tmp_path):
    # Neither dimension can go down, and the budget lets neither go up.
    space = "space={embed_dim: 8, depth: [1, 2], num_heads: 1, mlp_ratio: [1, 2]}"
    result = tiny.run(job, tmp_path, space, "budget.params=1000")
    assert result["stop_reason"] == "no_legal_neighbor"
    assert [record["key"] for record in journal(tmp_path, "training")] == [
        "supernets/1/supernet.safetensors",
        "model.safetensors",
    ]


@pytest.mark.parametrize("finetune", ["false", "true", "null"])
def test_the_winner_starts_from_its_inherited_weights_unless_told_not_to(job, tmp_path, finetune):
    standstill = f"retrain={{epochs: 1, lr: 1e-12, finetune: {finetune}}}"
    tiny.run(job, tmp_path, "explore.iterations=0", standstill)
    kept = tmp_path / "retrained"
    model = s4ext.load_model(kept if kept.exists() else tmp_path)
    inherited = searched_supernet(tmp_path).extract(model.subnet)
    is_inherited = torch.allclose(model.head.weight, inherited.head.weight, atol=1e-6)
    assert is_inherited is (finetune != "false")


def test_the_journal_gives_an_accuracy_only_for_all_images(job, tmp_path):
    folder = tmp_path
    result = tiny.run(job, folder, "explore.iterations=0", "train.epochs=1", "search.population=20")
    records = journal(folder, "scores")
    assert {record["stage"] for record in records if record["split"] == "test"} == {"test"}
    for record in records:
        total = tiny.IMAGES[record["split"]]
        full = [count / total for count in record["correct"]]
        assert record["accuracy"] == (full if record["images"] == total else None)

    raced = [record for record in records if record["stage"] == "search"]
    assert any(record["accuracy"] is None for record in raced)
    history, data = result["search"]["history"], s4ext.load_data(job / "data")
    assert len(history) < len({str(subnet) for record in raced for subnet in record["subnets"]})
    supernet = searched_supernet(folder)
    for candidate in history:
        model = supernet.extract(s4ext.Subnet(**candidate["subnet"]))
        assert candidate["score"] == accuracy(model, data.val)


def test_the_resolved_config_is_complete_and_reads_back_as_itself(finished):
    path = finished[0] / "config.yaml"
    stored = yaml.safe_load(path.read_text())
    assert (stored["format"], stored["family"]["num_classes"]) == (1, 3)
    assert (stored["budget"]["params"], stored["train"]["weight_decay"]) == (4500, 0.05)
    assert set_up(load_config(str(path), None)).resolved() == stored


def test_a_seed_repeats_a_run(job, finished, tmp_path):
    folder, result = finished
    assert tiny.untimed(tiny.run(job, tmp_path / "same")) == tiny.untimed(result)
    assert tiny.run(job, tmp_path / "other", "seed=1")["training"] != result["training"]
    model = "model.safetensors"
    assert (tmp_path / "same" / model).read_bytes() == (folder / model).read_bytes()


def test_auto_keeps_its_choices_for_a_whole_run(job, tmp_path, monkeypatch):
    probed, out = InProcess(monkeypatch), tmp_path / "out"
    overrides = "evaluate.backend=auto", "explore.iterations=1"
    monkeypatch.setenv("S4EXT_DATA_CACHE", str(tmp_path / "one"))
    probed.torch_seconds = lambda shape: 0.1 if "mlp" in shape else 2.0
    with pytest.raises(KeyboardInterrupt):
        tiny.run(job, out, *overrides, progress=tiny.InterruptAt("Search", 1))
    monkeypatch.setenv("S4EXT_DATA_CACHE", str(tmp_path / "other"))
    probed.torch_seconds = lambda shape: 2.0 if "mlp" in shape else 0.1
    assert tiny.run(job, out, *overrides)["backend"] == "mixed-cpu"
    made = {each for call in journal(out, "scores") for each in (call["choices"] or {}).items()}
    assert len(made) == len(dict(made)) and set(dict(made).values()) == {"native", "torch"}


def test_a_supernet_that_learnt_nothing_is_warned_of_once(job, finished, tmp_path):
    class Listener(Progress):
        def warned(self, message):
            heard.append(message)

    heard = []
    result = tiny.run(job, tmp_path, "train.lr=1e-12", "explore.iterations=1", progress=Listener())
    assert heard == result["warnings"] == [each["message"] for each in journal(tmp_path, "warning")]
    (warning,) = (message for message in heard if message.startswith("Supernet 1: "))
    assert "raise train.epochs" in warning
    assert not any(message.startswith("Supernet") for message in finished[1]["warnings"])


def test_each_second_counts_towards_the_innermost_stage():
    clock = Clock(iter([0, 1, 3, 10, 14]).__next__)
    with clock.stage("outer"), clock.stage("inner"):
        clock.add(100)
    assert clock.seconds == {"": 1, "outer": 2 + 4, "inner": 7 + 100}


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("budget={params: 4.5k, rule: largest}", "largest subnet is too large.*center 3,283"),
        ("space.embed_dim=[16, 24, 32]", "center subnet is too large.*nearest legal shift"),
        ("budget.params=10", "No shift nearby is legal"),
        ("family.patch_size=3", "patch_size 3 does not divide image_size 8"),
        ("family.num_classes=10", "has 3 classes"),
        ("family.in_chans=4", "1 or 3"),
        ("explore.estimator=paper", "no pair to compare"),
        ("search.method=grid", "'evolution' or 'random'"),
        ("retrain.epochs=0", "retrain.epochs must be"),
        ("device=gpu", "auto, cpu, cuda or cuda:N"),
        ("device=cuda:99", "no device cuda:99"),
        ("evaluate.dtype=fp16", "evaluate.backend=torch"),
        ("evaluate={dtype: int8, backend: torch}", "only the native kernels compute in int8"),
        ("space.embed_dim=[8, 16, 1000000]", "training the supernet's .* GiB"),
    ],
)
def test_mistakes_are_refused_before_anything_is_written(job, tmp_path, override, message):
    with pytest.raises(s4ext.S4Error, match=message):
        tiny.run(job, tmp_path / "out", override)
    assert not (tmp_path / "out").exists()


def test_a_missing_training_split_is_refused_at_the_start(tmp_path):
    (tiny.write_job(tmp_path) / "data/train.parquet").unlink()
    with pytest.raises(s4ext.S4Error, match="no labelled train split"):
        tiny.run(tmp_path, tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_run_on_a_gpu(job, tmp_path):
    result = tiny.run(job, tmp_path, "device=cuda", "evaluate={backend: native}")
    assert result["backend"] == "native-cuda" and result["best"]["test_accuracy"] > 0.6
