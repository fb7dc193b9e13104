"""P2: while a call blocks, other threads run, and Ctrl-C ends it."""

import json
import os
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest
import ringshard
from conftest import start, until
from ringshard import channel


def interrupt(call):
    # The timer's thread could not run if the call kept the GIL.
    timer = threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGINT])
    with pytest.raises(KeyboardInterrupt):
        timer.start()
        call()
    timer.join()


def inspect(name):
    return json.loads(subprocess.check_output([sys.executable, "-m", "ringshard", "inspect", name, "--json"]))


@pytest.fixture(autouse=True)
def ctrl_c():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def test_queue():
    q = ringshard.JoinableQueue(1)
    interrupt(q.get)
    q.put(1)
    interrupt(lambda: q.put(2))
    interrupt(q.join)
    assert q.get() == 1 and q.empty()


@pytest.mark.parametrize("wait", ["adaptive", "spin"])
def test_channels(wait):
    queue = channel.Queue("q", capacity=4096, wait=wait)
    sender, receiver = queue.sender(), queue.receiver()
    interrupt(receiver.recv)
    sender.send(bytes(3000))
    interrupt(lambda: sender.send(bytes(3000)))
    interrupt(lambda: sender.claim(3000, "u1"))
    assert receiver.recv() == bytes(3000)
    interrupt(channel.WorkQueue("w").receiver().recv)
    interrupt(channel.Broadcast("b").sender().wait_for_receivers)
    interrupt(lambda: channel.Service("s").client().call(b""))
    interrupt(channel.Service("t").server().recv)


def test_a_handler_that_returns_lets_the_wait_go_on():
    q = ringshard.Queue()
    signal.signal(signal.SIGINT, lambda *_: q.put("from the handler"))
    threading.Timer(0.05, os.kill, [os.getpid(), signal.SIGINT]).start()
    assert q.get() == "from the handler"


def test_group():
    interrupt(lambda: ringshard.Group("alone", 2))
    start(lambda: (ringshard.Group("g", 2), signal.pause()))
    group = ringshard.Group("g", 2)
    interrupt(lambda: group.all_reduce(np.ones(3)))


def test_table_and_trainer(segments):
    with ringshard.Table.create("t", 10, 2) as table:
        table.push([1], [[1, 1]])
        interrupt(table.flush)
    interrupt(lambda: ringshard.word2vec.train([list("abcdefgh") * 100] * 10, epochs=1_000_000, lr=1e-6))
    assert os.listdir(segments) == []


def test_waiting_for_another_saver(tmp_path):
    with ringshard.Table.create("t", 10, 2) as table, table.serve():
        table.push([1], [[1, 1]])
        table.flush()
        peers = lambda: {peer["role"]: peer["pid"] for peer in inspect("t")["peers"]}  # noqa: E731
        shard = peers()["shard"]
        os.kill(shard, signal.SIGSTOP)
        try:
            # The first saver waits for the stopped shard, and so keeps its slot.
            table.push([1], [[1, 1]])
            first = start(lambda: table.save(tmp_path / "first.safetensors"))
            until(lambda: "saver" in peers())
            interrupt(lambda: table.save(tmp_path / "second.safetensors"))
            assert peers()["saver"] == first.pid
        finally:
            os.kill(shard, signal.SIGCONT)
        first.join()
        assert os.path.exists(tmp_path / "first.safetensors")
        assert not os.path.exists(tmp_path / "second.safetensors")
