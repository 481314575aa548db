#!/usr/bin/env bash
# Installs into .venv and runs the tests. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."

scripts/install.sh test,lint
# Only for its headers, against which the tensor-core fragment layouts are checked.
.venv/bin/pip install --quiet --no-deps nvidia-cutlass
# The workers share the cores, so an idle thread must sleep instead of spinning.
OMP_WAIT_POLICY=passive exec .venv/bin/python -m pytest --numprocesses auto --maxprocesses 4 "$@"
