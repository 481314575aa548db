#!/usr/bin/env bash
# Installs into .venv and runs the demo. Arguments go to `s4ext run`.
set -euo pipefail
cd "$(dirname "$0")/.."

scripts/install.sh
exec .venv/bin/s4ext run "$@"
