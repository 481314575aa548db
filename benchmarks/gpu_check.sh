#!/usr/bin/env bash
# Builds offline, runs the GPU tests, compute-sanitizer and the benchmarks. See gpu_check.py.
set -euo pipefail
exec "${PYTHON:-python3}" "$(dirname "$0")/gpu_check.py" "$@"
