import json

import pytest

from s4ext import LatencyTable, S4Error, Subnet, load_model
from s4ext.cli import main
from s4ext.pipeline.latency import ranked_subnets
from s4ext.times import time_text
from tests.pipeline import tiny
from tests.report.pages import part, report, text

QUICK = ("explore.iterations=1", "explore.survey=0", "train.epochs=1", "retrain.epochs=1")
TIMED = (*QUICK, "budget={latency: 80%}")


@pytest.fixture
def command(capsys):
    def run(*arguments, status=0):
        with pytest.raises(SystemExit) as ended:
            main(list(map(str, arguments)))
        out, err = capsys.readouterr()
        assert ended.value.code == status, err
        return json.loads(out) if "--json" in arguments else " ".join((out + err).split())

    return run


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tiny.write_job(tmp_path)


def test_a_run_keeps_its_table_and_delivers_the_subnet_that_met_the_limit(job, machine, command):
    with pytest.raises(KeyboardInterrupt):
        tiny.run(job, job / "out", *TIMED, progress=tiny.InterruptAt("Time the winner", 0))
    assert "at most 80% of latency" in text(report(job / "out"))
    machine.exported.clear()
    # The whole model is exported first, and then the winner, which misses.
    machine.slowdown = lambda subnet: 9 if len(machine.exported) == 2 else 1
    result = tiny.run(job, job / "out", *TIMED)
    latency, model = result["latency"], load_model(job / "out")
    assert machine.exported[1:] == [ranked_subnets(result["search"])[0], model.subnet]
    assert Subnet.from_dict(result["best"]["subnet"]) == model.subnet
    assert latency["measured"] == round(machine.true(model.family, model.subnet))
    assert latency["predicted"] == result["best"]["latency"] <= result["budget"]["latency"]
    assert latency["met"]
    assert len(latency["missed"]) == 1

    sets = [word for each in TIMED for word in ("--set", each)]
    machine.exported.clear()
    (job / "out/result.json").unlink()
    shown = command(
        "run",
        "tiny.yaml",
        "--data",
        "data",
        "--out",
        "out",
        *sets,
        status=2 * bool(result["failure"]),
    )
    assert "ms measured and" in shown
    assert time_text(latency["measured"]) in text(part(report(job / "out"), "measured_latency"))
    assert "1 other subnet missed it" in shown
    assert machine.exported == []

    found = command("search", "out", "--latency", "90%", "--runtime", "onnx", "--json")
    assert found["latency"]["target"]["runtime"] == "onnxruntime"
    assert found["latency"]["met"]
    assert found["best"]["latency"] <= 0.9 * found["latency"]["whole"]["predicted"]
    assert "needs a limit" in command(
        "search", "out", "--set", "budget.latency=null", "--runtime", "onnx", status=2
    )
    assert "--latency: give a time" in command("search", "out", "--latency", "20", status=2)


def test_a_table_from_another_machine_is_used_and_checked(job, machine, command):
    shown = command("profile", "tiny.yaml", "--batch-size", 4, "--out", "new/phone.json")
    assert "PyTorch at batch 4" in shown
    assert "pass --set target.table=new/phone.json" in shown
    assert "no effect" in command("run", "tiny.yaml", "--set", "target.threads=2", status=2)
    contents = LatencyTable.load("new/phone.json").to_dict() | {"machine": "a phone"}
    LatencyTable(contents).save("phone.json")
    machine.exported.clear()
    given = (*TIMED, "target.table=phone.json")
    latency = tiny.run(job, job / "out", *given)["latency"]
    assert (latency["measured"], latency["target"]["machine"]) == (None, "a phone")
    assert "It was not measured" in command("search", "out")
    sets = ("--set", "budget.latency=80%", "--set", given[-1])
    assert " ms" in command("space", "tiny.yaml", *sets)
    assert machine.exported == []

    LatencyTable(contents | {"unit": 3}).save("phone.json")
    tiny.run(job, job / "out", *given, progress=(listener := tiny.Listener()))
    assert "the times in the latency table have changed" in listener.lines[0]
    for change, message in [
        ("target.batch_size=1", "timed with batch_size 4, not 1"),
        ("explore.iterations=5", "exploration can move to. It lacks Stem with width"),
        ("target.runtime=onxruntime", "did you mean onnxruntime"),
    ]:
        with pytest.raises(S4Error, match=message):
            tiny.run(job, job / "refused", *given, change)
    assert not (job / "refused").exists()


def test_a_table_of_one_type_is_never_taken_for_another(job, machine, command):
    assert "ONNX Runtime (int8) at" in command("profile", "tiny.yaml", "--int8", "--out", "8.json")
    command("profile", "tiny.yaml", "--runtime", "onnx", "--out", "32.json")
    quantised, plain = (json.loads((job / f"{bits}.json").read_text()) for bits in (8, 32))
    assert (quantised["format"], quantised["target"]) == (2, plain["target"] | {"dtype": "int8"})
    # As earlier releases wrote it, so that their runs keep their digests.
    assert (plain["format"], len(plain["target"])) == (1, 4)
    assert LatencyTable(plain).to_dict() == plain
    for contents in (plain | {"format": 2}, quantised | {"format": 1}):
        with pytest.raises(S4Error, match="damaged at target"):
            LatencyTable(contents)
    for table, own, wanted in (("8.json", "int8", "fp32"), ("32.json", "fp32", "int8")):
        with pytest.raises(S4Error, match=f"timed with dtype {own}, not {wanted}"):
            tiny.run(job, job / "out", *TIMED, f"target={{table: {table}, dtype: {wanted}}}")

    latency = tiny.run(job, job / "out", *TIMED, "target.dtype=int8")["latency"]
    assert (latency["target"]["runtime"], latency["target"]["dtype"]) == ("onnxruntime", "int8")
    assert text(part(report(job / "out"), "export")).endswith(" --int8")
    assert "needs --int8" in command("export", "out", "--format", "safetensors")
    for flags, dtype in [((), "int8"), (("--latency-dtype", "fp32"), "fp32")]:
        machine.exported.clear()
        found = command("search", "out", "--runtime", "onnx", *flags, "--json")
        assert found["latency"]["target"]["dtype"] == dtype
        assert len(machine.exported) > 10, "a new table"


def test_profile_refuses_before_it_times(job, machine, command):
    for arguments, message in [
        (("--out", "tiny.yaml"), "is no latency table"),
        (("--out", "tiny.yaml/table.json"), "cannot write"),
        (("--device", "cuda:99"), "has no cuda:99 to time"),
        (("--threads", "0"), "threads"),
        (("--int8", "--runtime", "pytorch"), "int8 is exported for onnxruntime on the cpu"),
        (("--int8", "--device", "cuda"), "int8 is exported for onnxruntime on the cpu"),
        (("--set", "target.dtype=bf16"), "fp32 or int8"),
        (("--image-size", "16"), "is for a model"),
    ]:
        assert message in command("profile", "tiny.yaml", *arguments, status=2)
    assert machine.exported == []
