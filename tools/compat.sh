#!/usr/bin/env bash
# Holds the working tree to each release. With no argument it runs every part. `quick` is the first three, which build
# nothing of a release's library. $FILTER keeps only those of a release's tests whose names contain it. The tests of
# PyTorch need it in python3, or in $PYTHON.
#
#   python-api    griffe finds no breaking change
#   command       every subcommand, flag and JSON key in tools/compat/RELEASE/command.txt is still there
#   examples      the release's Rust examples compile
#   snapshot      command.txt is what the release's own command gives
#   rust-api      cargo-semver-checks finds no breaking change, and no feature is gone
#   formats       today's code reads the segments and files that the release writes, and talks to its processes
#   python-tests  the release's Python tests and examples pass, but for tools/compat/RELEASE/exceptions.txt
#   rust-tests    so do its Rust tests and examples, and the examples in its documents and comments
#
# To add a release, list its commit below and make its folder with an exceptions.txt. `snapshot` then writes command.txt.
#
# usage: [FILTER=TEXT] [PYTHON=FILE] tools/compat.sh [quick|PART]...
set -euo pipefail
cd "$(dirname "$0")/.."

releases=(a0c175c)
quick=(python-api command examples)
all=("${quick[@]}" snapshot rust-api formats python-tests rust-tests)

root=$PWD
helpers=$root/tools/compat
target=$(realpath -m "${CARGO_TARGET_DIR:-target}")
work=$target/compat
today=$work/today
python=$work/venv/bin/python
everything=(--workspace --all-features)
export LC_COLLATE=C PYO3_BUILD_EXTENSION_MODULE=1 PYO3_NO_PYTHON=1

fail() {
    printf 'error: %s\n' "$*" >&2
    exit 1
}

# Builds the tree $1 in the target folder $2, and makes $3 a side: the command, the Python package, and the arguments
# with which rustc finds the library. The options are those of tools/test.sh, so that its build is reused.
build_side() {
    local tree=$1 built=$2 side=$3
    rm -rf -- "$side"
    mkdir -p "$side/bin"
    (cd "$tree" && "$python" "$helpers/build.py" "$side" --locked "${everything[@]}" --lib --bins --examples \
        --target-dir "$built")
    ln -s "$built/debug/ringshard" "$side/bin"
    cp -r "$tree/python/ringshard" "$side"
    cp "$built/debug/lib_native.so" "$side/ringshard/_native.abi3.so"
}

