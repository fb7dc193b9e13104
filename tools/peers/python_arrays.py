"""Receiving in Python: records in batches, and a camera's frames in place against copies."""

import multiprocessing
import statistics
import time
from collections.abc import Callable

import numpy as np
from ringshard import channel

PASSES = 9
RECORD = np.dtype([("id", "u8"), ("price", "f8"), ("size", "f8"), ("time_ns", "u8")])
RECORDS = 1_000_000


def send_records(queue: channel.Queue) -> None:
    with queue.sender() as sender:
        records = np.zeros(RECORDS, RECORD)
        records["id"] = np.arange(RECORDS)
        for index in range(RECORDS):
            sender.send(records[index : index + 1])


def records_per_s() -> float:
    """Each is a message. Python sends too slowly to keep up, so another process has filled the ring."""
    queue = channel.Queue("records", types={1: RECORD}, capacity=64 << 20)
    with channel.Queue("records").receiver() as receiver:
        sender = multiprocessing.get_context("fork").Process(target=send_records, args=(queue,))
        sender.start()
        sender.join()
        started, count, total = time.perf_counter(), 0, 0
        while count < RECORDS:
            batch = receiver.recv_batch()
            count, total = count + len(batch), total + int(batch["id"].sum())
        assert total == RECORDS * (RECORDS - 1) // 2
        return RECORDS / (time.perf_counter() - started)


def frames(size: int) -> None:
    queue = channel.Queue("frames", capacity=64 << 20)
    times: dict[str, list[float]] = {}

    def timed(name: str, work: Callable[[], object]) -> None:
        started = time.perf_counter()
        work()
        times.setdefault(name, []).append(time.perf_counter() - started)

    def claim() -> None:
        with sender.claim(size, "u1") as claimed:
            claimed.fill(7)

    def send() -> None:
        frame.fill(7)
        sender.send(frame)

    def read(copy: bool) -> None:
        array = receiver.recv(copy=copy)
        assert array.max() == 7

    frame = np.empty(size, "u1")
    with queue.sender() as sender, queue.receiver() as receiver:
        for _ in range(20 * PASSES):
            timed("fill and send", send)
            timed("read in place", lambda: read(False))
            timed("fill a claim", claim)
            timed("copy and read", lambda: read(True))
    print(
        f"{size:,} bytes:",
        ", ".join(f"{name} {1e6 * statistics.median(all):.0f} µs" for name, all in times.items()),
    )


if __name__ == "__main__":
    rates = sorted(records_per_s() / 1e6 for _ in range(PASSES))
    print(f"32-byte records: {statistics.median(rates):.0f} M/s, from {rates[0]:.0f} to {rates[-1]:.0f}")
    for size in (200_000, 1_000_000, 1_100_000, 6_000_000):
        frames(size)
