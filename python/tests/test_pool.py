import errno
import os
import pickle

import numpy as np
import pytest
import ringshard
from conftest import METHODS, finish, start
from ringshard import Pool, SharedList, channel


def produce(pool, queue):
    for value in range(3):
        frame = pool.alloc((300, 200), np.float32)
        frame[...] = value
        queue.put(pool.give(frame))


@pytest.mark.parametrize("method", METHODS)
def test_a_given_array_outlives_its_sender_and_is_taken_once(method):
    with Pool("frames") as pool, ringshard.Queue() as queue:
        finish(start(produce, pool, queue, method=method))
        handles = [queue.get() for _ in range(3)]
        frames = [pool.take(handle) for handle in handles]
        pytest.raises(ringshard.Invalid, pool.take, handles[0]).match("taken already")
    assert [(frame.shape, frame.mean(), frame.flags.writeable) for frame in frames] == [
        ((300, 200), value, True) for value in range(3)
    ]


def test_a_buffer_is_reused_once_its_last_view_has_gone(segments):
    with Pool("p", limit=1 << 20) as pool:
        array = pool.alloc(1 << 20)
        address, view = array.ctypes.data, array[5:]
        del array
        assert pytest.raises(OSError, pool.alloc, 1).value.errno == errno.ENOSPC
        for wrong in (view, np.zeros(4)):
            pytest.raises(ringshard.Invalid, pool.give, wrong)
        del view, wrong
        assert pool.alloc(1 << 20).ctypes.data == address
    assert os.listdir(segments) == []


def test_the_limit_holds_where_holes_count_as_pages(segments):
    with Pool("p", limit=1 << 20) as pool, open(segments / "p", "r+b") as file:
        pool.alloc(300 << 10), pool.alloc(600 << 10)
        os.posix_fallocate(file.fileno(), 0, os.fstat(file.fileno()).st_size)
        with pool.alloc(400 << 10).data:
            pytest.raises(OSError, pool.alloc, 700 << 10).match("1000.0 KiB of its limit")


def test_only_a_queue_carries_buffers():
    with Pool("p") as pool, channel.Queue("q").sender() as sender, channel.Queue("q").receiver() as receiver:
        array = pool.alloc(4)
        array[:] = 7
        pytest.raises(ringshard.Invalid, pool.send, channel.Broadcast("b").sender(), array).match(
            "drop or repeat"
        )
        pytest.raises(ringshard.Invalid, Pool("p").give, array).match("another Pool")
        pool.alloc(4).fill(9)
        pool.send(sender, array)
        pytest.raises(ringshard.Invalid, pool.send, sender, array)
        pytest.raises(ringshard.Invalid, receiver.skip_to_latest)
        assert pool.recv(receiver).tolist() == [7] * 4
        pytest.raises(ringshard.Empty, pool.recv, receiver, 0)


RECORDS = [None, "", b"x" * 3_000_000, {"a": [1, 2.5]}, *range(1000)]


def read(records):
    assert list(records) == RECORDS


@pytest.mark.parametrize("method", METHODS)
def test_a_shared_list_is_a_sequence_that_pickles_as_its_name(method, segments):
    with SharedList(iter(RECORDS)) as records:
        assert len(pickle.dumps(records)) < 300
        finish(start(read, records, method=method))
        assert (len(records), records[-1], records[np.int64(3)], records[9:3:-2]) == (
            1004,
            999,
            RECORDS[3],
            RECORDS[9:3:-2],
        )
        for index in (1004, -1005):
            pytest.raises(IndexError, records.__getitem__, index)
    pytest.raises(ringshard.Invalid, len, records)
    assert os.listdir(segments) == []


def test_a_named_list_is_made_once_and_never_half(segments):
    pytest.raises(ZeroDivisionError, SharedList, (1 // number for number in (1, 0)), name="l")
    pytest.raises(FileNotFoundError, SharedList.open, "l")
    with SharedList([1, 2], name="l"), SharedList([]) as empty:
        assert list(SharedList((1 // 0 for _ in "x"), name="l")) == list(SharedList.open("l")) == [1, 2]
        assert list(empty) == []
