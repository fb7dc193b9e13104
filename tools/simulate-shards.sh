#!/usr/bin/env bash
# Simulates skip-gram's schedule on 4 to 64 cores from the costs measured on this one: on GCIDE, and on 40 M words from a
# vocabulary of a million that follow Zipf's law. src/word2vec/simulation.rs has the model.
#
# usage: tools/simulate-shards.sh [CORPUS...]
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)

if (($# == 0)); then
    set -- "$root/target/corpus/gcide.txt" "$root/target/corpus/million.txt"
    [[ -e $1 ]] || "$root/tools/corpus.sh" "$1"
    if [[ ! -e $2 ]]; then
        awk 'BEGIN {
            srand(1)
            for (n = 0; n < 40e6; n++)
                printf "w%d%s", n % 8 ? exp(rand() * log(1e6)) : 1 + n / 8 * 7919 % 1e6, n % 20 < 19 ? " " : "\n"
        }' >"$2.new"
        mv "$2.new" "$2"
    fi
fi
for corpus; do
    CORPUS=$(realpath "$corpus") cargo test --quiet --release --locked --manifest-path "$root/Cargo.toml" --lib \
        --no-default-features --features word2vec simulate -- --ignored --nocapture | grep efficiency
done
