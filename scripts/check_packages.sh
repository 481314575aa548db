#!/usr/bin/env bash
# Builds a wheel and an sdist from the last commit. Installs each of them, and the git repository,
# into a clean environment outside the clone, and runs the demo there. The wheel is also run beside
# an older torch than it was built with. Arguments go to `s4ext run`.
set -euo pipefail
clone=$(realpath "$(dirname "$0")/..")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

git clone --quiet "$clone" source
"${PYTHON:-python3}" -m venv tools
tools/bin/pip install --quiet build
tools/bin/python -m build --outdir dist source
rm -rf source

options=("$@")
check() {
  echo "Installing $*" >&2
  "${PYTHON:-python3}" -m venv --clear environment
  environment/bin/pip install --quiet --no-compile "$@"
  environment/bin/s4ext doctor
  environment/bin/s4ext run --out "$(mktemp -d -p .)" "${options[@]}"
}
check dist/*.whl
check dist/*.whl 'torch==2.11.*'
check dist/*.tar.gz
check "git+file://$clone"
