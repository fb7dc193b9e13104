import json
import multiprocessing
import os
import pickle
import queue
import random
import resource
import signal
import threading
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from conftest import METHODS, PATIENCE, finish, kill, run, script, start, until
from ringshard import JoinableQueue, Queue

ARRAYS = [
    np.arange(24.0).reshape(2, 3, 4),
    np.arange(24).reshape(4, 6)[::2, ::-3],
    np.asfortranarray(np.arange(6, dtype=np.int16).reshape(2, 3)),
    np.array(7, np.uint8),
    np.empty((0, 3)),
    np.array(["a", "bcd"]),
    np.array(["2026-01-02"], "M8[D]"),
    np.array([(1, 2.5)], [("id", ">u4"), ("price", "f8")]),
    np.broadcast_to(np.arange(3), (2, 3)),
    np.frombuffer(b"read-only", np.uint8),
    np.array([{"a": 1}, None], object),
]


def put_all(q, items):
    for item in items:
        q.put(item)


def test_objects_come_out_equal_and_in_order():
    q = Queue()
    items = [None, 1, "two", b"3" * 200_000, bytearray(100_000), {"a": [1.5, (2,)]}, list(range(50_000)), int]
    put_all(q, items)
    assert q.qsize() == len(items) and not q.empty() and not q.full()
    assert [q.get() for _ in items] == items
    assert q.empty()


@pytest.mark.parametrize("array", ARRAYS)
def test_an_array_belongs_to_whoever_gets_it(array):
    q = Queue()
    q.put({"twice": [array, array]})
    got, again = q.get()["twice"]
    assert got is again and (got.dtype, got.shape) == (array.dtype, array.shape)
    assert np.array_equal(got, array) and got.flags.writeable and got.flags.fnc == array.flags.fnc


def test_arrays_stay_out_of_the_pickle():
    from ringshard._pickling import Pickler

    chunks, buffers = [], []
    Pickler(chunks, buffers).dump([np.zeros((1000, 100))[:, ::2], np.zeros(50_000)])
    assert sum(map(len, chunks)) < 500 and len(buffers) == 2


def test_p5_a_change_after_put_is_not_seen():
    q, array = Queue(), np.zeros(100_000)
    q.put(array)
    array[:] = 1
    assert not q.get().any()


def test_maxsize_and_timeouts():
    q = Queue(2)
    for call in [q.get_nowait, lambda: q.get(False), lambda: q.get(timeout=0.01), lambda: q.get(True, -1)]:
        pytest.raises(queue.Empty, call)
    put_all(q, "ab")
    assert q.full()
    for call in [lambda: q.put_nowait("c"), lambda: q.put("c", 0), lambda: q.put("c", timeout=0.01)]:
        pytest.raises(queue.Full, call)
    child = start(put_all, q, "cde")
    assert [q.get() for _ in range(5)] == list("abcde")
    finish(child)


def test_what_cannot_be_pickled_raises_in_put():
    q = Queue()
    with pytest.raises(TypeError, match="pickle"):
        q.put([np.ones(3), threading.Lock()])
    q.put("next")
    assert q.get() == "next" and q.empty()


def test_a_connection_travels():
    q, (ours, theirs) = Queue(), multiprocessing.Pipe()
    q.put(theirs)
    q.get().send(5)
    assert ours.recv() == 5


def test_close_ends_a_waiting_get():
    q = Queue()
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(q.get)
        q.close()
        pytest.raises(ValueError, waiting.result, PATIENCE).match("closed")
    pytest.raises(ValueError, q.put, 1).match("closed")


def drain(source, results):
    results.put(list(iter(source.get, None)))


@pytest.mark.parametrize("maxsize", [0, 3])
def test_many_processes_and_threads_each_item_once(maxsize):
    q, results = Queue(maxsize), Queue()
    work = [[(producer, index) for index in range(5000)] for producer in range(4)]
    consumers = [start(drain, q, results) for _ in range(2)]
    producers = [start(put_all, q, items) for items in work[:2]]
    with ThreadPoolExecutor(4) as threads:
        threads.map(drain, [q] * 2, [results] * 2)
        list(threads.map(put_all, [q] * 2, work[2:]))
        finish(*producers)
        put_all(q, [None] * 4)
    shares = [results.get(timeout=PATIENCE) for _ in range(4)]
    finish(*consumers)
    assert sorted(item for share in shares for item in share) == [item for items in work for item in items]
    for share in shares:
        assert sorted(share, key=lambda item: item[0]) == sorted(share)


