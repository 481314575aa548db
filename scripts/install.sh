#!/usr/bin/env bash
# Builds and installs this clone into .venv, with the extras given as in "test,lint".
set -euo pipefail
cd "$(dirname "$0")/.."

[ -d .venv ] || "${PYTHON:-python3}" -m venv .venv
# Building against the environment's own torch saves pip from installing a second one to build with.
.venv/bin/pip install --quiet --requirement <(.venv/bin/python -c '
import tomllib
print(*tomllib.load(open("pyproject.toml", "rb"))["build-system"]["requires"], sep="\n")')
echo "Compiling s4ext. The first time, this takes a few minutes." >&2
export S4EXT_BUILD_DIR=${S4EXT_BUILD_DIR:-$PWD/.venv/s4ext-build}
.venv/bin/pip install --quiet --no-build-isolation --editable ".${1:+[$1]}"
