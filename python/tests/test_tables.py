import json
import os
import signal

import numpy as np
import pytest
from conftest import METHODS, finish, run, start
from ringshard import Collection, Optimizer, Table, TableSpec


def push_ones(table):
    for _ in range(200):
        table.push([3, 40, 3], np.ones((3, 2)), "add")
    table.flush()


def test_every_push_counts_once_though_a_shard_is_killed(segments):
    with Table.create("t", 100, 2, shards=2) as table:
        table.serve()
        children = [start(push_ones, table, method=method) for method in METHODS]
        peers = json.loads(run("-m", "ringshard", "inspect", "t", "--json").stdout)["peers"]
        os.kill(next(peer["pid"] for peer in peers if peer["role"] == "shard"), signal.SIGKILL)
        push_ones(table)
        finish(*children)
        assert table.pull([[3], [40], [0]]).tolist() == [[[1600, 1600]], [[800, 800]], [[0, 0]]]
    assert os.listdir(segments) == []


def test_steps_bags_and_checkpoints(tmp_path):
    table = Table.create("t", 50, 4, optimizer=Optimizer.adagrad(0.5), init=("normal", 0, 1))
    before, gradient = table.pull(np.arange(50)), np.array([[1, -2, 3, -4]])
    with table.serve():
        table.push([7], gradient)
        table.set_learning_rate(0.25)
        table.end_step(0)
        table.save(tmp_path / "t.safetensors")
    before[7] -= 0.5 * np.sign(gradient[0])
    loaded = Table.load("u", tmp_path / "t.safetensors", shards=3)
    assert (loaded.shape, loaded.optimizer) == ((50, 4), Optimizer.adagrad(0.25))
    np.testing.assert_allclose(Table("u").pull(range(50)), before, rtol=1e-6)
    bags = loaded.pull_bags([1, 2, 7], [0, 2, 2])
    np.testing.assert_allclose(bags, [before[1:3].mean(0), np.zeros(4), before[7]], rtol=1e-6)


def test_a_worker_leads_by_no_more_steps_than_it_asks():
    with Table.create("t", 4, 1) as slow, slow.serve(), Table("t", timeout=0.05) as fast:
        slow.flush()
        fast.end_step(1)
        pytest.raises(TimeoutError, fast.end_step, 1)
        for _ in range(3):
            slow.end_step()
        fast.end_step(0)


def test_errors(tmp_path):
    table = Table.create("t", 10, 2, timeout=0.05)
    supervisor = table.serve()
    for ids in [[10], [-1], [1 << 32], np.array([2**64 - 1], "u8")]:
        pytest.raises(IndexError, table.pull, ids)
        pytest.raises(IndexError, table.push, ids, [[1, 1]])
    pytest.raises(TypeError, table.pull, [0.5])
    assert table.pull([]).shape == (0, 2)
    pytest.raises(ValueError, table.pull_bags, [1], [-1])
    pytest.raises(ValueError, table.push, [1, 2], np.ones((1, 4)))
    pytest.raises(ValueError, table.push, [1], [[1, np.nan]]).match("NaN")
    pytest.raises(ValueError, table.push, [1], [[1, 1]], "multiply")
    pytest.raises(ValueError, Optimizer.sgd, -1)
    pytest.raises(ValueError, Table.create, "t", 11, 2)
    pytest.raises(FileNotFoundError, Table, "missing")
    pytest.raises(FileNotFoundError, Table.load, "u", tmp_path / "missing")
    pytest.raises(ValueError, Table.create, "u", 1, 1, evict=True).match("keyed")
    pytest.raises(ValueError, Table.create, "u", 1, 1, dtype="int8")
    supervisor.stop()
    table = Table.create("idle", 10, 2, timeout=0.05)
    with pytest.warns(RuntimeWarning, match="nobody serves 'idle'"):
        table.push([1], [[1, 1]])
    pytest.raises(TimeoutError, table.flush)


def add_to_users(users):
    users.push([5, 2**64 - 1], np.ones((2, 3)), "add")
    users.flush()


def test_a_collection_with_keys_and_half_rows(tmp_path):
    specs = {"users": TableSpec(2, 3, keyed=True, init=("uniform", 1, 2)), "tags": (4, 1)}
    with Collection.create("c", specs, dtype="float16", init=0.1) as tables:
        tables.serve()
        users, first = tables["users"], tables["users"].pull([5, -1, 6])
        finish(*[start(add_to_users, users, method=method) for method in METHODS])
        np.testing.assert_allclose(users.pull([5, -1, 6]) - first, [[3] * 3, [3] * 3, [0] * 3], atol=0.01)
        users.push([6], np.ones((1, 3)))
        pytest.raises(OSError, tables.flush).match('"users" .* is full')
        assert tables["tags"].pull(0) == np.float16(0.1)
        tables.save(tmp_path / "saved")
        pytest.raises(ValueError, Table, "c").match("Collection")
    with Collection.load("d", tmp_path / "saved", shards=3) as loaded:
        assert (list(loaded), sorted(loaded["users"].keys())) == (["users", "tags"], [-1, 5])
        assert np.array_equal(loaded["users"].pull(6), first[2])