@pytest.mark.parametrize("method", METHODS)
def test_p7_a_sentinel_after_joining_comes_last(method):
    q = Queue()
    q.put("first")
    finish(*[start(put_all, q, range(300), method=method) for _ in range(3)])
    q.put(None)
    assert q.get() == "first" and len(list(iter(q.get, None))) == 900 and q.empty()


@pytest.mark.parametrize("method", METHODS)
def test_p3_children_keep_a_queue_and_leave_nothing(method, tmp_path, segments):
    path = script(tmp_path, f"""
        import multiprocessing, ringshard

        def echo(source, target):
            target.put(source.get())

        def launch(results):
            source = ringshard.Queue()
            source.put("hello")
            child = multiprocessing.get_context({method!r}).Process(target=echo, args=(source, results))
            child.start()
            return child

        if __name__ == "__main__":
            results = ringshard.Queue()
            for _ in range(2):
                launch(results).join()
                print(results.get_nowait())
    """)  # fmt: skip
    done = run(path)
    assert (done.stdout, done.stderr, os.listdir(segments)) == ("hello\nhello\n", "", [])


def test_a_queue_can_go_to_a_pool():
    q = Queue()
    with multiprocessing.get_context("fork").Pool(2) as pool:
        pool.starmap(put_all, [(q, [1]), (q, [2])])
    assert {q.get_nowait(), q.get_nowait()} == {1, 2}
    q.put(3)
    assert pickle.loads(pickle.dumps(q)).get_nowait() == 3


def test_p4_a_million_arrays_under_256_descriptors():
    def receive(q):
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        kept = [array for _ in range(1000) for array in q.get()]
        assert len(kept) == 1_000_000 and kept[-1][0] == 999

    q = Queue(8)
    child = start(receive, q)
    put_all(q, [[np.full(2, index) for index in range(1000)]] * 1000)
    finish(child)


def spilled(folder):
    return [path for path in folder.glob("ringshard-spill*/*")]


def test_p6_a_gigabyte_spills_and_all_arrives(tmp_path, segments):
    def items():
        for index in range(100):
            yield np.full(10_000_000, index, np.uint8)
            yield from range(100)
        yield np.ones(150_000_000, np.uint8)

    q = Queue()
    finish(start(put_all, q, items()))
    assert sum(path.stat().st_blocks * 512 for path in segments.iterdir()) < 140 << 20
    assert len(spilled(tmp_path)) > 50
    assert all(np.array_equal(q.get_nowait(), item) for item in items())
    assert q.empty() and not spilled(tmp_path)
    q.put(bytes(513 << 20))
    del q
    assert os.listdir(tmp_path) == os.listdir(segments) == []


def test_a_spill_that_fails_loses_nothing(tmp_path):
    def overflow(q):
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
        with pytest.raises(OSError, match=str(tmp_path)):
            q.put(bytes(513 << 20))

    q = Queue()
    q.put(1)
    finish(start(overflow, q))
    q.put(2)
    assert [q.get(), q.get(), q.qsize()] == [1, 2, 0]


def test_memory_follows_the_backlog(segments):
    q = Queue()
    for _ in range(3000):
        q.put(bytes(50_000))
        q.get()
    assert sum(path.stat().st_blocks * 512 for path in segments.iterdir()) < 1 << 20


def produce(q, seed):
    sizes = random.Random(seed)
    for index in range(10**9):
        q.put((seed, index, np.full(sizes.choice([1, 1000, 300_000]), index, np.int32)))


def consume(q):
    last = {}
    while True:
        seed, index, array = q.get()
        if not (array == index).all() or index <= last.get(seed, -1):
            os._exit(1)
        last[seed] = index


