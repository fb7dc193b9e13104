"""What the processes of `soak.py` do: a part for each feature, which checks its own results."""

import hashlib
import itertools
import multiprocessing
import os
import pty
import signal
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import ringshard
from ringshard import channel
from ringshard.recording import Recorder, Recording

COMMAND = [sys.executable, "-m", "ringshard"]
FORK = multiprocessing.get_context("fork")
# Between two messages of one sender, so that the parts share the cores.
PACE_S = 0.002
MOST_MESSAGES = 1 << 22
OPTIONS: dict[str, Any] = {"capacity": 1 << 16, "keep_open": True}


def shared(*shape: int, dtype: str = "i8") -> Any:
    """Zeros that all processes share, and that outlive any kill."""
    memory = FORK.RawArray("b", int(np.prod(shape)) * np.dtype(dtype).itemsize)
    return np.frombuffer(memory, dtype).reshape(shape)


def compose(sender: int, number: int) -> Any:
    message = np.arange(2 + number * 7919 % 600) * number + sender
    message[:2] = sender, number
    return message


def label(message: Any) -> tuple[int, int]:
    sender, number = map(int, message[:2])
    assert np.array_equal(message, compose(sender, number)), f"torn: {message}"
    return sender, number


def despite_deaths(call: Callable[[], Any]) -> Any:
    while True:
        with suppress(ringshard.PeerDied):
            return call()
        time.sleep(PACE_S)


class Part:
    """Its roles are methods that run for ever. Each process gets an index, and its successor the same."""

    roles: tuple[tuple[str, int], ...]

    def __init__(self) -> None:
        self.sent, self.seen = shared(2), shared(2, MOST_MESSAGES, dtype="u1")
        self.progress, self.is_ending = shared(1), shared(1)

    def numbers(self, sender: int) -> Iterator[int]:
        """A successor sends the number in hand again, so each kill may repeat one message."""
        while True:
            time.sleep(PACE_S)
            if not self.is_ending[0]:
                yield int(self.sent[sender])
                self.sent[sender] += 1

    def note(self, message: Any) -> None:
        self.seen[label(message)] = 1
        self.progress += 1

    def lost(self) -> int:
        return sum(int(sent - seen[:sent].sum()) for sent, seen in zip(self.sent, self.seen, strict=True))

    def allowance(self, _kills: Counter[str]) -> int:
        return 0


class Queue(Part):
    roles = (("send", 2), ("receive", 1))
    kind: Any = channel.Queue

    def send(self, index: int) -> None:
        sender = self.kind(type(self).__name__, **OPTIONS).sender()
        for number in self.numbers(index):
            despite_deaths(lambda: sender.send(compose(index, number)))  # noqa: B023

    def receive(self, _index: int) -> None:
        receiver = self.kind("Queue", **OPTIONS).receiver()
        while True:
            self.note(despite_deaths(lambda: receiver.recv(copy=False)))


class WorkQueue(Queue):
    roles = (("send", 2), ("receive", 2))
    kind = channel.WorkQueue

    def receive(self, _index: int) -> None:
        receiver = self.kind("WorkQueue", **OPTIONS).receiver()
        while True:
            with despite_deaths(receiver.recv) as message:
                self.note(message)


class Broadcast(Part):
    roles = (("receive", 3), ("send", 1))
    # The receiver that must see every message.
    first = shared(1)

    def send(self, index: int) -> None:
        sender = channel.Broadcast("Broadcast", **OPTIONS).sender()
        while not any(peer.pid == self.first[0] for peer in sender.peers()):
            time.sleep(PACE_S)
        for number in self.numbers(index):
            sender.send(compose(index, number))

    def receive(self, index: int) -> None:
        receiver = channel.Broadcast("Broadcast", **OPTIONS).receiver(lossy=index == 2)
        if index == 0:
            self.first[0] = os.getpid()
        while True:
            (label if index else self.note)(despite_deaths(receiver.recv))


