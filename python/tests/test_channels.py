import asyncio
import ctypes
import gc
import os
import pickle
import select
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import ringshard
from conftest import METHODS, PATIENCE, ROOT, finish, kill, run, script, start, until
from ringshard import channel

TICK = np.dtype([("id", "u8"), ("price", "f8")])
ARRAYS = [
    *(np.arange(5).astype(dtype) for dtype in "f2 f4 f8 i1 i2 i4 i8 u1 u2 u4 u8 ? c16 >i4 M8[s] U3".split()),  # noqa: SIM905
    np.arange(24.0).reshape(2, 3, 4).T[::2],
    np.arange(10)[::-3],
    np.array(3, np.int8),
    np.empty((0, 3)),
    np.empty(0),
    np.ones((2, 2), TICK),
    np.ones(3, np.dtype([("a", "u1"), ("b", "f8", 2)], align=True)),
]


def same(got, array):
    return (got.dtype, got.shape) == (array.dtype, array.shape) and np.array_equal(got, array)


@pytest.fixture
def ends():
    queue = channel.Queue("q", capacity=1 << 16)
    with queue.sender() as sender, queue.receiver() as receiver:
        yield sender, receiver


@pytest.mark.parametrize("copy", [True, False])
def test_bytes_and_arrays_arrive_as_they_were(ends, copy):
    sender, receiver = ends
    for message in [b"", b"abc", bytearray(b"de"), memoryview(b"fghi")[::2]]:
        sender.send(message)
        got = receiver.recv(copy=copy)
        assert got == message and type(got) is (bytes if copy else memoryview)
    for array in ARRAYS:
        sender.send(array)
        got = receiver.recv(copy=copy)
        assert same(got, array) and got.flags.writeable == copy and got.flags.aligned
        with sender.claim(array.shape, array.dtype) as claimed:
            claimed[...] = array
        assert same(receiver.recv(copy=copy), array)


def test_errors_have_fitting_types(ends, tmp_path):
    sender, receiver = ends
    for message in ["text", [1], np.array([None]), np.ma.array([1])]:
        pytest.raises(TypeError, sender.send, message)
    pytest.raises(ValueError, sender.send, bytes(1 << 16)).match("capacity of 131072")
    pytest.raises(ValueError, sender.send, b"", float("nan"))
    for shape in [-1, (1 << 40, 1 << 40), 1 << 50]:
        pytest.raises(ValueError, sender.claim, shape, "f4")
    pytest.raises(TypeError, sender.claim, 1, object)
    pytest.raises(ringshard.Empty, receiver.recv, 0)
    assert pytest.raises(TimeoutError, receiver.recv, 0.01).value.peer.pid == os.getpid()
    sender.send(bytes(40_000))
    pytest.raises(ringshard.Full, sender.send, bytes(40_000), 0)
    pytest.raises(TimeoutError, sender.send, bytes(40_000), 0.01)
    pytest.raises(ringshard.Busy, channel.Queue("q").receiver)
    pytest.raises(ringshard.Mismatch, channel.Broadcast("q").sender)
    pytest.raises(ValueError, channel.Queue("a/b").sender)
    (tmp_path / "file").write_text("not a segment")
    pytest.raises(ringshard.Corrupt, channel.Queue("file", dir=tmp_path).sender)
    pytest.raises(OSError, channel.Queue("q", dir=tmp_path / "file").sender)
    pytest.raises(ValueError, channel.Queue("r", types={1: [("a", "u1"), ("b", "u4")]}).sender).match(
        "padding"
    )
    sender.close()
    pytest.raises(ValueError, sender.send, b"").match("closed")
    assert list(receiver) == [bytes(40_000)]
    pytest.raises(EOFError, receiver.recv)


def test_a_malformed_array_is_an_error_and_is_dropped():
    heading = np.dtype([("dimensions", "u4"), ("dtype_bytes", "u4"), ("words", "u4", 30)])
    receiver = channel.Queue("q").receiver()
    with channel.Queue("q", types={0x7253_0030: heading}).sender() as forger:
        for dimensions, text, length in [(1, b"'|O'", 8), (1, b"'<f8'", 1 << 60), (99, b"", 0), (1, b"(", 1)]:
            words = np.frombuffer((length.to_bytes(8, "little") + text).ljust(120, b"\0"), "u4")
            forger.send(np.array((dimensions, len(text), words), heading))
            pytest.raises(ringshard.Corrupt, receiver.recv)
    assert list(receiver) == []