# A release has a target folder of its own, or cargo would mistake its crates for today's. The folder starts with a
# copy of today's compiled dependencies.
seed_build() {
    [[ ! -d $build ]] || return 0
    mkdir -p "$build.new"
    (cd "$target" && cp -a --parents debug/{.fingerprint,build,deps/*.*} "$build.new")
    rm -rf -- "$build.new"/debug/.fingerprint/ringshard-*
    mv "$build.new" "$build"
}

build_release() {
    seed_build
    build_side "$source" "$build" "$released"
}

# Runs a program with the command and the package of the side $1.
on() { PATH=$1/bin:$PATH PYTHONPATH=$1 "${@:2}"; }

# Compiles the program $2 against the library of the side $1, into the folder $3.
compile() { rustc --edition 2024 --cap-lints allow "@$1/externs" "$2" --out-dir "$3"; }

# Reads the names of the release's tests in the language $1, and prints those to run.
select_tests() {
    local names language name reason
    names=$(cat)
    while read -r language name reason; do
        [[ $language =~ ^(rust|python)$ && $reason ]] || fail "the exception \"$language $name\" lacks a language or a reason"
        [[ $language == "$1" ]] || continue
        [[ $(grep -cxF -- "$name" <<<"$names") == 1 ]] || fail "the exception $name does not name one test of $release"
        names=$(grep -vxF -- "$name" <<<"$names")
    done < <(grep -vE '^(#|$)' "$helpers/$release/exceptions.txt")
    grep -F -- "${FILTER:-}" <<<"$names" || fail "no $1 test of $release has \"${FILTER:-}\" in its name"
}

check_python-api() { "$python" "$helpers/python_api.py" "$source/python" python; }

check_command() { on "$today" "$python" "$helpers/command.py" "$helpers/$release/command.txt"; }

check_examples() {
    local example
    for example in "$source"/examples/*.rs; do
        compile "$today" "$example" "$home/examples/debug/examples"
    done
}

check_snapshot() {
    local snapshot=$helpers/$release/command.txt
    build_release
    on "$released" "$python" "$helpers/command.py" >"$home/command.txt"
    [[ -e $snapshot ]] || cp -v "$home/command.txt" "$snapshot"
    diff -u "$snapshot" "$home/command.txt" || fail "the snapshot differs from $release; delete it to have it written again"
}

# Describes the library of the tree $1 and the side $2, with the features in the file $3. Calling rustdoc directly spares
# the checker two builds of every dependency.
describe_library() {
    RUSTC_BOOTSTRAP=1 rustdoc "$1/src/lib.rs" --crate-name ringshard --crate-type lib --edition 2024 --cap-lints allow \
        "@$2/externs" "@$3" -Z unstable-options --output-format json --document-private-items --document-hidden-items \
        --out-dir "$2"
}

check_rust-api() {
    local checker=$work/semver/bin/cargo-semver-checks features lost
    [[ -x $checker ]] || CARGO_PROFILE_DEV_DEBUG=0 cargo install --quiet --locked --debug cargo-semver-checks@0.51.0 \
        --root "$work/semver" --target-dir "$work/semver/build"
    build_release
    grep -v '"binding"' "$released/features" >"$home/features"
    lost=$(comm -23 "$home/features" "$today/features")
    [[ -z $lost ]] || fail "features of $release are gone: $lost"
    for features in /dev/null "$home/features"; do
        describe_library "$source" "$released" "$features"
        describe_library "$root" "$today" "$features"
        "$checker" semver-checks --release-type minor \
            --baseline-rustdoc "$released/ringshard.json" --current-rustdoc "$today/ringshard.json"
    done
}

check_formats() (
    local formats=(timeout 120 "$python" "$helpers/formats.py")
    build_release
    compile "$released" "$helpers/tables.rs" "$released/bin"
    compile "$today" "$helpers/tables.rs" "$today/bin"
    rm -rf -- "$home/files"
    mkdir "$home/files"
    cd "$home/files"
    export TMPDIR=$PWD
    on "$released" "${formats[@]}" write
    on "$today" "${formats[@]}" read
    on "$released" ringshard run -n 1 --resources gpus:1 -- "${formats[@]}" host | on "$today" "${formats[@]}" visit
)

check_python-tests() (
    check_examples
    cd "$source"
    # One test runs a Rust example.
    export CARGO_TARGET_DIR=$home/examples
    on "$today" "$python" -m pytest --collect-only --quiet >"$home/collected" || fail "$(cat "$home/collected")"
    grep :: "$home/collected" | select_tests python >"$home/selected"
    on "$today" "$python" -m pytest "@$home/selected"
)

# Makes $1 the release's tree with no command, and with a library that only re-exports today's. The tests keep the
# release's other dependencies, which today's code may have dropped.
make_facade() {
    rm -rf -- "$1"
    cp -a "$source" "$1"
    rm -r -- "$1/src"
    mkdir "$1/src"
    cp "$root/Cargo.lock" "$1"
    sed -i -e '0,/^version = .*/s//version = "0.0.0"/' -e '/^\[\[bin\]\]/,/^$/d' \
        -e "/^\[dependencies\]/a today = { package = 'ringshard', path = '$root', features = ['tokio'] }" "$1/Cargo.toml"
    {
        echo '//! The code blocks in the comments of the release.'
        find "$source/src" -name '*.rs' | sort | xargs -d '\n' sed -nE '\#^ *//[/!] ```#,\#^ *//[/!] ```$#s#^ *//[/!]#//!#p'
        echo 'pub use today::*;'
        sed -n '/^#\[cfg(doctest)\]/,$p' "$source/src/lib.rs"
    } >"$1/src/lib.rs"
    # Otherwise each run would compile every test again.
    touch -r "$root/tools/compat.sh" "$1/src/lib.rs"
}

check_rust-tests() (
    local options=("${everything[@]}" --target-dir "$build") names
    seed_build
    make_facade "$home/facade"
    cd "$home/facade"
    export CARGO_BIN_EXE_ringshard=$target/debug/ringshard
    cargo build --quiet "${options[@]}" --examples --test '*'
    cargo test --quiet "${options[@]}" --test '*' -- --list | sed -n 's/: test$//p' | select_tests rust >"$home/selected"
    mapfile -t names <"$home/selected"
    cargo test --quiet --no-fail-fast "${options[@]}" --test '*' -- --exact "${names[@]}"
    cargo test --quiet "${options[@]}" --doc
)

parts=()
for part; do
    [[ " quick ${all[*]} " == *" $part "* ]] || fail "no part is called \"$part\"; there are: quick ${all[*]}"
    if [[ $part == quick ]]; then parts+=("${quick[@]}"); else parts+=("$part"); fi
done
(($#)) || parts=("${all[@]}")
for release in "${releases[@]}"; do
    git cat-file -e "$release^{commit}" 2>/dev/null ||
        fail "this checkout lacks the released commit $release; fetch its history with \`git fetch --unshallow\`"
done

segments=$(mktemp -d /dev/shm/ringshard-compat-XXXXXX)
trap 'rm -rf -- "$segments"' EXIT
tools/venv.sh "$work/venv" 'griffe==2.*' 'pytest==9.*' 'numpy==2.*'
build_side "$root" "$target" "$today"

for release in "${releases[@]}"; do
    home=$work/$release
    source=$home/source
    build=$home/build
    released=$home/side
    rm -rf -- "$source"
    mkdir -p "$source"
    git archive "$release" | tar -xC "$source"
    for part in "${parts[@]}"; do
        printf '\n== %d:%02d %s %s\n' $((SECONDS / 60)) $((SECONDS % 60)) "$release" "$part" >&2
        RINGSHARD_DIR=$(mktemp -dp "$segments")
        export RINGSHARD_DIR
        "check_$part"
    done
done
echo "compatible with ${releases[*]}"
