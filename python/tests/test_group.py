import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import ringshard
from conftest import finish, kill, run, start
from ringshard import Group

FOLDS = {"sum": np.add, "product": np.multiply, "min": np.minimum, "max": np.maximum}


def on_ranks(size, body, ids=None):
    def rank(index):
        with Group("g", size, rank=index, id=ids and ids[index], timeout=60) as group:
            body(group)

    children = [start(rank, index) for index in range(1, size)]
    rank(0)
    finish(*children)


def inputs(size, shape, dtype):
    return [np.random.default_rng(rank).integers(0, 4, shape).astype(dtype) for rank in range(size)]


def check(got, wanted):
    np.testing.assert_array_equal(got, wanted, strict=True)


@pytest.mark.parametrize("size", [1, 2, 3])
def test_reductions(size):
    def body(group):
        for dtype in "f2 f4 f8 i1 i2 i4 i8 u1 u2 u4 u8 ?".split():  # noqa: SIM905
            for shape in [(0,), (7, 3), (100_003,)]:
                every = inputs(size, shape, dtype)
                for op, fold in FOLDS.items():
                    wanted, array = fold.reduce(every, dtype=dtype), every[group.rank].copy()
                    check(group.reduce_scatter(array, op), np.array_split(wanted, size)[group.rank])
                    group.reduce(array, op, root=size - 1)
                    check(array, wanted if group.rank == size - 1 else every[group.rank])
                    array = every[group.rank].copy()
                    group.all_reduce(array, op)
                    check(array, wanted)
        grid = np.full((4, 6), group.rank * (1 + 2j))
        group.all_reduce(grid[:, ::2], "mean")
        check(grid, np.tile([(size - 1) / 2, group.rank], (4, 3)) * (1 + 2j))
        buffer = group.alloc((100, 1000))
        buffer += group.rank + 1
        group.all_reduce(buffer)
        group.close()
        assert (buffer == size * (size + 1) / 2).all()

    on_ranks(size, body)


@pytest.mark.parametrize("dtype", ["f4", "?", "U2", [("a", "i2"), ("b", "f8")]])
def test_copying_collectives(dtype):
    def body(group):
        rank, every = group.rank, inputs(3, (6, 4), dtype)
        own = every[rank]
        check(group.all_gather(own.T), np.stack([one.T for one in every]))
        gathered = group.gather(own, root=1)
        assert gathered is None if rank != 1 else np.array_equal(gathered, every)
        check(group.all_to_all(own), np.concatenate([one[2 * rank : 2 * rank + 2] for one in every]))
        for got in [group.all_gather_uneven(own[:rank]), group.gather_uneven(own[:rank], root=2)][
            : 1 + rank // 2
        ]:
            for source in range(3):
                check(got[source], every[source][:source])
        for source, part in enumerate(group.all_to_all_uneven(own, [1, 0, 5])):
            check(part, np.split(every[source], [1, 1])[rank])
        array = own.copy()
        group.broadcast(array[::2], root=2)
        check(array[::2], every[2][::2])
        group.send_recv(own, (rank + 1) % 3, array, (rank - 1) % 3)
        check(array, every[rank - 1])
        group.send(own, (rank - 1) % 3)
        group.recv(array, (rank + 1) % 3)
        check(array, every[(rank + 1) % 3])
        group.barrier()

    on_ranks(3, body)


def test_scatter_has_reefs_four_forms_and_mpis():
    rows = np.arange(14, dtype=np.float32).reshape(7, 2)
    forms = [
        ({}, [[], [4, 5, 6], [0, 1, 2, 3]]),
        ({"counts": [2, 5]}, [[], [2, 3, 4, 5, 6], [0, 1]]),
        ({"order": ["task-2", "task-10"]}, [[], [0, 1, 2, 3], [4, 5, 6]]),
        ({"order": ["task-2", "task-10"], "counts": [0, 7]}, [[], [], list(range(7))]),
        ({"order": "rank"}, [[0, 1, 2], [3, 4], [5, 6]]),
    ]

    def body(group):
        if group.rank == 0:
            for bad in [
                {"counts": [1, 1]},
                {"counts": [8, -1]},
                {"order": ["task-2", "nobody"]},
                {"order": "x"},
            ]:
                pytest.raises(ValueError, group.scatter, rows, **bad)
        for form, shares in forms:
            got = group.scatter(rows, **form) if group.rank == 0 else group.scatter()
            check(got, rows[shares[group.rank]])

    on_ranks(3, body, ids=["root", "task-2", "task-10"])


def test_bad_calls_leave_the_group_usable():
    def body(group):
        pytest.raises(ringshard.Mismatch, group.all_reduce, np.ones(2, ["f4", "i4"][group.rank])).match(
            "f32.*i32"
        )
        pytest.raises(TypeError, group.all_reduce, [1.0])
        pytest.raises(TypeError, group.all_reduce, np.array(["a"]))
        pytest.raises(TypeError, group.all_gather, np.array([None]))
        pytest.raises(ValueError, group.all_reduce, np.ones(1), "median")
        pytest.raises(ValueError, group.all_reduce, np.frombuffer(bytes(8)))
        pytest.raises(ValueError, group.broadcast, np.ones(1), 2)
        pytest.raises(ValueError, group.all_to_all, np.ones(3))
        check(group.all_gather(group.rank), np.arange(2))

    on_ranks(2, body)


def test_a_dead_rank_is_named_and_the_rest_regroup():
    child = start(lambda: (Group("g", 2, rank=0, id="doomed"), signal.pause()))
    group = Group("g", 2, rank=1)
    finish(start(lambda: pytest.raises(ValueError, group.barrier).match("forked child")))
    kill(child)
    peer = pytest.raises(ringshard.PeerDied, group.barrier).value.peer
    assert (peer.role, peer.pid) == ('rank 0 "doomed"', child.pid)
    assert group.regroup().lost == ["doomed"] and (group.rank, group.size) == (0, 1)
    group.barrier()


def test_from_env_under_the_command(segments):
    program = (
        "import ringshard; g = ringshard.Group.from_env(); assert g.all_gather(g.rank).sum() == g.size == 3"
    )
    run("-m", "ringshard", "run", "-n", 3, "--", sys.executable, "-c", program)
    assert os.listdir(segments) == []
    pytest.raises(ValueError, Group.from_env).match("RINGSHARD_GROUP")


def test_tagged_messages_come_in_any_order_and_a_waiting_thread_lets_others_send():
    with ringshard.Group("tags", 1) as group, ThreadPoolExecutor() as threads:
        mailbox, got, large = group.mailbox(), np.zeros((2, 2)).T, np.arange(1e6)
        waiting = threads.submit(mailbox.recv, got, tag=2, timeout=60)
        mailbox.send(large, 0, tag=1)
        mailbox.send([1.0, 2.0, 3.0], 0, tag=2)
        assert (waiting.result(), got.tolist()) == ((0, 24), [[1, 2], [3, 0]])
        pytest.raises(ringshard.Empty, mailbox.probe, tag=2, timeout=0)
        pytest.raises(ringshard.WrongType, mailbox.recv, got, tag=1)
        assert mailbox.recv(copy := np.zeros_like(large), 0, 1) == (0, large.nbytes) and (copy == large).all()
