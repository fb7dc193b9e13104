#!/usr/bin/env bash
# Runs the examples for accelerate, transformers and Lightning on Gloo with PyTorch's loader, and on ringshard's backend
# and loader, and compares their weights.
#
# usage: [PYTHON=FILE] tools/frameworks.sh
set -euo pipefail
cd "$(dirname "$0")/.."

RINGSHARD_DIR=$(mktemp -d /dev/shm/ringshard-frameworks-XXXXXX)
weights=$(mktemp -d)
export RINGSHARD_DIR GLOO_SOCKET_IFNAME=lo OMP_NUM_THREADS=1 HF_HUB_OFFLINE=1
trap 'rm -rf -- "$RINGSHARD_DIR" "$weights"' EXIT
venv=target/peers/frameworks
PYTHON=${PYTHON:-$(tools/torch.sh)} tools/venv.sh "$venv" accelerate transformers lightning .

same='
import sys, task, torch
theirs, ours = map(torch.load, sys.argv[1:])
torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
assert not any(map(torch.equal, ours.values(), task.Model().state_dict().values())), "nothing was learned"
'
for framework in accelerate trainer lightning; do
    for backend in gloo ringshard; do
        "$venv/bin/python" -m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2 \
            "examples/frameworks/with_$framework.py" "$backend" "$weights/$backend" &>"$weights/log" ||
            { cat "$weights/log" && exit 1; }
    done
    PYTHONPATH=examples/frameworks "$venv/bin/python" -c "$same" "$weights/gloo" "$weights/ringshard"
    echo "$framework: the same weights"
done
