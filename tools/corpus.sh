#!/usr/bin/env bash
# Makes the benchmark corpus: lower-case words, with a paragraph of the dictionary on each line.
#
# usage: tools/corpus.sh [OUTPUT]    (default: target/corpus/gcide.txt)
#
# The text is the GNU Collaborative International Dictionary of English (GPL-2.0-or-later), which derives
# from Webster's Revised Unabridged Dictionary of 1913 and from WordNet, as packaged in Debian's dict-gcide.
set -euo pipefail
export LC_ALL=C

expected="252551 lines and 4106066 words"
output=${1:-$(dirname "$0")/../target/corpus/gcide.txt}

fail() {
    printf 'error: %s\n  %s\n' "$1" "$2" >&2
    exit 1
}

[[ ! -d $output ]] || fail "${output@Q} is a folder" "name a file"
mkdir -p -- "$(dirname -- "$output")"
# Beside the output, so that the last move is atomic.
work=$(mktemp -d -- "$output.XXXXXX")
trap 'rm -rf -- "$work"' EXIT

dictionary=/usr/share/dictd/gcide.dict.dz
if [[ ! -r $dictionary ]]; then
    (cd -- "$work" && apt-get download dict-gcide >&2 && dpkg-deb --extract dict-gcide_*.deb .) ||
        fail "cannot download Debian's dict-gcide" "run apt-get update, or install the package"
    dictionary=$work$dictionary
fi

# Pronunciations are between backslashes, and etymologies and sources in brackets, which nest.
zcat <"$dictionary" |
    perl -00 -ne 's/\\[^\\\n]*\\//g; 1 while s/\[[^][]*\]//g; @w=lc=~/[a-z]+/g; print "@w\n" if @w>1' \
        >"$work/corpus"

found="$(wc -l <"$work/corpus") lines and $(wc -w <"$work/corpus") words"
[[ $found == "$expected" ]] || fail "the corpus has $found, not $expected" "use dict-gcide 0.48.5"
mv -- "$work/corpus" "$output"
echo "$output: $found"
