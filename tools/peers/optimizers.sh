#!/usr/bin/env bash
# Holds a served table's optimizers to PyTorch's, and then runs its Adagrad beside PyTorch's sparse step. PYTHON names
# an interpreter that has PyTorch.
#
# usage: [PYTHON=FILE] tools/peers/optimizers.sh [--only values|speed] [--passes N] [--seconds S] [--rows N]
set -euo pipefail

root=$(cd "$(dirname "$0")/../.." && pwd)
venv=$root/target/peers/optimizers

PYTHON=${PYTHON:-$("$root/tools/torch.sh")} "$root/tools/venv.sh" "$venv" numpy safetensors
(cd "$root" && cargo build --release --locked --target-dir target --bin ringshard --example replay)

RINGSHARD_DIR=$(mktemp -d /dev/shm/ringshard-peers-XXXXXX)
export RINGSHARD_DIR
trap 'rm -rf -- "$RINGSHARD_DIR"' EXIT
"$venv/bin/python" "$root/tools/peers/optimizers.py" "$@"
