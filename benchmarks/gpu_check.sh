#!/usr/bin/env bash
# Builds offline, and runs the main job, the GPU tests and the benchmarks. See docs/gpu-checks.md.
set -euo pipefail
PYTHONPATH=$(realpath "$(dirname "$0")/..")${PYTHONPATH:+:$PYTHONPATH} \
  exec "${PYTHON:-python3}" -m benchmarks.gpu_check "$@"