def test_p1_an_array_in_place_pins_its_record_and_outlives_everything(ends, segments):
    sender, receiver = ends
    sender.send(np.arange(1000))
    part = receiver.recv(copy=False)[500:]
    with pytest.raises(ringshard.Full, match="keeps 1"):
        for _ in range(100):
            sender.send(np.zeros(1000), 0)
            receiver.recv()
    sender.close()
    receiver.close()
    os.remove(segments / "q")
    gc.collect()
    assert same(part, np.arange(500, 1000))


def test_p1_p5_a_claimed_array_never_changes_and_cannot_change_its_message(ends):
    sender, receiver = ends
    kept = []
    for index in range(60):
        with sender.claim(500 + 37 * index, np.int64) as array:
            array[:] = index
            views = [array[1:], memoryview(array), array][index % 4 : index % 4 + 1]
        pytest.raises(ValueError, array.fill, -1)
        for view in views[: index % 4 < 2]:
            view[1] = -1
            assert same(receiver.recv(), np.full(500 + 37 * index, index))
            view[1] = index
        if index % 4 >= 2:
            receiver.recv()
        kept.append(array)
        sender.send(bytes(3000))
        receiver.recv()
    sender.close()
    with channel.Queue("q").sender() as successor:
        for _ in range(30):
            successor.send(bytes(5000))
            receiver.recv()
    assert all((array == index).all() for index, array in enumerate(kept))


def test_a_claim_that_raises_sends_nothing(ends):
    sender, receiver = ends
    with pytest.raises(RuntimeError, match="inside a claim"), sender.claim(3, "i4") as array:
        array[:] = 1
        sender.send(b"")
    sender.claim(3, "i4")
    sender.send(np.zeros(3, "i4"))
    assert not receiver.recv().any() and array.all()
    pytest.raises(ringshard.Empty, receiver.recv, 0)


def test_p4_a_million_arrays_under_256_descriptors(tmp_path):
    run(script(tmp_path, """
        import os, resource, numpy as np
        from ringshard import channel

        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        if not os.fork():
            with channel.Queue("q").sender() as sender:
                array = np.ones(2)
                for _ in range(1_000_000):
                    sender.send(array)
            os._exit(0)
        assert len(list(channel.Queue("q").receiver())) == 1_000_000
    """))  # fmt: skip


def test_a_death_names_the_peer_after_its_messages():
    receiver = channel.Queue("q").receiver()
    child = start(lambda: ((sender := channel.Queue("q").sender()), sender.send(b"last"), signal.pause()))
    until(lambda: receiver.peers())
    assert receiver.recv() == b"last"
    kill(child)
    error = pytest.raises(ringshard.PeerDied, receiver.recv).value
    assert (error.peer.pid, error.peer.role) == (child.pid, "sender") and str(child.pid) in str(error)


def send_and_keep(sender):
    globals()["kept"] = sender
    threading.Timer(0.05, sender.send, [b"child"]).start()


@pytest.mark.parametrize("method", METHODS)
def test_p3_a_child_attaches_again_and_exits_cleanly(ends, method, capfd):
    sender, receiver = ends
    finish(start(send_and_keep, sender, method=method))
    sender.send(b"parent")
    sender.close()
    assert sorted(receiver) == [b"child", b"parent"] and capfd.readouterr() == ("", "")


def test_a_pickled_end_keeps_its_folder(ends, monkeypatch, tmp_path):
    sender, receiver = ends
    monkeypatch.setenv("RINGSHARD_DIR", str(tmp_path / "other"))
    pickle.loads(pickle.dumps(sender)).send(b"here")
    assert receiver.recv(0) == b"here"


def test_broadcast():
    broadcast = channel.Broadcast("b", capacity=4096)
    with broadcast.receiver(lossy=True) as lossy, broadcast.sender() as sender:
        child = start(lambda: os._exit([int(one[0]) for one in broadcast.receiver()] != list(range(500))))
        sender.wait_for_receivers(2, PATIENCE)
        for index in range(500):
            sender.send(np.array([index]))
        assert broadcast.receiver(from_latest=True).recv(0) == 499
        sender.close()
        assert len(list(lossy)) + lossy.missed == 500 and lossy.missed
    finish(child)


