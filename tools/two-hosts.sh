#!/usr/bin/env bash
# Tests the PyTorch backend between two hosts, which are network namespaces with a segment folder each: the results, a
# rank's death, and a restart under torchrun. It needs `ip`, and the right to make namespaces. All of them end with it.
#
# usage: [PYTHON=FILE] tools/two-hosts.sh     # a Python that has ringshard, PyTorch and pytest
set -euo pipefail
[[ ${IN_NAMESPACE:-} ]] || IN_NAMESPACE=1 exec unshare --map-root-user --net --mount "$0"
cd "$(dirname "$0")/.."

folder=$(mktemp -d /dev/shm/ringshard-hosts-XXXXXX)
trap 'kill $(jobs -p) 2>/dev/null || true; rm -rf -- "$folder"' EXIT
mount -t tmpfs tmpfs /run
ip link add cable0 type veth peer name cable1
for host in 0 1; do
    ip netns add "host$host"
    ip link set "cable$host" netns "host$host"
    ip -n "host$host" address add "10.0.0.$((host + 1))/24" dev "cable$host"
    ip -n "host$host" link set "cable$host" up
    ip -n "host$host" link set lo up
done

# Runs the function $1 of torch_ranks.py on two ranks of each host, and allows $2 restarts.
job() {
    local host agents=()
    for host in 0 1; do
        RINGSHARD_DIR=$folder/$host GLOO_SOCKET_IFNAME=cable$host MARKS=$folder OMP_NUM_THREADS=1 \
            ip netns exec "host$host" timeout 300 "${PYTHON:-python3}" -m torch.distributed.run --nnodes 2 \
            --nproc-per-node 2 --max-restarts "$2" --rdzv-backend c10d --rdzv-endpoint 10.0.0.1:29400 --rdzv-id "$1" \
            --rdzv-conf "is_host=$((1 - host))" --local-addr "10.0.0.$((host + 1))" \
            python/tests/torch_ranks.py "$1" &>"$folder/log$host" &
        agents+=($!)
    done
    for host in 0 1; do
        wait "${agents[host]}" || { cat "$folder"/log? && exit 1; }
    done
    [[ -z $(find "$folder"/[01] -mindepth 1) ]] || { echo "segments are left" && exit 1; }
    echo "$1: passed"
}

job between_hosts 0
job restart 3
