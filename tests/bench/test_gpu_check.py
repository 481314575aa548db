import json
import re
import sys
import zipfile

import pytest

from benchmarks.gpu_check import ROOT, stages, wheels
from benchmarks.gpu_check.__main__ import check
from benchmarks.gpu_check.steps import Step
from s4ext.bench import suite


def python(name, code, *arguments, seconds=60, needs=()):
    return Step(name, [sys.executable, "-S", "-c", code, *arguments], seconds, needs=needs)


def printing(name, figures):
    return python(name, f"print({json.dumps(figures)!r})", "--json")


def report(folder):
    return json.loads((folder / "gpu_check.json").read_text())


def outcomes(folder):
    steps = report(folder)["steps"]
    return {name: step.get("figures", step["outcome"]) for name, step in steps.items()}


def scores(name, *accuracies):
    rows = [{"accuracy": accuracy} for accuracy in accuracies]
    return printing(f"scores-{name}", {"backend": name, "images": 1000, "subnets": rows})


def test_each_step_gets_its_own_outcome(tmp_path):
    planned = [
        [python("build", "print('built')")],
        [
            python("hangs", "import time; time.sleep(600)", seconds=0.2),
            python("fails", "print('{}'); exit(3)", "--json"),
            python("chats", "print('hello')", "--json"),
            Step("absent", ["no-such-sanitizer"], 60),
        ],
        [printing("times", {"ratio": 2})],
    ]
    assert not check(planned, tmp_path, 600, "a card")
    assert outcomes(tmp_path) == {
        "build": "passed",
        "hangs": "timed out",
        "fails": "failed",
        "chats": "printed no JSON",
        "absent": "no-such-sanitizer is not installed",
        "times": {"ratio": 2},
    }
    assert (tmp_path / "build.log").read_text() == "built\n"
    assert check([planned[0], planned[2]], tmp_path, 600, "a card")


def test_an_old_library_is_not_measured_after_a_failed_build(tmp_path):
    _, *later = stages.stages("90-real", "demo", tmp_path)
    assert not check(
        [[python("build", "exit(1)"), python("wheels", "")], *later], tmp_path, 600, ""
    )
    assert list(outcomes(tmp_path).values())[2:] == ["not run"] * sum(map(len, later))


def test_no_step_starts_after_the_time_is_up(tmp_path):
    planned = [[python("slow", "import time; time.sleep(600)")], [python("late", "")]]
    assert not check(planned, tmp_path, 1, "")
    assert outcomes(tmp_path) == {"slow": "timed out", "late": "not run"}


def test_the_summary_sets_each_figure_beside_its_aim(tmp_path, capsys):
    row = {"rate": 31000.2, "ratio": 2.25, "share_of_product": 0.5, "product_gflops": 8e5}
    shapes = [
        {"shape": f"mlp {n}", "seconds": seconds, "faults": faults, "fastest": fastest}
        for n, seconds, faults, fastest in [
            (1, {"native": 1e-4, "triton": 9e-4, "torch": 2e-4}, {}, "native"),
            (2, {"native": 5e-4, "torch": 3e-4}, {"triton": "wrong"}, "torch"),
        ]
    ]
    steps = [
        printing("bench-eager", {"rows": [row]}),
        printing("bench-compiled", {"rows": [row | {"ratio": 1.2}]}),
        printing("bench-torch", {"rows": [row | {"rate": 20000}]}),
        printing("bench-native", {"rows": [row | {"rate": 25000}]}),
        printing("bench-int8", {"rows": [row | {"rate": 35000}]}),
        printing("shapes", {"shapes": shapes}),
    ]
    assert check([steps], tmp_path, 600, "a card")
    summary = report(tmp_path)["summary"]
    assert summary["ratios"] == {"eager": 2.25, "compiled": 1.2, "graphed": None}
    assert (summary["subnet_images_per_second"], summary["shapes"]) == (31000.2, shapes)
    assert {" ".join(line.split()) for line in capsys.readouterr().out.splitlines()} >= {
        "subnet-images a second 31,000",
        "over eager PyTorch 2.25x aim 2.00x: met",
        "over compiled PyTorch 1.20x aim 1.30x: MISSED",
        "over CUDA-graph PyTorch not measured",
        "share of the card's matrix rate 50% aim 60%: MISSED",
        "subnet-images a second on torch alone 20,000",
        "native in int8, over native in 16 bits 1.40x",
        "mlp, 2 shapes 300 (1) FAILED 250 (1)",
    }


@pytest.mark.parametrize(
    ("name", "accuracy", "passes"),
    [
        *(("auto", 0.79, True), ("auto", 0.789, False), ("auto", 0.82, False)),
        *(("int8", 0.78, True), ("int8", 0.779, False)),
    ],
)
def test_scores_that_differ_from_the_cpus_fail_the_check(tmp_path, name, accuracy, passes):
    steps = [scores("cpu", 0.7, 0.8), scores("native", 0.7, 0.8), scores(name, 0.7, accuracy)]
    assert check([steps], tmp_path, 600, "") is report(tmp_path)["passed"] is passes


def test_chosen_steps_bring_those_that_they_need(tmp_path):
    planned = stages.stages("90-real", "demo", tmp_path)
    kept = stages.chosen(planned, ["shapes", "scores-cpu"])
    names = [[step.name for step in stage] for stage in kept]
    assert names == [["build", "wheels"], ["job"], ["scores-cpu"], ["shapes"]]
    with pytest.raises(SystemExit, match=r"no step 'shape'.*shapes"):
        stages.chosen(planned, ["shape"])


def test_the_steps_name_rows_that_exist_and_every_folder_of_gpu_tests(tmp_path):
    commands = [step.command for stage in stages.stages("", "demo", tmp_path) for step in stage]
    benches = [words for words in commands if "--backend" in words]
    rows = {row for words in benches for row in words[4 : words.index("--backend")]}
    assert "small-random" in rows and rows <= {*suite.ROWS, *suite.GROUPS}
    marked = [
        p for p in ROOT.glob("tests/*/*.py") if re.search(r"needs.(a )?gpu", p.read_text(), re.I)
    ]
    assert {path.parent.name for path in marked} <= set(stages.TESTED)


def test_a_missing_package_comes_from_the_wheels_or_is_named(tmp_path, monkeypatch):
    assert wheels.requirements()["pydantic"].startswith("pydantic>=") and not wheels.missing()
    monkeypatch.setattr(wheels, "requirements", lambda: {"torch": "torch", "carried": "carried>=1"})
    monkeypatch.setattr(wheels, "FOLDER", tmp_path)
    with pytest.raises(SystemExit, match="--fetch-wheels carried --host-python"):
        wheels.install_missing(str(tmp_path / "packages"))
    with zipfile.ZipFile(tmp_path / "carried-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("carried.py", "")
        wheel.writestr("carried-1.dist-info/METADATA", "Name: carried\nVersion: 1\n")
        wheel.writestr("carried-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr("carried-1.dist-info/RECORD", "")
    wheels.install_missing(str(tmp_path / "packages"))
    assert (tmp_path / "packages/carried.py").exists()