@pytest.mark.parametrize("copy", [True, False])
def test_work_comes_again_until_it_is_acknowledged(copy):
    work = channel.WorkQueue("w")
    with work.sender() as sender:
        sender.send(np.arange(3))
    child = start(lambda: (work.receiver().recv(), os.kill(os.getpid(), signal.SIGKILL)))
    child.join()
    receiver = work.receiver()
    with pytest.raises(KeyError), receiver.recv(PATIENCE, copy=copy):
        raise KeyError
    task = receiver.recv(PATIENCE, copy=copy)
    with task as message:
        assert same(message, np.arange(3)) and task.deliveries == 3
    del message
    assert list(receiver) == []


def serve():
    with channel.Service("s").server() as server:
        for caller, request in server:
            server.reply(caller, request * 2)


def test_service():
    child, client = start(serve), channel.Service("s").client()
    assert same(client.call(np.ones((2, 2))), np.full((2, 2), 2.0))
    ids = [client.send(b"a"), client.send(b"b")]
    assert [client.recv(), client.recv()] == list(zip(ids, [b"aa", b"bb"], strict=True))
    client.send(b"forgotten")
    assert client.call(b"c") == b"cc"

    async def calls():
        return await asyncio.gather(*(client.call_async(bytes([index])) for index in range(5)))

    assert asyncio.run(calls()) == [bytes([index] * 2) for index in range(5)]
    kill(child)
    pytest.raises(ringshard.PeerDied, client.call, b"")


def test_an_asynchronous_reply_waits_for_room():
    service = channel.Service("s", capacity=4096)
    server, client = service.server(), service.client()
    ids = [client.send(b"") for _ in range(8)]

    async def answer():
        for index in range(8):
            await server.reply_async(server.recv()[0], bytes([index]) * 1000)

    async def main():
        answering = asyncio.create_task(answer())
        await asyncio.sleep(0)
        assert not answering.done()
        return [await client.recv_async() for _ in ids]

    assert asyncio.run(main()) == [(ids[index], bytes([index]) * 1000) for index in range(8)]


def test_a_type_may_ask_for_more_alignment():
    types = {1: np.dtype([("values", "f8", 8)])}
    queue = channel.Queue("q", types=types, type_aligns={1: 64})
    with queue.sender() as sender, queue.receiver() as receiver:
        for _ in range(3):
            sender.send(np.zeros(1, types[1]))
            assert receiver.recv(copy=False).ctypes.data % 64 == 0
        with channel.Queue("q", types=types).sender() as other:
            pytest.raises(ringshard.Mismatch, other.send, np.zeros(1, types[1]))


def test_metadata_is_dropped_and_objects_in_a_buffer_are_refused(ends):
    sender, receiver = ends
    with pytest.warns(UserWarning, match="metadata"):
        sender.send(np.ones(2, [("O", np.dtype("f4", metadata={"unit": object}))]))
    assert receiver.recv().tolist() == [(1.0,), (1.0,)]
    pytest.raises(TypeError, sender.send, memoryview(np.zeros(1, [("a", "O")])))
    sender.send(memoryview(np.zeros(1, [("O", "u1")])))
    assert receiver.recv() == b"\0"


def test_asyncio_and_fileno(ends):
    sender, receiver = ends

    async def produce():
        for index in range(200):
            await sender.send_async(np.full(1000, index))
        sender.close()

    async def consume():
        return [int(array[0]) async for array in receiver]

    async def main():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(receiver.recv_async(), 0.02)
        return await asyncio.gather(produce(), consume(), consume())

    sender.send(b"ping")
    assert select.select([receiver], [], [], PATIENCE)[0] and receiver.recv(0) == b"ping"
    _, first, second = asyncio.run(main())
    assert sorted(first + second) == list(range(200))


def test_a_thousand_channels_wait_in_one_loop_after_another_within_1024_descriptors(tmp_path):
    text = """
        import asyncio, resource
        from ringshard import channel

        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
        queues = [channel.Queue(f"q{index}", capacity=4096, max_senders=1) for index in range(1000)]
        senders, receivers = [queue.sender() for queue in queues], [queue.receiver() for queue in queues]

        async def main():
            tasks = [asyncio.ensure_future(receiver.recv_async()) for receiver in receivers]
            assert not (await asyncio.wait(tasks, timeout=0.1))[0]
            for index, sender in enumerate(senders):
                sender.send(b"%d" % index)
            assert await asyncio.gather(*tasks) == [b"%d" % index for index in range(1000)]

        asyncio.run(main()), asyncio.run(main())
        try:
            [receiver.fileno() for receiver in receivers]
        except OSError as error:
            print(error)
    """
    assert "`ulimit -n` is 1024" in run(script(tmp_path, text)).stdout


