"""P2: while a call blocks, other threads run, and Ctrl-C ends it."""

import os
import signal
import threading

import numpy as np
import pytest
import ringshard
from conftest import start
from ringshard import channel


def interrupt(call):
    # The timer's thread could not run if the call kept the GIL.
    timer = threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGINT])
    with pytest.raises(KeyboardInterrupt):
        timer.start()
        call()
    timer.join()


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
