#!/usr/bin/env bash
# Runs the tests that use PyTorch, and PyTorch's own DistributedTest, on the oldest, a middle and the newest version.
#
# usage: tools/torch-versions.sh [TORCH_VERSION:PYTHON_VERSION]...
set -euo pipefail
cd "$(dirname "$0")/.."

RINGSHARD_DIR=$(mktemp -d /dev/shm/ringshard-versions-XXXXXX)
export RINGSHARD_DIR
trap 'rm -rf -- "$RINGSHARD_DIR"' EXIT
(($#)) || set -- 2.4:3.11 2.8:3.11 2.14:3.13

for versions; do
    venv=target/peers/torch-${versions%:*}
    PYTHON=$(tools/torch.sh "${versions%:*}" "${versions#*:}") tools/venv.sh "$venv" 'pytest==9.*' expecttest .
    CI=1 "$venv/bin/pytest" python/tests/test_torch*.py
    "$venv/bin/python" tools/peers/torch_suite.py
done
