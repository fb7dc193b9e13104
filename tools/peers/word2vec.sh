#!/usr/bin/env bash
# Trains word vectors with gensim and with ringshard, and prints speed, memory and quality side by side.
#
# usage: tools/peers/word2vec.sh [--passes N] [--corpus FILE] [--only NAME,...] [--model cbow] [--hs] [--busy] [--evaluation] ...
set -euo pipefail

root=$(cd "$(dirname "$0")/../.." && pwd)
venv=$root/target/peers/word2vec

"$root/tools/venv.sh" "$venv" 'gensim==4.4.*' psutil
(cd "$root" && cargo build --release --target-dir target)
exec "$venv/bin/python" "$root/tools/peers/word2vec.py" "$@"
