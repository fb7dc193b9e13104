#!/usr/bin/env bash
# Builds the C library, and installs its headers, the shared and the static library, a pkg-config file and a CMake package.
# DESTDIR stages the files. RINGSHARD_BUILT names a folder with libraries that are already built.
#
# usage: tools/install-c.sh PREFIX
set -euo pipefail

(($# == 1)) && [[ $1 != -* ]] || { sed -n '2,5s/^# \?//p' "$0" >&2 && exit 2; }
root=$(cd "$(dirname "$0")/.." && pwd)
to=${DESTDIR:-}$(realpath --canonicalize-missing --no-symlinks -- "$1")
version=$(sed -n 's/^version = "\(.*\)"/\1/p' "$root/c/Cargo.toml")
built=${RINGSHARD_BUILT:-}
if [[ -z $built ]]; then
    target=${CARGO_TARGET_DIR:-$root/target}
    cargo build --locked --profile wheel --manifest-path "$root/c/Cargo.toml" --target-dir "$target"
    built=$target/wheel
fi

install -D -m 644 -t "$to/include" "$root"/c/include/*
install -D -m 644 "$built/libringshard_c.a" "$to/lib/libringshard.a"
install -m 755 "$built/libringshard_c.so" "$to/lib/libringshard.so.1"
ln -sf libringshard.so.1 "$to/lib/libringshard.so"
mkdir -p "$to/lib/pkgconfig" "$to/lib/cmake/ringshard"
for file in pkgconfig/ringshard.pc cmake/ringshard/ringshard-config{,-version}.cmake; do
    sed "s/@VERSION@/$version/" "$root/c/templates/${file##*/}" >"$to/lib/$file"
done
echo "installed in $to"
