"""One version writes each kind of segment and file, and another checks the contents.

`write` leaves in the segment folder and the current one what outlives a process, and `read` checks that.
`host | visit` covers what lasts only as long as its peers. The host runs under a lease of `gpus:1`.

usage: formats.py write|read|host|visit
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import ringshard
from ringshard import Group, Optimizer, Table, channel
from ringshard.word2vec import Vectors

SEGMENTS = Path(os.environ["RINGSHARD_DIR"])
MESSAGES: list[bytes | np.ndarray] = [
    b"bytes",
    np.arange(3.0),
    np.arange(6, dtype=np.int16).reshape(2, 3),
    np.array([(1, 2.5)], "u1,f8"),
]
OPTIMIZERS = {
    "sgd": Optimizer.sgd(0.5, momentum=0.5),
    "adagrad": Optimizer.adagrad(0.5),
    "row-adagrad": Optimizer.row_adagrad(0.5),
    "adam": Optimizer.adam(0.5),
}
TRAIN = "ringshard train corpus.txt --dim 4 --sample 0 --epochs 2 --checkpoint run --resume --json -o"
VECTOR_FILES = ["vectors.txt", "vectors.bin", "vectors.safetensors"]
# More than a sender's memory holds, so that it goes to a spill file.
SPILLED_BYTES = 130 << 20


def run(line: str) -> str:
    done = subprocess.run(line.split(), capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, f"`{line}` ended with {done.returncode}: {done.stderr}"
    return done.stdout


def expect(found: object, wanted: object) -> None:
    assert repr(found) == repr(wanted), f"found {found!r}, and not {wanted!r}"


def push_second_gradient(table: Table) -> None:
    """Its effect depends on the optimizer's state after the first."""
    table.push([3], [[-3.0, 0.5]])


def write() -> None:
    for kind, name in [(channel.Queue, "queue"), (channel.WorkQueue, "work-queue")]:
        with kind(name).sender() as sender:
            for message in MESSAGES:
                sender.send(message)
    with channel.WorkQueue("work-queue").receiver() as receiver:
        receiver.recv().ack()

    for name, optimizer in OPTIMIZERS.items():
        with Table.create(name, 4, 2, optimizer=optimizer, init=1.0, shards=2, persistent=True) as table:
            with table.serve():
                table.push([0, 3], [[1.0, 2.0], [3.0, 4.0]])
                table.save(f"{name}.safetensors")
            np.save(f"{name}-before.npy", table.pull(range(4)))
        with Table(name) as table:
            # No shard runs, so this waits in its lane.
            push_second_gradient(table)
        with Table.load("copy", f"{name}.safetensors") as table, table.serve():
            push_second_gradient(table)
            table.flush()
            np.save(f"{name}-after.npy", table.pull(range(4)))
    run("tables write")

    run("ringshard resources set gpus:4")
    Path("corpus.txt").write_text("the cat sat\nthe dog sat\n" * 20)
    for name in VECTOR_FILES:
        run(f"{TRAIN} {name}")


def read() -> None:
    with channel.Queue("queue").receiver() as receiver:
        expect(list(receiver), MESSAGES)
    with channel.WorkQueue("work-queue").receiver() as tasks:
        for message in MESSAGES[1:]:
            with tasks.recv(0) as found:
                expect(found, message)

    for name, optimizer in OPTIMIZERS.items():
        with Table(name) as stored, Table.load("copy", f"{name}.safetensors") as loaded:
            push_second_gradient(loaded)
            for table in stored, loaded:
                assert table.optimizer == optimizer
                np.testing.assert_array_equal(table.pull(range(4)), np.load(f"{name}-before.npy"))
                table.serve().stop()
                np.testing.assert_allclose(table.pull(range(4)), np.load(f"{name}-after.npy"), atol=1e-6)
    run("tables read")

    checkpoint = Path("run/checkpoint.safetensors")
    written = checkpoint.stat().st_mtime_ns
    run(f"{TRAIN} resumed.bin")
    assert checkpoint.stat().st_mtime_ns == written, "the run started again, and did not resume"
    rows = [line.split() for line in Path("vectors.txt").read_text().splitlines()[1:]]
    for name in [*VECTOR_FILES, "resumed.bin"]:
        vectors = Vectors.load(name)
        expect(vectors.words, [row[0] for row in rows])
        np.testing.assert_array_equal(vectors.array, np.array([row[1:] for row in rows], np.float32))


def meet(rank: int) -> None:
    """Both ranks' part in a group, with data in ordinary memory and in a buffer."""
    with Group("group", 2, rank=rank, id=f"id-{rank}") as group:
        expect(group.ids, ["id-0", "id-1"])
        for array in np.empty(3, np.float32), np.empty(100_000, np.float32), group.alloc(100_000):
            array[:] = np.arange(len(array)) * (rank + 1)
            group.all_reduce(array)
            np.testing.assert_array_equal(array, np.arange(len(array)) * 3)
        expect(group.all_gather([rank]).tolist(), [[0], [1]])
        received = np.zeros(1, np.int64)
        group.send_recv([rank + 7], 1 - rank, received, 1 - rank)
        expect(received.tolist(), [8 - rank])
        expect(group.regroup().lost, [])
        group.barrier()


def host() -> None:
    with (
        ringshard.JoinableQueue[object]() as spool,
        channel.Broadcast("broadcast").sender() as sender,
        channel.Service("service").server() as server,
        Table.create("served", 2, 2) as table,
        table.serve(),
    ):
        for item in [{"messages": MESSAGES}, np.full(SPILLED_BYTES, 7, np.uint8)]:
            spool.put(item)
        print("ready", flush=True)
        sender.wait_for_receivers(2)
        for message in MESSAGES:
            sender.send(message)
        caller, request = server.recv()
        server.reply(caller, request[::-1])
        spool.join()
        meet(1)
        expect(table.pull([1]).tolist(), [[5.0, 6.0]])


def visit() -> None:
    # Nothing public opens a spool by name. Only today's code comes here, so this may follow the internals.
    from ringshard._queue import _reopen

    expect(input(), "ready")
    holders = json.loads(run("ringshard resources --json"))["holders"]
    assert "gpus:1" in [holder["resources"] for holder in holders], holders
    run("ringshard run -n 1 --resources gpus:3 -- true")

    broadcast = channel.Broadcast("broadcast")
    with broadcast.receiver() as lossless, broadcast.receiver(lossy=True) as lossy:
        for receiver in lossless, lossy:
            expect([receiver.recv() for _ in MESSAGES], MESSAGES)
    with channel.Service("service").client() as client:
        expect(client.call(b"abc"), b"cba")
    with Table("served") as table:
        table.push([1], [[5.0, 6.0]], "assign")
        table.flush()

    assert list(SEGMENTS.glob(".*/spill/*")), "the spool has no spill file"
    [path] = SEGMENTS.glob("python-queue.*")
    spool: ringshard.Queue[object] = _reopen(ringshard.JoinableQueue, SEGMENTS, path.name, None)
    with spool:
        assert isinstance(spool, ringshard.JoinableQueue)
        expect(spool.get(), {"messages": MESSAGES})
        assert np.array_equal(np.asarray(spool.get()), np.full(SPILLED_BYTES, 7, np.uint8))
        spool.task_done()
        spool.task_done()
    # The release must create the group, since it refuses newer versions. Rank 0 creates the buffers.
    while not (SEGMENTS / "group").exists():
        time.sleep(0.01)
    meet(0)


if __name__ == "__main__":
    {"write": write, "read": read, "host": host, "visit": visit}[sys.argv[1]]()
