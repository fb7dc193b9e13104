#!/usr/bin/env bash
# Makes the benchmark corpus: lower-case words, with a paragraph of the dictionary on each line.
#
# usage: [DICTIONARY=wn] tools/corpus.sh [OUTPUT]    (default: target/corpus/gcide.txt, or wn.txt)
#
# The text is the GNU Collaborative International Dictionary of English (GPL-2.0-or-later), which derives
# from Webster's Revised Unabridged Dictionary of 1913 and from WordNet, as packaged in Debian's dict-gcide. The second
# corpus, `wn`, is Princeton University's WordNet 3.0 (WordNet licence), from dict-wn, with an entry on each line.
set -euo pipefail
export LC_ALL=C

name=${DICTIONARY:-gcide}
output=${1:-$(dirname "$0")/../target/corpus/$name.txt}

fail() {
    printf 'error: %s\n  %s\n' "$1" "$2" >&2
    exit 1
}

case $name in
gcide)
    expected="252551 lines and 4106066 words" version=0.48.5
    # Pronunciations are between backslashes, and etymologies and sources in brackets, which nest.
    clean=(-00 -ne 's/\\[^\\\n]*\\//g; 1 while s/\[[^][]*\]//g; @w=lc=~/[a-z]+/g; print "@w\n" if @w>1')
    ;;
wn)
    expected="147341 lines and 3969161 words" version=3.0
    clean=(-ne 'if (/^\S/) { print "@w\n" if @w>1; @w=() } push @w, lc=~/[a-z]+/g')
    ;;
*) fail "there is no dictionary ${name@Q}" "use gcide or wn" ;;
esac
[[ ! -d $output ]] || fail "${output@Q} is a folder" "name a file"
mkdir -p -- "$(dirname -- "$output")"
# Beside the output, so that the last move is atomic.
work=$(mktemp -d -- "$output.XXXXXX")
trap 'rm -rf -- "$work"' EXIT

dictionary=/usr/share/dictd/$name.dict.dz
if [[ ! -r $dictionary ]]; then
    (cd -- "$work" && apt-get download "dict-$name" >&2 && dpkg-deb --extract ./*.deb .) ||
        fail "cannot download Debian's dict-$name" "run apt-get update, or install the package"
    dictionary=$work$dictionary
fi

zcat <"$dictionary" | perl "${clean[@]}" >"$work/corpus"

found="$(wc -l <"$work/corpus") lines and $(wc -w <"$work/corpus") words"
[[ $found == "$expected" ]] || fail "the corpus has $found, not $expected" "use dict-$name $version"
mv -- "$work/corpus" "$output"
echo "$output: $found"