class Service(Part):
    roles = (("call", 2), ("serve", 1))

    def call(self, index: int) -> None:
        client = channel.Service("Service", **OPTIONS).client()
        for number in self.numbers(index):
            while True:
                # A server that is killed between receiving and replying leaves the call to be repeated.
                with suppress(ringshard.PeerDied, TimeoutError):
                    reply = client.call(compose(index, number), 1)
                    break
            assert label(-reply) == (index, number)
            self.note(-reply)

    def serve(self, _index: int) -> None:
        server = channel.Service("Service", **OPTIONS).server()
        while True:
            caller, request = despite_deaths(server.recv)
            server.reply(caller, -request)


class Spool(Part):
    roles = (("put", 2), ("get", 2))

    def __init__(self) -> None:
        super().__init__()
        self.queue: ringshard.Queue[Any] = ringshard.Queue(100)

    def put(self, index: int) -> None:
        for number in self.numbers(index):
            self.queue.put(compose(index, number))

    def get(self, _index: int) -> None:
        while True:
            self.note(self.queue.get())

    def allowance(self, kills: Counter[str]) -> int:
        """A process that is killed loses the item that it has just got."""
        return kills[f"{type(self).__name__}.get"]


class Pool(Spool):
    def put(self, index: int) -> None:
        pool = ringshard.Pool("Pool")
        for number in self.numbers(index):
            message = compose(index, number)
            buffer = pool.alloc(message.shape, message.dtype)
            buffer[:] = message
            self.queue.put(pool.give(buffer))

    def get(self, _index: int) -> None:
        pool = ringshard.Pool("Pool")
        while True:
            self.note(pool.take(self.queue.get()))


class Loader(Part):
    """Its workers are killed, and every epoch must be whole and in order."""

    roles = (("train", 1),)

    def __len__(self) -> int:
        return 64

    def __getitem__(self, index: int) -> Any:
        time.sleep(PACE_S)
        return np.full(5000, index)

    def train(self, _index: int) -> None:
        from ringshard.torch import DataLoader

        warnings.simplefilter("ignore")
        dataset: Any = self
        loader: Any = DataLoader(dataset, batch_size=4, num_workers=2, persistent_workers=True)
        while True:
            assert (np.concatenate(list(loader)) == np.arange(len(self))[:, None]).all(), "a wrong epoch"
            self.progress += 1


class Recorded(Part):
    """A recording may lack a message only where it says so."""

    roles = (("read", 1), ("record", 1), ("send", 1))

    def __init__(self) -> None:
        super().__init__()
        self.folder, self.ticks = tempfile.mkdtemp(), channel.Broadcast("Recorded", **OPTIONS)

    def send(self, index: int) -> None:
        sender = self.ticks.sender()
        for number in self.numbers(index):
            sender.send(compose(index, number).tobytes())

    def record(self, _index: int) -> None:
        with Recorder(self.ticks, self.folder, max_bytes=256 << 20) as recorder:
            recorder.wait()

    def read(self, _index: int) -> None:
        start = 0
        while True:
            time.sleep(1)
            with warnings.catch_warnings(record=True) as faults, suppress(FileNotFoundError):
                warnings.simplefilter("always")
                read = list(Recording(self.folder).messages(start))
                numbers = [label(np.frombuffer(one.payload, "i8"))[1] for one in read]
                steps = np.diff(numbers)
                assert (steps >= 0).all() and (steps > 1).sum() <= len(faults), "a gap that is not stated"
                start = read[-1].sequence if read else start
                self.progress += len(steps)

    def lost(self) -> int:
        return 0


class Group(Part):
    """The survivors of a death regroup, go on a little, and then form a new group with the newcomer."""

    roles = (("rank", 3),)

    def rank(self, index: int) -> None:
        while True:
            setbacks = suppress(ringshard.PeerDied, ringshard.PeerLeft, ringshard.Busy, TimeoutError)
            with setbacks, ringshard.Group("Group", 3, rank=index, timeout=20) as group:
                self.reduce(group)
            time.sleep(PACE_S)

    def reduce(self, group: ringshard.Group) -> None:
        left = 10**9
        for step in itertools.count():
            values = np.full(3000, group.rank + 1.0)
            try:
                group.all_reduce(values)
            except (ringshard.PeerDied, ringshard.PeerLeft):
                group.regroup()
                left = 20
                continue
            assert (values == group.size * (group.size + 1) / 2).all(), f"a wrong sum at step {step}"
            self.progress += 1
            time.sleep(PACE_S)
            if (left := left - 1) == 0:
                return


