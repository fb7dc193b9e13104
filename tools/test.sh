#!/usr/bin/env bash
# Runs every check: rustfmt, clippy, the tests, loom, and ruff and mypy on the Python code.
set -euo pipefail
cd "$(dirname "$0")/.."

RINGSHARD_DIR=$(mktemp -d /dev/shm/ringshard-tests-XXXXXX)
export RINGSHARD_DIR
trap 'rm -rf -- "$RINGSHARD_DIR"' EXIT

step() {
    printf '\n== %s\n' "$*" >&2
    "$@"
}

step cargo fmt --check
step cargo clippy --locked --all-targets --all-features -- --deny warnings
step cargo clippy --locked --no-default-features -- --deny warnings
step cargo test --locked --all-features
RUSTFLAGS="--cfg loom" step cargo test --locked --release --lib --no-default-features --target-dir target/loom loom

venv=target/venv
if [[ -x $venv/bin/pip ]] || python3 -m venv "$venv"; then
    step "$venv/bin/pip" install --quiet --disable-pip-version-check 'ruff==0.14.*' 'mypy==1.18.*' 'numpy==2.*'
    step "$venv/bin/ruff" check
    step "$venv/bin/ruff" format --check
    step "$venv/bin/mypy"
elif [[ -n ${CI:-} ]]; then
    exit 1
else
    echo "skipped ruff and mypy: they need python3 with its venv module" >&2
fi