def test_two_loops_share_an_end_and_close_ends_their_waits(ends):
    sender, receiver = ends

    async def consume():
        numbers = []
        with pytest.raises(ValueError, match="closed"):
            while True:
                numbers.append(int(await receiver.recv_async()))
                counted.release()
        return numbers

    counted = threading.Semaphore(0)
    with ThreadPoolExecutor(2) as threads:
        shares = [threads.submit(asyncio.run, consume()) for _ in range(2)]
        try:
            for number in range(50):
                sender.send(b"%d" % number)
                assert counted.acquire(timeout=PATIENCE)
        finally:
            receiver.close()
        assert sorted(shares[0].result(PATIENCE) + shares[1].result(PATIENCE)) == list(range(50))


def test_threads_share_the_ends_and_close_ends_a_wait(ends):
    sender, receiver = ends
    with ThreadPoolExecutor(6) as threads:
        shares = [threads.submit(lambda: [receiver.recv(PATIENCE) for _ in range(1000)]) for _ in range(3)]
        list(threads.map(lambda thread: [sender.send(bytes([thread]) * 500) for _ in range(1000)], range(3)))
        assert sum(message[0] for share in shares for message in share.result()) == 3000
        waiting = threads.submit(receiver.recv)
        pytest.raises(TimeoutError, waiting.result, 0.05)
        receiver.close()
        pytest.raises(ValueError, waiting.result, PATIENCE)


def test_python_and_rust_talk_in_structs():
    example = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target"), "debug/examples/ticks")
    with subprocess.Popen(example) as rust:
        with channel.Queue("ticks", types={1: TICK}).sender() as sender:
            sender.send(np.array((1, 9.5), TICK))
            sender.send(np.array([(2, 10.0), (3, 0.5)], TICK))
        assert rust.wait(PATIENCE) == 0
    with channel.Queue("best-ticks").receiver() as receiver:
        pytest.raises(TypeError, receiver.recv).match(r"price:f64.*\n.*types=\{1: dtype\}")
    with channel.Queue("best-ticks", types={1: [("price", "f8"), ("id", "u8")]}).receiver() as receiver:
        pytest.raises(ringshard.Mismatch, receiver.recv)
    with channel.Queue("best-ticks", types={1: TICK}).receiver() as receiver:
        assert [ticks.tolist() for ticks in receiver] == [[(1, 9.5)], [(2, 10.0)]]


def test_the_command_talks_in_lines():
    run("-m", "ringshard", "send", "lines", input="a\nb\n")
    assert list(channel.Queue("lines").receiver()) == [b"a", b"b"]


def test_a_server_replies_from_threads_while_it_waits():
    server, client = channel.Service("s").server(), channel.Service("s").client()

    def listen():
        for caller, request in server:
            threads.submit(lambda *reply: (time.sleep(0.002), server.reply(*reply)), caller, request)

    with ThreadPoolExecutor(4) as threads:
        listening = threads.submit(listen)
        assert [client.call(bytes([index]), PATIENCE)[0] for index in range(50)] == list(range(50))
        assert len(server.peers()) == 1
        server.close()
        pytest.raises(ValueError, listening.result, PATIENCE)


def test_p1_arrays_in_the_ring_stay_unchanged_in_a_forked_child(ends):
    sender, receiver = ends
    go = ringshard.Queue()
    with sender.claim(2000, "i8") as claimed:
        claimed[:] = 7
    arrays = [claimed, receiver.recv(copy=False)]
    child = start(lambda: (go.get(), os._exit(not (np.array(arrays) == 7).all())))
    arrays.clear()
    for _ in range(20):
        sender.send(np.full(1500, -1))
        receiver.recv()
    go.put(None)
    finish(child)


def test_any_contiguous_buffer_is_sent_as_its_bytes(ends):
    class Point(ctypes.Structure):
        _fields_ = (("x", ctypes.c_int16), ("y", ctypes.c_int16))

    sender, receiver = ends
    square = memoryview(b"abcd").cast("B", (2, 2))
    for buffer in [
        bytearray(b"ab"),
        bytearray(),
        square,
        ctypes.c_int32(5),
        (Point * 2)((1, 2)),
        Point(3, 4),
    ]:
        sender.send(buffer)
        assert receiver.recv() == bytes(buffer)
