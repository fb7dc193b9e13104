#!/usr/bin/env bash
# Installs the last commit in each way that users do, in empty folders outside the checkout, and runs the main job with
# the result. `c` and `java` need micromamba. `confined` needs root, and `gvisor` also a `runsc` of 2024 or later, as in Debian 13,
# which $RUNSC may name. `aarch64` needs micromamba, and Debian's qemu-user, gcc-aarch64-linux-gnu and libc6-dev-arm64-cross.
#
# usage: tools/install-check.sh [crate|git|library|c|java|wheel|sdist|pip-git|readme|confined|lacking|gvisor|aarch64]...
set -euo pipefail

root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
RINGSHARD_DIR=$(mktemp -d /dev/shm/ringshard-install-XXXXXX)
export RINGSHARD_DIR
trap 'rm -rf -- "$work" "$RINGSHARD_DIR"' EXIT
git clone --quiet "$root" "$work/clone"
# The checks that install share their compiled dependencies.
shared=$work/target

example() { awk -v fence="\`\`\`$1" '$0 == "```" && on { exit } on; $0 == fence { on = 1 }' "$work/clone/README.md"; }

try_command() {
    "$1" demo
    "$1" completions bash | bash -n
    [[ $(seq 3 | "$1" send numbers && "$1" recv numbers) == "$(seq 3)" ]]
}

try_python() {
    python3 -m venv venv
    CARGO_TARGET_DIR=$shared venv/bin/pip install --quiet --disable-pip-version-check "$1"
    example python >example.py
    venv/bin/python example.py
    venv/bin/python -c 'from importlib.metadata import entry_points as found; found(group="torch.backends")["ringshard"].load()()'
    try_command venv/bin/ringshard
}

maturin() {
    "$root/tools/venv.sh" "$work/maturin" maturin
    (cd "$work/clone" && CARGO_TARGET_DIR=$shared "$work/maturin/bin/maturin" "$@" --out "$OLDPWD")
}

check_crate() {
    cargo package --quiet --locked --no-verify --manifest-path "$work/clone/Cargo.toml" --target-dir .
    tar -xf package/ringshard-*.crate
    cargo install --quiet --locked --path ringshard-*/ --root . --target-dir "$shared"
    try_command bin/ringshard
}

check_git() {
    cargo install --quiet --locked --git "file://$work/clone" ringshard --root . --target-dir "$shared"
    try_command bin/ringshard
}

check_library() {
    cargo init --quiet --name user --vcs none
    cargo add --quiet ringshard --git "file://$work/clone" --no-default-features
    cargo add --quiet zerocopy@0.8 --features derive
    example rust >src/main.rs
    cargo fetch --quiet
    local started=$SECONDS
    cargo run --quiet --release
    echo "$(cargo tree --prefix none --edges normal,build --no-dedupe | sort -u | grep -vc '^user ') crates with ringshard," \
        "built in $((SECONDS - started)) s"
}

install_c() { CARGO_TARGET_DIR=$shared "$work/clone/tools/install-c.sh" "$PWD/prefix"; }

check_c() {
    install_c
    awk '$0 == "```" { out = "" } out { print > out } $0 == "```c" { out = count++ ? "receive.c" : "send.c" }' "$work/clone/docs/c.md"
    for name in send receive; do
        # shellcheck disable=SC2046
        cc $name.c -o $name $(PKG_CONFIG_PATH=prefix/lib/pkgconfig pkg-config --cflags --libs ringshard)
    done
    [[ $(export LD_LIBRARY_PATH=prefix/lib && ./send && ./receive | xargs) == "9.5 9.5 9.5" ]]
    micromamba create --yes --quiet --prefix "$PWD/cmake" --channel conda-forge cmake
    printf '%s\n' 'cmake_minimum_required(VERSION 3.16)' 'project(user C)' 'find_package(ringshard 0.1 REQUIRED)' \
        'add_executable(send send.c)' 'target_link_libraries(send ringshard::ringshard)' \
        'add_executable(receive receive.c)' 'target_link_libraries(receive ringshard::static)' >CMakeLists.txt
    cmake/bin/cmake -B build -DCMAKE_PREFIX_PATH="$PWD/prefix" && cmake/bin/cmake --build build
    [[ $(build/send && build/receive | xargs) == "9.5 9.5 9.5" ]]
}

