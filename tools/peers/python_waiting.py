"""What waiting costs in crowds: many ranks, many idle getters, and many channels in one event loop."""

import asyncio
import contextlib
import multiprocessing
import statistics
import time
from collections.abc import Callable
from queue import Empty
from typing import Any

import ringshard
from ringshard import channel

PASSES = 5
FORK = multiprocessing.get_context("fork")


def in_processes(count: int, work: Callable[[int], float], meanwhile: Callable[[], None]) -> list[float]:
    """What `work` returns in each process, given its index."""
    results = FORK.RawArray("d", count)
    processes = [
        FORK.Process(target=lambda index=index: results.__setitem__(index, work(index)), daemon=True)
        for index in range(count)
    ]
    for process in processes:
        process.start()
    meanwhile()
    for process in processes:
        process.join()
        assert process.exitcode == 0
    return list(results)


def joining(size: int) -> float:
    """Seconds from when all processes exist until the last has joined."""
    begin = time.monotonic() + 0.01 * size

    def work(_rank: int) -> float:
        time.sleep(begin - time.monotonic())
        with ringshard.Group("joining", size) as group:
            seconds = time.monotonic() - begin
            group.barrier()
        return seconds

    return max(in_processes(size, work, lambda: None))


def waiting(size: int) -> float:
    """The CPU seconds of all ranks, while they wait 2 s for one."""

    def work(rank: int) -> float:
        with ringshard.Group("waiting", size, rank=rank) as group:
            group.barrier()
            before = time.process_time()
            time.sleep(2 if rank == 0 else 0)
            group.barrier()
            return time.process_time() - before

    return sum(in_processes(size, work, lambda: None))


def item(queue: Any, getters: int = 64, items: int = 2000) -> float:
    """The CPU microseconds of all processes for each item, at one a millisecond."""
    putting: list[float] = []

    def get(_index: int) -> float:
        with contextlib.suppress(Empty):
            queue.get(timeout=0.01)
        before = time.process_time()
        while queue.get() is not None:
            pass
        return time.process_time() - before

    def put() -> None:
        time.sleep(1)
        before = time.process_time()
        for number in range(items):
            queue.put(number)
            time.sleep(0.001)
        for _ in range(getters):
            queue.put(None)
        putting.append(time.process_time() - before)

    return 1e6 * (sum(in_processes(getters, get, put)) + putting[0]) / items


def idle_loop(channels: int) -> float:
    """The percentage of a core that a process uses while its loop waits on them all."""
    queues = [channel.Queue(f"idle-{index}", capacity=4096, max_senders=1) for index in range(channels)]
    attached, done = FORK.Event(), FORK.Event()
    shares: list[float] = []

    def hold(_index: int) -> float:
        senders = [queue.sender() for queue in queues]
        attached.set()
        done.wait()
        for sender in senders:
            sender.close()
        return 0

    async def wait() -> None:
        attached.wait()
        tasks = [asyncio.ensure_future(queue.receiver().recv_async()) for queue in queues]
        await asyncio.wait(tasks, timeout=1)
        before = time.process_time()
        await asyncio.sleep(4)
        shares.append(100 * (time.process_time() - before) / 4)
        done.set()
        await asyncio.gather(*tasks, return_exceptions=True)

    in_processes(1, hold, lambda: asyncio.run(wait()))
    return shares[0]


def main() -> None:
    cases: dict[str, Callable[[], float]] = {
        "256 ranks join, s": lambda: joining(256),
        "128 ranks wait 2 s, s of CPU": lambda: waiting(128),
        "an item with 64 idle getters, us of CPU": lambda: item(ringshard.Queue()),
        "the same on multiprocessing.Queue": lambda: item(FORK.Queue()),
        "1,000 idle channels in asyncio, % of a core": lambda: idle_loop(1000),
    }
    passes = [[case() for case in cases.values()] for _ in range(PASSES)]
    print(f"{'':46}{'median':>9}{'least':>9}{'most':>9}")
    for name, values in zip(cases, zip(*passes, strict=True), strict=True):
        print(f"{name:46}{statistics.median(values):9.3f}{min(values):9.3f}{max(values):9.3f}")


if __name__ == "__main__":
    main()
