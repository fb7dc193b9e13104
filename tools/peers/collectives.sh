#!/usr/bin/env bash
# Runs ringshard's collectives beside Open MPI's and MPICH's, from conda-forge, on the first two cores: with 2 ranks,
# and all-reduce with 4 too, where MPICH is too slow to take part. It needs micromamba and a C compiler.
#
# usage: [ROUNDS=3] tools/peers/collectives.sh [--op OP,...] [--passes N] [--size SIZE,...] [--touch] [--busy]
set -euo pipefail
[[ ${1:-} != --help ]] || exec sed -n '2,5s/^# \?//p' "$0"

root=$(cd "$(dirname "$0")/../.." && pwd)
here=$root/tools/peers/collectives
export CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-$root/target/peers/collectives}

for mpi in openmpi mpich; do
    prefix=$CARGO_TARGET_DIR/$mpi
    [[ -x $prefix/bin/mpirun ]] || micromamba create --yes --quiet --prefix "$prefix" --channel conda-forge "$mpi=5" >&2
    cc -O2 -shared -fPIC "$here/shim.c" -I"$prefix/include" -L"$prefix/lib" -Wl,-rpath,"$prefix/lib" -lmpi -o "$prefix/libshim.so"
done
cargo rustc --quiet --release --locked --manifest-path "$here/Cargo.toml" -- -L "$prefix" -C link-arg=-Wl,--allow-shlib-undefined

RINGSHARD_DIR=$(mktemp -d /dev/shm/ringshard-peers-XXXXXX)
trap 'kill $(jobs -p) 2>/dev/null || true; rm -rf -- "$RINGSHARD_DIR"' EXIT
# --busy runs an endless shell loop on each core meanwhile.
arguments=()
for argument; do
    [[ $argument == --busy ]] || { arguments+=("$argument") && continue; }
    for core in 0 1; do
        taskset -c "$core" sh -c 'while :; do :; done' &
    done
done
set -- "${arguments[@]}"
# Huge pages, and a heap that never shrinks, spare MPI's temporary buffers their page faults.
export RINGSHARD_DIR GLIBC_TUNABLES=glibc.malloc.hugetlb=1 MALLOC_MMAP_MAX_=0 MALLOC_TRIM_THRESHOLD_=4294967296

# run MPI RANKS ARGUMENT...
run() {
    local prefix=$CARGO_TARGET_DIR/$1 flags=(-launcher fork -iface lo -genv FI_PROVIDER tcp -genv FI_TCP_IFACE lo -genv UCX_TLS self,sm)
    [[ $1 == mpich ]] || flags=(--allow-run-as-root --oversubscribe --bind-to none --mca pml ob1 --mca btl self,sm)
    # shellcheck disable=SC2016
    LD_LIBRARY_PATH=$prefix "$prefix/bin/mpirun" "${flags[@]}" -n "$2" \
        sh -c 'exec taskset -c $((${OMPI_COMM_WORLD_RANK:-$PMI_RANK} % 2)) "$@"' sh \
        "$CARGO_TARGET_DIR/release/ringshard-peers-collectives" "${@:3}" </dev/null | sed "s/\$/ $1/"
}

{
    # The cores stay near or far for many seconds, so each MPI gets several chances at each state.
    for _ in $(seq "${ROUNDS:-3}"); do
        run openmpi 2 "$@"
        run mpich 2 "$@"
    done
    run openmpi 4 "$@" --op all-reduce
} | sort -k1,1n -k2,3 -k4,4n | awk '
    function flush() {
        if (key == "" || (f[1] == 2 && !both)) return
        printf "%s %9d %6d %-8s %11.2f %11.2f %11.2f %8.2f %8.2f\n", shown, f[4], f[5], f[9], f[6] / 1e3, f[7] / 1e3, f[8] / 1e3, f[6] / f[7], f[6] / f[8]
        sizes++; plain += log(f[6] / f[7]); shared += log(f[6] / f[8])
    }
    function mean() {
        if (sizes) printf "%s geometric mean of %d sizes %42.2f %8.2f\n\n", shown, sizes, exp(plain / sizes), exp(shared / sizes)
        sizes = plain = shared = 0
    }
    BEGIN { print "ranks           cores     bytes passes MPI           MPI, us   ringshard    in group    ratio in group" }
    # The run in which an MPI does best against ringshard counts, and both MPIs must have run in this state.
    $1 $2 $3 $4 == key { both += $9 != first; if ($6 / $7 < f[6] / f[7]) split($0, f); next }
    { flush(); if ($1 $2 $3 != group) mean(); split($0, f); first = $9; both = 0; key = $1 $2 $3 $4; group = $1 $2 $3; shown = sprintf("%d %-13s %-5s", $1, $2, $3) }
    END { flush(); mean() }'
