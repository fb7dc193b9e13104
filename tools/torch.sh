#!/usr/bin/env bash
# Prints the path of a Python that has PyTorch for the CPU, which it installs in target/torch the first time. It takes
# conda-forge's build if there is micromamba, and otherwise PyPI's, which is three times as large.
set -euo pipefail

prefix=$(cd "$(dirname "$0")/.." && pwd)/target/torch

if [[ ! -e $prefix/complete ]]; then
    rm -rf -- "$prefix"
    if command -v micromamba >/dev/null; then
        micromamba create --yes --quiet --prefix "$prefix" --channel conda-forge 'pytorch-cpu>=2.13' python=3.11 numpy
    else
        python3 -m venv "$prefix"
        "$prefix/bin/pip" install --quiet --disable-pip-version-check 'torch>=2.13' numpy
    fi >&2
    touch "$prefix/complete"
fi
echo "$prefix/bin/python"
