#!/usr/bin/env bash
# Builds Aeron and iceoryx2 from crates.io, and runs one program of tools/peers/messaging. As root on Debian, it
# installs the libraries that Aeron's build needs.
#
# usage: tools/peers/messaging.sh [PROGRAM [ARGUMENT...]]
#   compare   ringshard from Rust and from C, Aeron and iceoryx2 on the same work, interleaved (the default)
#   interop   Aeron's C ring writes a lane that ringshard reads, and the other way round
set -euo pipefail

root=$(cd "$(dirname "$0")/../.." && pwd)
export CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-$root/target/peers/messaging}
venv=$CARGO_TARGET_DIR/venv
packages=(g++ make libclang-dev libbsd-dev uuid-dev)

if command -v dpkg >/dev/null && ! dpkg -s "${packages[@]}" &>/dev/null; then
    if ((EUID != 0)); then
        echo "error: Aeron's build needs: apt-get install ${packages[*]}" >&2
        exit 1
    fi
    apt-get update -qq >&2
    apt-get install -y -qq "${packages[@]}" >&2
fi
[[ -x $venv/bin/pip ]] || python3 -m venv "$venv"
"$venv/bin/pip" install --quiet --disable-pip-version-check 'cmake>=3.30,<4' >&2

export RINGSHARD_PREFIX=$CARGO_TARGET_DIR/c
"$root/tools/install-c.sh" "$RINGSHARD_PREFIX" >&2

PATH=$venv/bin:$PATH exec cargo run --release --locked \
    --manifest-path "$root/tools/peers/messaging/Cargo.toml" --bin "${1:-compare}" -- "${@:2}"
