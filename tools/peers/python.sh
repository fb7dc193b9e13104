#!/usr/bin/env bash
# Builds the Python package, and compares it with iceoryx2's binding, multiprocessing.Queue and Gloo. With `cpython`, it
# runs CPython's own queue tests against ringshard.Queue instead. PYTHON names an interpreter that has PyTorch, or those tests.
# With `waiting`, it measures crowds of ranks, getters and channels; with `arrays`, batches and arrays in place;
# with `loader`, the DataLoader against PyTorch's; with `tables`, the served modules against FBGEMM.
#
# usage: [PYTHON=FILE] tools/peers/python.sh [--only NAME,...] [--passes N] [--busy] | waiting | arrays | loader | tables | cpython
set -euo pipefail

root=$(cd "$(dirname "$0")/../.." && pwd)

RINGSHARD_DIR=$(mktemp -d /dev/shm/ringshard-peers-XXXXXX)
export RINGSHARD_DIR GLOO_SOCKET_IFNAME=lo
trap 'rm -rf -- "$RINGSHARD_DIR"' EXIT
if [[ ${1:-} == cpython ]]; then
    venv=$root/target/peers/cpython
    "$root/tools/venv.sh" "$venv" "$root"
    "$venv/bin/python" "$root/tools/peers/cpython_queue.py"
elif [[ ${1:-} == waiting || ${1:-} == arrays ]]; then
    venv=$root/target/peers/alone
    "$root/tools/venv.sh" "$venv" "$root"
    "$venv/bin/python" "$root/tools/peers/python_$1.py"
elif [[ ${1:-} == loader ]]; then
    venv=$root/target/peers/python
    PYTHON=${PYTHON:-$("$root/tools/torch.sh")} "$root/tools/venv.sh" "$venv" pillow "$root"
    "$venv/bin/python" "$root/tools/peers/python_loader.py" "${@:2}"
elif [[ ${1:-} == tables ]]; then
    venv=$root/target/peers/python
    PYTHON=${PYTHON:-$("$root/tools/torch.sh")} "$root/tools/venv.sh" "$venv" --no-deps 'fbgemm-gpu-cpu==1.8.*' "$root"
    "$venv/bin/python" "$root/tools/peers/python_tables.py" "${@:2}"
else
    venv=$root/target/peers/python
    PYTHON=${PYTHON:-$("$root/tools/torch.sh")} "$root/tools/venv.sh" "$venv" 'iceoryx2==0.10.*' "$root"
    "$venv/bin/python" "$root/tools/peers/python_peers.py" "$@"
fi
