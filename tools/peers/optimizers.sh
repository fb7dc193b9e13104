#!/usr/bin/env bash
# Holds a served table's optimizers to PyTorch's, and then runs its Adagrad beside PyTorch's sparse step. PyTorch comes
# from conda-forge, by micromamba, unless PYTHON names an interpreter that has torch, numpy and safetensors.
#
# usage: [PYTHON=FILE] tools/peers/optimizers.sh [--only values|speed] [--passes N] [--seconds S] [--rows N]
set -euo pipefail

root=$(cd "$(dirname "$0")/../.." && pwd)

if [[ -z ${PYTHON:-} ]]; then
    prefix=$root/target/peers/optimizers
    PYTHON=$prefix/bin/python
    [[ -x $PYTHON ]] || micromamba create --yes --quiet --prefix "$prefix" --channel conda-forge \
        pytorch-cpu=2 python=3.11 numpy safetensors >&2
fi
(cd "$root" && cargo build --release --locked --target-dir target --bin ringshard --example replay)

RINGSHARD_DIR=$(mktemp -d /dev/shm/ringshard-peers-XXXXXX)
export RINGSHARD_DIR
trap 'rm -rf -- "$RINGSHARD_DIR"' EXIT
"$PYTHON" "$root/tools/peers/optimizers.py" "$@"
