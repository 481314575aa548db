import json
import sys

from benchmarks.gpu_check import Step, run_stages


def python(name, code, *arguments, seconds=60):
    return Step(name, [sys.executable, "-c", code, *arguments], seconds)


def outcomes(folder):
    steps = json.loads((folder / "gpu_check.json").read_text())["steps"]
    return {name: step.get("figures", step["outcome"]) for name, step in steps.items()}


def test_each_step_gets_its_own_outcome(tmp_path):
    stages = [
        [python("build", "print('built')")],
        [
            python("hangs", "import time; time.sleep(600)", seconds=0.2),
            python("fails", "print('{}'); exit(3)", "--json"),
            Step("absent", ["no-such-sanitizer"], 60),
        ],
        [python("bench", """print('{"ratio": 2}')""", "--json")],
    ]
    assert not run_stages(stages, tmp_path, 600, "a card")
    assert outcomes(tmp_path) == {
        "build": "passed",
        "hangs": "timed out",
        "fails": "failed",
        "absent": "no-such-sanitizer is not installed",
        "bench": {"ratio": 2},
    }
    assert (tmp_path / "build.log").read_text() == "built\n"
    assert run_stages([stages[0], stages[2]], tmp_path, 600, "a card")


def test_an_old_library_is_not_measured_after_a_failed_build(tmp_path):
    assert not run_stages([[python("build", "exit(1)")], [python("bench", "")]], tmp_path, 600, "")
    assert outcomes(tmp_path) == {"build": "failed", "bench": "not run"}