@pytest.mark.parametrize("maxsize", [1, 50])
def test_kills_and_stops_never_wedge_it(maxsize):
    q, choices = Queue(maxsize), random.Random(maxsize)
    make = lambda place, seed: start(produce, q, seed) if place % 2 else start(consume, q)  # noqa: E731
    children = [make(place, place) for place in range(4)]
    for seed in range(4, 150):
        time.sleep(choices.uniform(0, 0.01))
        place = choices.randrange(4)
        kill(children[place])
        assert children[place].exitcode == -signal.SIGKILL
        children[place] = make(place, seed)
    for child in children:
        os.kill(child.pid, signal.SIGSTOP)
        assert os.WIFSTOPPED(os.waitpid(child.pid, os.WUNTRACED)[1])
    for _ in range(q.qsize()):
        _, index, array = q.get_nowait()
        assert (array == index).all()
    for _ in range(3):
        for index in range(maxsize):
            q.put_nowait(np.full(100_000, index))
        assert q.full() and all((q.get_nowait() == index).all() for index in range(maxsize))


def work(q):
    for _ in iter(q.get, None):
        q.task_done()
    q.task_done()


def test_join_waits_for_every_task():
    q = JoinableQueue()
    q.join()
    put_all(q, [*range(100), None, None])
    workers = [start(work, q) for _ in range(2)]
    q.close()
    q.join()
    assert q.empty()
    finish(*workers)
    pytest.raises(ValueError, q.task_done).match("too many")


def test_join_gives_up_only_the_tasks_of_the_dead():
    q = JoinableQueue()
    put_all(q, "ab")
    child = start(lambda: (q.get(), signal.pause()))
    until(lambda: q.qsize() == 1)
    q.get()
    kill(child)
    with ThreadPoolExecutor() as threads, pytest.warns(RuntimeWarning, match="1 task"):
        joining = threads.submit(q.join)
        pytest.raises(TimeoutError, joining.result, 0.1)
        q.task_done()
        joining.result(PATIENCE)


def test_the_inspector_sees_it_and_a_later_queue_clears_a_dead_ones(segments, tmp_path):
    hold = "import ringshard, os; q = ringshard.Queue(5); q.put(1); q.put(bytes(513 << 20)); os.abort()"
    run("-c", hold, code=-signal.SIGABRT)
    [name] = [name for name in os.listdir(segments) if name[0] != "."]
    shown = json.loads(run("-m", "ringshard", "inspect", name, "--json").stdout)
    assert shown["spool"] == {"sent": 2, "waiting": 2, "max_items": 5} and spilled(tmp_path)
    run("-c", "import ringshard; ringshard.Queue()")
    assert not os.listdir(segments) and not spilled(tmp_path)


def test_p3_daemons_end_quietly_and_leave_nothing(tmp_path, segments):
    path = script(tmp_path, """
        import multiprocessing, signal, threading, time, ringshard

        def main():
            q = ringshard.Queue()
            q.put(bytes(513 << 20))
            multiprocessing.get_context("fork").Process(target=signal.pause, daemon=True).start()
            threading.Thread(target=ringshard.Queue().get, daemon=True).start()
            time.sleep(0.05)

        main()
    """)  # fmt: skip
    assert (run(path).stderr, os.listdir(segments), spilled(tmp_path)) == ("", [], [])


class Named(Queue):
    def __init__(self, name):
        super().__init__(maxsize=1)
        self.name = name


def test_a_subclass_keeps_its_bound_and_its_state():
    q = Named("mine")
    q.close()
    finish(start(put_all, q, [1]))
    twin = pickle.loads(pickle.dumps(q))
    assert twin.full() and (twin.name, twin.get()) == ("mine", 1)
    pickled = pickle.dumps(Queue())
    pytest.raises(ValueError, pickle.loads(pickled).get).match("let go of it")


def test_bursts_stay_in_memory_and_positions_wrap(segments, tmp_path):
    q, sizes, waiting = Queue(), random.Random(1), deque()
    # The first trail's head and tail, a few laps before 2 ** 64.
    with open(next(segments.iterdir()), "r+b") as file:
        for field in [128, 264]:
            os.pwrite(file.fileno(), (2**64 - (5 << 29)).to_bytes(8, "little"), 204_800 + field)
    for _ in range(400):
        for _ in range(sizes.choice([1, 1, 3, 200])):
            waiting.append(sizes.randbytes(8) * sizes.choice([1, 100, 5000]))
            q.put(waiting[-1])
        for _ in range(max(0, len(waiting) - sizes.choice([0, 0, 1, 50]))):
            assert q.get_nowait() == waiting.popleft()
    assert not spilled(tmp_path)
    with open(next(segments.iterdir()), "rb") as file:
        assert 0 < int.from_bytes(os.pread(file.fileno(), 8, 204_800 + 264), "little") < 2**63
