#!/usr/bin/env bash
# Makes a virtual environment with these packages. It also sees those of $PYTHON, such as its PyTorch.
#
# usage: [PYTHON=FILE] tools/venv.sh FOLDER PACKAGE...
set -euo pipefail

venv=$1 python=${PYTHON:-python3}
shift
packages='import sysconfig; print(sysconfig.get_path("purelib"))'
base=$("$python" -c "$packages")

if [[ ! -x $venv/bin/pip || $(cat "$venv/base" 2>/dev/null) != "$base" ]]; then
    "$python" -m venv --clear "$venv"
    echo "$base" | tee "$venv/base" >"$("$venv/bin/python" -c "$packages")/base.pth"
fi
"$venv/bin/pip" install --quiet --disable-pip-version-check "$@" >&2
