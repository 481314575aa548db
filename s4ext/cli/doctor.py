"""`s4ext doctor`"""

import math
import platform
from dataclasses import asdict
from importlib import metadata
from itertools import groupby
from typing import Any

import typer

import s4ext
from s4ext.cli import options
from s4ext.cli.output import print_json, print_sections, table

FORMAT = 1

_PACKAGES = ("torch", "triton", "numpy", "timm", "safetensors", "pillow", "pyarrow", "pydantic")


def doctor(json: options.Json = False) -> None:
    """Show versions and the back ends built, and check each kernel on this hardware."""
    report = _examine()
    if json:
        print_json(report)
    else:
        _print(report)
    if not report["passed"]:
        raise typer.Exit(1)


def _examine() -> dict[str, Any]:
    import torch

    from s4ext.devices import dtype_name
    from s4ext.evaluation.checks import check_kernels
    from s4ext.ops import library

    def described(device: torch.device, name: str) -> dict[str, Any]:
        dtype = library.fastest_dtype(device)
        return {
            "device": str(device),
            "name": name,
            "dtype": dtype_name(dtype),
            "unsupported": library.why_unsupported(device, dtype),
        }

    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    cpu = f"{platform.machine()}, {library.instruction_set()}, threads: {torch.get_num_threads()}"
    checks = check_kernels()
    return {
        "format": FORMAT,
        "versions": {
            "s4ext": s4ext.__version__,
            "python": platform.python_version(),
            **{name: _version(name) for name in _PACKAGES},
        },
        "build": library.build_info(),
        "devices": [
            described(torch.device("cpu"), cpu),
            *(described(gpu, torch.cuda.get_device_name(gpu)) for gpu in gpus),
        ],
        "checks": [
            # JSON has no NaN, and that is what a broken kernel often gives.
            asdict(check)
            | {"error": _finite(check.error), "allowed": _finite(check.allowed)}
            | {"passed": check.passed}
            for check in checks
        ],
        "passed": all(check.passed for check in checks),
    }


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _cause(check: dict[str, Any]) -> str:
    error = check["error"] or "not finite"
    return check["failure"] or f"the error is {error}, and {check['allowed']:.3g} is allowed"


def _print(report: dict[str, Any]) -> None:
    versions = table("Versions")
    for name, version in report["versions"].items():
        versions.add_row(name, version or "not installed")

    backends, has_gpu = table("Back ends"), len(report["devices"]) > 1
    backends.add_row("CPU kernels", f"built; runs {', '.join(report['build']['instruction_sets'])}")
    built = "built" if report["build"]["cuda"] else "not built"
    backends.add_row("CUDA kernels", built if has_gpu else f"{built}; no GPU here, so not checked")
    for device in report["devices"]:
        state = device["unsupported"] or f"scores in {device['dtype']}"
        backends.add_row(device["device"], f"{device['name']}; {state}")

    kernels = table("Kernels against float64 PyTorch", "Target", "Type", "Checks")
    for row, checks in groupby(report["checks"], lambda check: (check["target"], check["dtype"])):
        passed = {check["operator"]: check["passed"] for check in checks}
        failed = ", ".join(operator for operator in passed if not passed[operator])
        kernels.add_row(*row, f"FAILED: {failed}" if failed else f"{len(passed)} passed")

    failures = [
        f"{check['operator']} on {check['target']} in {check['dtype']}: {_cause(check)}"
        for check in report["checks"]
        if not check["passed"]
    ]
    verdict = "\n".join(failures) or f"All {len(report['checks'])} checks passed."
    print_sections(versions, backends, kernels, verdict)