check_java() {
    install_c
    micromamba create --yes --quiet --prefix "$PWD/jdk" --channel conda-forge 'openjdk>=22'
    c++ -std=c++17 "$work/clone/examples/market/feed.cpp" -o feed -Iprefix/include prefix/lib/libringshard.a -lpthread -ldl
    timeout 60 ./feed 1 &
    [[ $(jdk/bin/java --enable-native-access=ALL-UNNAMED "$work/clone/examples/market/Reader.java" prefix/lib/libringshard.so) == "mean 104.5" ]]
    wait $!
}

check_wheel() {
    maturin build --quiet --release --locked
    try_python ./*.whl
}

check_sdist() {
    maturin sdist
    try_python ./*.tar.gz
}

check_pip-git() { try_python "git+file://$work/clone"; }

check_readme() {
    git clone --quiet "$work/clone" .
    example sh | bash -e
}

check_confined() {
    cargo build --quiet --release --locked --manifest-path "$work/clone/Cargo.toml" --target-dir "$shared"
    install "$shared/release/ringshard" .
    chmod 755 "$work" .
    env -u RINGSHARD_DIR unshare --mount sh -ec '
        mount -t tmpfs -o size=64m,mode=1777 tmpfs /dev/shm
        setpriv --reuid 65534 --regid 65534 --clear-groups ./ringshard demo
        test -z "$(find /dev/shm -type f)"'
}

check_lacking() {
    maturin build --quiet --release --locked
    cc "$work/clone/tools/missing_calls.c" -o lacking
    export -f try_python try_command example
    work=$work shared=$shared ./lacking bash -euc 'try_python ./*.whl'
}

check_gvisor() {
    maturin build --quiet --release --locked
    PYTHON=$("$root/tools/torch.sh") "$root/tools/venv.sh" venv ./*.whl 'pytest==9.*' 'mcap==1.*'
    export -f try_command
    "${RUNSC:-runsc}" --root="$PWD/sandbox" --network=none --ignore-cgroups "do" env -u RINGSHARD_DIR bash -euc "
        try_command venv/bin/ringshard
        venv/bin/ringshard doctor
        venv/bin/python $work/clone/examples/loader.py
        venv/bin/python $work/clone/examples/ddp.py
        venv/bin/pytest --quiet -k 'not rust' $work/clone/python/tests/test_{channels,group,pool,recording,tables}.py" 2>&1 | cat
}

check_aarch64() {
    local version
    version=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' "$work/clone/Cargo.toml").0
    micromamba create --yes --quiet --prefix "$PWD/rust" --channel conda-forge "rust=$version" \
        "rust-std-aarch64-unknown-linux-gnu=$version"
    export PATH=$PWD/rust/bin:$PATH CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc \
        CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER="qemu-aarch64 -L /usr/aarch64-linux-gnu"
    rustc --version
    local options=(--quiet --locked --manifest-path "$work/clone/Cargo.toml" --target aarch64-unknown-linux-gnu)
    cargo test "${options[@]}" --target-dir . --lib --no-default-features --features shard kernel
    # A whole run must give the files that this host gives.
    local example=(--target-dir . --no-default-features --features word2vec --example same_bytes)
    cat "$work"/clone/docs/*.md >corpus
    mkdir here there
    cargo run "${options[@]:0:4}" "${example[@]}" corpus here
    # shellcheck disable=SC2086
    cargo run "${options[@]}" "${example[@]}" -- corpus there $CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER
    diff -r here there
    PYO3_NO_PYTHON=1 cargo check "${options[@]}" --target-dir . --workspace --all-features
}

(($#)) || set -- crate git library c java wheel sdist pip-git readme confined lacking gvisor aarch64
for check; do
    printf '\n== %d:%02d %s\n' $((SECONDS / 60)) $((SECONDS % 60)) "$check" >&2
    mkdir "$work/$check.d"
    (
        cd "$work/$check.d"
        "check_$check"
    )
    [[ -z $(ls -A "$RINGSHARD_DIR") ]]
done
echo "all passed"
