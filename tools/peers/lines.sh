#!/usr/bin/env bash
# Times a million 64-byte lines through `ringshard send` and `recv`, and through `cat | cat`.
# It prints the medians of interleaved passes, with the output thrown away and with it kept in a file.
#
# usage: tools/peers/lines.sh [PASSES]
set -euo pipefail
export LC_ALL=C
cd "$(dirname "$0")/../.."

passes=${1:-21}
cargo build --release --target-dir target
work=$(mktemp -d /dev/shm/ringshard-lines-XXXXXX)
trap 'rm -rf -- "$work"' EXIT
export RINGSHARD_DIR=$work
seq -f '%063.0f' 1000000 >"$work/input"

pipe() {
    # shellcheck disable=SC2002 # The pipe is what is measured.
    cat "$work/input" | cat
}

queue() {
    target/release/ringshard send lines --timeout 10s <"$work/input" &
    target/release/ringshard recv lines --timeout 10s
    wait $!
}

median_us() {
    sort -n "$work/$1.us" | sed -n "$(((passes + 1) / 2))p"
}

printf '%-10s %12s %14s %6s\n' output 'cat|cat, ms' 'send+recv, ms' ratio
for output in /dev/null "$work/output"; do
    rm -f "$work"/*.us
    for ((pass = 0; pass < passes; pass++)); do
        for contestant in pipe queue; do
            rm -f "$work/output"
            started=${EPOCHREALTIME/./}
            "$contestant" >"$output"
            echo $((${EPOCHREALTIME/./} - started)) >>"$work/$contestant.us"
            [[ $output == /dev/null ]] || cmp "$work/input" "$output"
        done
    done
    echo "${output/#$work*/file} $(median_us pipe) $(median_us queue)" |
        awk '{ printf "%-10s %12.1f %14.1f %6.2f\n", $1, $2 / 1000, $3 / 1000, $3 / $2 }'
done
