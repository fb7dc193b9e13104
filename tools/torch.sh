#!/usr/bin/env bash
# Prints the path of a Python that has PyTorch for the CPU, which it installs under target/ the first time. It takes
# conda-forge's build if there is micromamba, and otherwise PyPI's, which is three times as large.
#
# usage: tools/torch.sh [TORCH_VERSION [PYTHON_VERSION]]
set -euo pipefail

version=${1:-2.13}
prefix=$(cd "$(dirname "$0")/.." && pwd)/target/torch${1:+-$1}

if [[ ! -e $prefix/complete ]]; then
    rm -rf -- "$prefix"
    if command -v micromamba >/dev/null; then
        micromamba create --yes --quiet --prefix "$prefix" --channel conda-forge "pytorch-cpu=$version" "python=${2:-3.11}" numpy
    else
        python3 -m venv "$prefix"
        "$prefix/bin/pip" install --quiet --disable-pip-version-check "torch==$version.*" numpy
    fi >&2
    touch "$prefix/complete"
fi
echo "$prefix/bin/python"
