#!/usr/bin/env bash
# Runs every check: rustfmt, clippy, the fuzz targets' build, the tests and loom; then ruff, mypy and pytest, which builds the tests of C and C++. The tests of PyTorch need it in
# python3, or in $PYTHON: try PYTHON=$(tools/torch.sh).
set -euo pipefail
cd "$(dirname "$0")/.."

RINGSHARD_DIR=$(mktemp -d /dev/shm/ringshard-tests-XXXXXX)
export RINGSHARD_DIR CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-$PWD/target} PYO3_BUILD_EXTENSION_MODULE=1 PYO3_NO_PYTHON=1
log=$(mktemp)
trap 'kill $(jobs -p) 2>/dev/null || true; rm -rf -- "$RINGSHARD_DIR" "$log"' EXIT

step() {
    printf '\n== %d:%02d %s\n' $((SECONDS / 60)) $((SECONDS % 60)) "$*" >&2
    "$@"
}

everything=(--locked --workspace --all-features)
step cargo fmt --all --check
step cargo fmt --manifest-path fuzz/Cargo.toml --check
step cargo clippy "${everything[@]}" --all-targets -- --deny warnings
step cargo clippy --locked --no-default-features -- --deny warnings
step cargo build "${everything[@]}" --lib --bins --tests --examples
step cargo build --locked --manifest-path fuzz/Cargo.toml
# Loom takes what the other tests leave of the cores.
RUSTFLAGS="--cfg loom" nice cargo test --locked --profile loom --lib --no-default-features loom &>"$log" &
loom=$!
step cargo test "${everything[@]}"

venv=$CARGO_TARGET_DIR/venv
step tools/venv.sh "$venv" 'ruff==0.14.*' 'mypy==1.18.*' 'pytest==9.*' 'numpy==2.*' 'mcap==1.*'
# The package with the extension that was just built. `tools/install-check.sh` tries the real wheel.
package=$(echo "$venv"/lib/python*/site-packages)/ringshard
rm -rf -- "$package"
cp -r python/ringshard python/_ringshard_plugin "${package%/*}"
cp "$CARGO_TARGET_DIR/debug/lib_native.so" "$package/_native.abi3.so"
step "$venv/bin/ruff" check
step "$venv/bin/ruff" format --check
step "$venv/bin/mypy"
step "$venv/bin/python" -m mypy.stubtest --mypy-config-file pyproject.toml ringshard._native
step "$venv/bin/pytest"
step tools/compat.sh quick
step wait "$loom" || { cat "$log" && exit 1; }
grep "^test result" "$log"
