"""The Python package beside its peers: two processes, interleaved passes, and their medians."""

import argparse
import ctypes
import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import iceoryx2
import numpy as np
import ringshard
import ringshard.torch
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from busy import busy_loops
from ringshard import channel
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

PASS_S = 0.4
PROBE = "bench latency --transport floor --passes 1 --duration 20ms --json"
# Does this many operations, as one of the two ranks.
Work = Callable[[int], None]


class Case(NamedTuple):
    name: str
    ours: Work
    peer: Work


def messages(rank: int, _queues: Any) -> Iterator[Case]:
    """Each message is 64 bytes and starts with its number, which the receiver checks. Both sides spin."""

    class Payload(ctypes.Structure):
        _fields_ = (("number", ctypes.c_uint8), ("rest", ctypes.c_uint8 * 63))

    iceoryx2.set_log_level(iceoryx2.LogLevel.Error)
    node = iceoryx2.NodeBuilder.new().create(iceoryx2.ServiceType.Ipc)
    builder = node.service_builder(iceoryx2.ServiceName.new(f"peers/{os.getppid()}")).publish_subscribe(
        Payload
    )
    service = builder.enable_safe_overflow(False).subscriber_max_buffer_size(16_384).open_or_create()
    queue = channel.Queue("messages", wait="spin")
    port = service.subscriber_builder().create() if rank else service.publisher_builder().create()
    end: Any = queue.receiver() if rank else queue.sender()
    payloads, structs = (
        [bytes([number]) * 64 for number in range(256)],
        [Payload(number) for number in range(256)],
    )

    def ours(count: int) -> None:
        for index in range(count):
            if rank:
                assert end.recv()[0] == index & 255
            else:
                end.send(payloads[index & 255])

    def peer(count: int) -> None:
        for index in range(count):
            if rank:
                while (sample := port.receive()) is None:
                    pass
                assert ctypes.c_uint8.from_address(sample.payload_ptr).value == index & 255
                sample.delete()
            else:
                sample = port.loan_uninit()
                ctypes.memmove(sample.payload_ptr, ctypes.byref(structs[index & 255]), 64)
                sample.assume_init().send()

    yield Case("64-byte messages, against iceoryx2", ours, peer)


def queues(rank: int, pairs: Any) -> Iterator[Case]:
    """One process puts as fast as it can, and the other gets and checks; in a round trip it answers."""
    # Pages that were never written would all be the one page of zeros, which flatters a copy.
    array = np.arange(1 << 20, dtype=np.float32)

    def small(queue: Any) -> Work:
        def work(count: int) -> None:
            for index in range(count):
                if rank:
                    assert queue.get()[0] == index
                else:
                    queue.put((index, "a small object", 2.5))

        return work

    def large(queue: Any) -> Work:
        def work(count: int) -> None:
            for _ in range(count):
                if rank:
                    assert np.array_equal(queue.get(), array)
                else:
                    queue.put(array)

        return work

    def round_trip(forth: Any, back: Any) -> Work:
        def work(count: int) -> None:
            for index in range(count):
                if rank:
                    back.put(forth.get())
                else:
                    forth.put(index)
                    assert back.get() == index

        return work

    yield Case("Queue, a round trip", *map(round_trip, *pairs))
    yield Case("Queue, small objects", *map(small, pairs[0]))
    yield Case("Queue, 4 MiB arrays", *map(large, pairs[0]))
    yield Case("Queue(4), 4 MiB arrays", *map(large, pairs[1]))


