#!/usr/bin/env bash
# Runs PyTorch's own test_dataloader.py with `ringshard.torch.install()`. The file is not in PyTorch's packages, so it comes from Debian's
# source of the same version. Arguments go to pytest.
#
# usage: tools/peers/torch-loader-tests.sh [PYTEST_ARGUMENT]...
set -euo pipefail
cd "$(dirname "$0")/../.."

folder=$PWD/target/peers/torch-tests venv=$PWD/target/peers/torch-2.6
PYTHON=$(tools/torch.sh 2.6) tools/venv.sh "$venv" 'pytest==9.*' expecttest .
if [[ ! -e $folder/test_dataloader.py ]]; then
    mkdir -p "$folder"
    curl --silent --fail http://deb.debian.org/debian/pool/main/p/pytorch/pytorch_2.6.0+dfsg.orig.tar.xz |
        tar -xJC "$folder" --wildcards --strip-components 2 '*/test/test_dataloader.py'
    # In the file itself, so that the processes that it spawns do it too.
    sed -i '0,/^import torch$/s//import torch, ringshard.torch; ringshard.torch.install()/' "$folder/test_dataloader.py"
fi
RINGSHARD_DIR=$(mktemp -d /dev/shm/ringshard-peers-XXXXXX)
export RINGSHARD_DIR
trap 'rm -rf -- "$RINGSHARD_DIR"' EXIT
cd "$folder"
"$venv/bin/pytest" -c /dev/null -p no:cacheprovider test_dataloader.py "$@"
