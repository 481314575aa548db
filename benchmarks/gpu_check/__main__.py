"""Builds s4ext for this card, runs the main job, the tests and the benchmarks, and sums them up.

It needs no network. It writes gpu_check.json, the job's report.html and a log for each step.
"""

from __future__ import annotations

import argparse
import json
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.gpu_check import ROOT, wheels
from benchmarks.gpu_check.stages import chosen, stages
from benchmarks.gpu_check.steps import Step, run_stages
from benchmarks.gpu_check.summary import summarise, summary_text

FORMAT = 1


def check(planned: list[list[Step]], out: Path, seconds: float, gpu: str) -> bool:
    """Whether all passed. The report is written after each stage, in case the check is cut off."""
    out.mkdir(parents=True, exist_ok=True)
    report: dict[str, Any] = {}
    for results in run_stages(planned, out, seconds):
        summary = summarise(results)
        passed = all(result["outcome"] == "passed" for result in results.values())
        passed &= all(scores["agree"] for scores in summary["against_cpu"].values())
        report = {"format": FORMAT, "gpu": gpu, "passed": passed, "summary": summary}
        report["steps"] = results
        (out / "gpu_check.json").write_text(json.dumps(report, indent=1))
    print(f"\n{summary_text(report)}")
    return report["passed"]


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("gpu_check.sh", description=__doc__)
    add = parser.add_argument
    add("out", nargs="?", type=Path, default=ROOT / "runs" / "gpu_check", metavar="FOLDER")
    add("--seconds", type=float, default=570, help="for all steps together")
    add("--job", default="demo", metavar="CONFIG", help="the main job: a preset or a YAML file")
    add("--only", metavar="STEP,...", help="run these steps, and those that they need")
    add(
        "--fetch-wheels",
        nargs="?",
        const="lazy-loader,pi-heif,pydantic,python-calamine,ruamel.yaml",
        metavar="PACKAGE,...",
        help="only download what an offline host lacks into wheels/, by default %(const)s",
    )
    add("--host-python", default="3.12", metavar="VERSION", help="the wheels' Python version")
    return parser.parse_args()


def main() -> None:
    arguments = _arguments()
    if arguments.fetch_wheels:
        sys.exit(wheels.fetch(arguments.fetch_wheels.split(","), arguments.host_python))

    import torch

    if not torch.cuda.is_available():
        sys.exit("PyTorch sees no GPU, so there is nothing to check")
    architecture = "{}{}-real".format(*torch.cuda.get_device_capability())
    # The steps run in the clone, wherever this was started.
    config = str(Path(arguments.job).resolve()) if Path(arguments.job).is_file() else arguments.job
    with tempfile.TemporaryDirectory() as scratch:
        planned = stages(architecture, config, Path(scratch))
        if arguments.only:
            planned = chosen(planned, arguments.only.split(","))
        passed = check(planned, arguments.out, arguments.seconds, torch.cuda.get_device_name())
        (arguments.out / "report.html").unlink(missing_ok=True)
        if (page := Path(scratch, "job", "report.html")).exists():
            shutil.copy(page, arguments.out)
    print(f"{arguments.out / 'gpu_check.json'}: {'passed' if passed else 'FAILED'}")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
