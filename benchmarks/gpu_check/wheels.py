"""Carries to an offline host the packages that it lacks. As a program, it installs them there."""

from __future__ import annotations

import re
import subprocess
import sys
import tomllib
from importlib import metadata

from benchmarks.gpu_check import ROOT

FOLDER = ROOT / "wheels"
_PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check"]
# pip takes only the tags that it is given, and not the older ones that they imply.
_PLATFORMS = ["manylinux2014_x86_64", *(f"manylinux_2_{minor}_x86_64" for minor in range(17, 29))]


def requirements() -> dict[str, str]:
    """s4ext's own, by their packages' names."""
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    return {re.split(r"[^\w.-]", requirement)[0]: requirement for requirement in listed}


def missing() -> list[str]:
    return [name for name in requirements() if not any(metadata.distributions(name=name))]


def fetch(names: list[str], python: str) -> int:
    """For x86-64 Linux, with all that they need. Returns pip's exit status."""
    wanted = [requirements().get(name, name) for name in names]
    host = ["--python-version", python, *(f"--platform={platform}" for platform in _PLATFORMS)]
    options = ["--only-binary=:all:", *host, "--dest", str(FOLDER)]
    return subprocess.call([*_PIP, "download", *options, *wanted])


def install_missing(target: str) -> None:
    """Into a folder of their own, so that the host's Python stays as it is."""
    if not (names := missing()):
        return print("No package is missing.")
    options = ["--no-index", "--find-links", str(FOLDER), "--no-compile", "--target", target]
    if subprocess.call([*_PIP, "install", *options, *map(requirements().__getitem__, names)]):
        python = "{}.{}".format(*sys.version_info)
        sys.exit(
            f"This Python lacks {', '.join(names)}. On a machine with a network, run "
            f"`benchmarks/gpu_check.sh --fetch-wheels {','.join(names)} --host-python {python}`, "
            f"and bring the folder {FOLDER.name} along."
        )


if __name__ == "__main__":
    install_missing(sys.argv[1])