class Table(Part):
    """Each worker adds one to a row of its own, so that the row counts its pushes."""

    roles = (("push", 2), ("serve", 1))
    is_keyed = False

    def __init__(self) -> None:
        super().__init__()
        self.pushing = shared(2)
        self.table = ringshard.Table.create(type(self).__name__, 32, 64, shards=2, keyed=self.is_keyed)

    def row(self, index: int) -> int:
        row = self.table.pull([16 * index])[0]
        assert (row == row[0]).all(), f"torn: {row}"
        return int(row[0])

    def push(self, index: int) -> None:
        def flush() -> bool:
            with suppress(ringshard.PeerDied, ringshard.Closed):
                self.table.flush()
                return True
            time.sleep(PACE_S)
            return False

        warnings.filterwarnings("ignore", "nobody serves")
        for number in self.numbers(index):
            if self.pushing[index] == number + 1:
                self.settle()
            if self.row(index) == number:
                self.pushing[index] = number + 1
                self.table.push([16 * index], np.ones((1, 64)), "add")
            while not flush():
                pass
            assert self.row(index) == number + 1, f"row {self.row(index)} after {number + 1} pushes"
            self.note(compose(index, number))

    def settle(self) -> None:
        """Waits until a predecessor's push, if it was sent, is applied, as saving a checkpoint does."""
        while True:
            with suppress(ringshard.Invalid, ringshard.Busy, TimeoutError):
                return self.table.save(os.devnull)
            time.sleep(PACE_S)

    def serve(self, _index: int) -> None:
        while True:
            with suppress(ringshard.Busy):
                self.table.serve()
                signal.pause()


class Keyed(Table):
    is_keyed = True


class Training(Part):
    """Every run, however often it is resumed, must end with the bytes of one that was left alone."""

    roles = (("train", 1),)

    def __init__(self) -> None:
        super().__init__()
        self.folder = Path(tempfile.mkdtemp())
        words = np.random.default_rng(1).zipf(1.3, (60_000, 10)) % 3000
        (self.folder / "corpus").write_text("\n".join(" ".join(map(str, line)) for line in words))
        self.expected = self.run()

    def run(self) -> bytes:
        options = "train corpus -o vectors.bin --dim 32 --shards 1 --workers 2 --checkpoint run --resume"
        while (
            done := subprocess.run([*COMMAND, *options.split()], cwd=self.folder, capture_output=True)
        ).returncode:
            assert done.returncode < 0, done.stderr
        (self.folder / "run/checkpoint.safetensors").unlink()
        return hashlib.sha256((self.folder / "vectors.bin").read_bytes()).digest()

    def train(self, _index: int) -> None:
        while not self.is_ending[0]:
            assert self.run() == self.expected, "other vectors"
            self.progress += 1
        signal.pause()


class Tools(Part):
    roles = (("gc", 1), ("top", 1))

    def gc(self, _index: int) -> None:
        while True:
            subprocess.run([*COMMAND, "gc"], capture_output=True)
            self.progress += 1
            time.sleep(1)

    def top(self, _index: int) -> None:
        ours, theirs = pty.openpty()
        threading.Thread(target=lambda: all(iter(lambda: os.read(ours, 1 << 16), b"")), daemon=True).start()
        subprocess.run(["stty", "rows", "50", "cols", "150"], stdin=theirs, check=True)
        subprocess.run([*COMMAND, "top"], stdin=theirs, stdout=theirs)
        raise AssertionError("top has ended")


CHANNELS = [Queue, WorkQueue, Broadcast, Service, Recorded, Spool, Pool]
PARTS: list[type[Part]] = [*CHANNELS, Loader, Group, Table, Keyed, Training, Tools]