def all_reduce(_rank: int, _queues: Any) -> Iterator[Case]:
    def on(group: Any, size: int) -> Work:
        tensor = torch.empty(size // 4)

        def work(count: int) -> None:
            tensor[-1] = 1
            dist.all_reduce(tensor, group=group)
            assert tensor[-1] == 2
            for _ in range(count - 1):
                dist.all_reduce(tensor, group=group)

        tensor.zero_()
        return work

    gloo = dist.new_group(backend="gloo")
    for size in [8, 4 << 10, 256 << 10, 4 << 20, 64 << 20]:
        yield Case(f"all_reduce, {size:,} B", on(None, size), on(gloo, size))


def later(_rank: int, _queues: Any) -> Iterator[Case]:
    """All-reduces that return before they are done."""

    def asynchronous(group: Any) -> Work:
        tensor = torch.zeros(1024)

        def work(count: int) -> None:
            for _ in range(count):
                dist.all_reduce(tensor, group=group, async_op=True).wait()

        return work

    def functional(group: Any) -> Work:
        tensor = torch.ones(1024)

        def work(count: int) -> None:
            for _ in range(count):
                total = funcol.wait_tensor(funcol.all_reduce(tensor, "sum", group))
            assert total[-1] == 2

        return work

    groups = dist.group.WORLD, dist.new_group(backend="gloo")
    yield Case("all_reduce, 4,096 B, async_op", *map(asynchronous, groups))
    yield Case("all_reduce, 4,096 B, functional", *map(functional, groups))


def mlp() -> Any:
    """10.5 M parameters."""
    widths = [1024, 2048, 2048, 2048, 10]
    layers = [layer for pair in pairwise(widths) for layer in (torch.nn.Linear(*pair), torch.nn.ReLU())]
    return torch.nn.Sequential(*layers[:-1])


def training(model: Any) -> Work:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    inputs, labels = torch.randn(32, 1024), torch.randint(10, (32,))

    def work(count: int) -> None:
        for _ in range(count):
            optimizer.zero_grad()
            torch.autograd.backward(torch.nn.functional.cross_entropy(model(inputs), labels))
            optimizer.step()

    return work


def ddp(_rank: int, _queues: Any) -> Iterator[Case]:
    def on(group: Any) -> Work:
        return training(torch.nn.parallel.DistributedDataParallel(mlp(), process_group=group))

    yield Case("a DDP step", on(None), on(dist.new_group(backend="gloo")))


def meshes() -> list[Any]:
    """DTensor caches its plans by mesh. Without names the two would be equal, and both would use the first
    group."""
    groups = {"ours": dist.group.WORLD, "peer": dist.new_group(backend="gloo")}
    return [DeviceMesh.from_group(group, "cpu", mesh_dim_names=(name,)) for name, group in groups.items()]


def fsdp(_rank: int, _queues: Any) -> Iterator[Case]:
    def on(mesh: Any) -> Work:
        model = mlp()
        for layer in [*model[::2], model]:
            fully_shard(layer, mesh=mesh)
        return training(model)

    yield Case("an FSDP2 step", *map(on, meshes()))


def decoding(_rank: int, _queues: Any) -> Iterator[Case]:
    """One token through four transformer blocks of 7.1 M parameters in all, each with 64 cached tokens."""
    width, head = 384, 64

    def on(mesh: Any) -> Work:
        shapes = {name: (width, width) for name in ("query", "key", "value", "out")}
        shapes |= {"up": (width, 4 * width), "down": (4 * width, width)}
        plan = {name: RowwiseParallel() if name in ("out", "down") else ColwiseParallel() for name in shapes}
        blocks = [
            torch.nn.ModuleDict({name: torch.nn.Linear(*shape, bias=False) for name, shape in shapes.items()})
            for _ in range(4)
        ]
        blocks = [parallelize_module(block, mesh, plan) for block in blocks]
        token, cache = torch.randn(1, width), torch.randn(width // head // 2, 64, head)

        def through(block: Any, state: Any) -> Any:
            normal = torch.layer_norm(state, [width])
            query, key, value = (block[name](normal).view(-1, 1, head) for name in ("query", "key", "value"))
            keys, values = torch.cat([cache, key], 1), torch.cat([cache, value], 1)
            state = state + block.out(
                torch.nn.functional.scaled_dot_product_attention(query, keys, values).view(1, -1)
            )
            return state + block.down(block.up(torch.layer_norm(state, [width])).relu())

        def work(count: int) -> None:
            with torch.no_grad():
                for _ in range(count):
                    state = token
                    for block in blocks:
                        state = through(block, state)

        return work

    yield Case("a tensor-parallel decoding step", *map(on, meshes()))


SUITES = {suite.__name__: suite for suite in [messages, queues, all_reduce, later, ddp, fsdp, decoding]}


def timed(work: Work, count: int) -> float:
    """The seconds for each operation, until both ranks are done."""
    dist.barrier()
    started = time.perf_counter()
    work(count)
    seconds = torch.tensor([time.perf_counter() - started])
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return float(seconds) / count


def calibrated(work: Work) -> int:
    count = 2
    while (seconds := timed(work, count)) * count < PASS_S / 2:
        count *= 2
    return max(3, round(PASS_S / seconds))


def play(rank: int, store: str, pairs: Any, args: argparse.Namespace) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("ringshard", init_method=store, rank=rank, world_size=2)
    for name in args.only.split(","):
        ratios = []
        for case in SUITES[name](rank, pairs):
            contestants = [(work, calibrated(work)) for work in (case.ours, case.peer)]
            passes = [[timed(*contestant) for contestant in contestants] for _ in range(args.passes)]
            ours, peer = (1e6 * statistics.median(times) for times in zip(*passes, strict=True))
            ratios.append(peer / ours)
            if rank == 0:
                print(
                    f"{case.name:38}{ours:12,.2f}{peer:12,.2f}{peer / ours:9.2f}x  {floor_ns()} ns",
                    flush=True,
                )
        if rank == 0 and name == "all_reduce":
            print(f"{'all_reduce, geometric mean':62}{statistics.geometric_mean(ratios):9.2f}x", flush=True)
    dist.destroy_process_group()


def floor_ns() -> int:
    """The round trip of one cache line, which says how far apart the cores are just now."""
    probe = [sys.executable, "-m", "ringshard", *PROBE.split()]
    return int(json.loads(subprocess.check_output(probe, stderr=subprocess.DEVNULL))["results"][0]["p50_ns"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default=",".join(SUITES), help="some of %(default)s")
    parser.add_argument("--passes", type=int, default=7)
    parser.add_argument("--busy", action="store_true", help="run a shell loop on each core meanwhile")
    args, context = parser.parse_args(), multiprocessing.get_context("spawn")
    pairs = [(ringshard.Queue[Any](size), context.Queue(size)) for size in (0, 4)]
    print(f"{'microseconds for each':38}{'ringshard':>12}{'peer':>12}{'ratio':>10}  floor", flush=True)
    with tempfile.TemporaryDirectory() as folder, busy_loops(os.sched_getaffinity(0) if args.busy else []):
        torch.multiprocessing.spawn(play, (f"file://{folder}/store", pairs, args), nprocs=2)


if __name__ == "__main__":
    main()
