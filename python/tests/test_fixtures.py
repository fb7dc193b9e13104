"""Python's part of `tests/fixtures`. Run this file to make it, once."""

import fcntl
import json
import os
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
import ringshard
from conftest import ROOT, run, small_queue
from ringshard import channel
from ringshard._queue import _reopen

VERSIONS = [ROOT / "tests/fixtures" / name for name in ("v1", "v2")]
STORED = VERSIONS[-1]
ARRAYS = [np.arange(6, dtype=np.int16).reshape(2, 3), np.array([(1, 2.5)], "u1,f8"), np.arange(3.0)]
ITEMS = [("plain", 1), {"arrays": ARRAYS}, np.zeros(130 << 20, np.uint8), None]


def save(path, name):
    with open(path, "rb") as file, open(STORED / f"{name}.hex", "x") as image:
        data = file.read()
        places = sorted({at // 32 * 32 for at in np.flatnonzero(np.frombuffer(data, np.uint8)).tolist()})
        lines = [f"{at} {data[at : at + 32].hex()}" for at in places]
        print(path.stat().st_size, *lines, sep="\n", file=image)


def restore(version, path, name):
    length, *lines = (version / f"{name}.hex").read_text().splitlines()
    with open(path, "xb") as file:
        file.truncate(int(length))
        for offset, text in map(str.split, lines):
            os.pwrite(file.fileno(), bytes.fromhex(text), int(offset))


@pytest.mark.parametrize("version", VERSIONS, ids=lambda path: path.name)
def test_arrays_on_a_channel(version, segments):
    restore(version, segments / "arrays", "arrays")
    assert repr(list(channel.Queue("arrays").receiver())) == repr(ARRAYS)


@pytest.mark.parametrize("version", VERSIONS, ids=lambda path: path.name)
def test_a_queue_with_an_item_in_a_file(version, segments, tmp_path):
    restore(version, segments / "spool", "spool")
    with open(segments / "spool", "rb") as file:
        fcntl.lockf(file, fcntl.LOCK_SH, 1)
        spill = tmp_path / f"ringshard-spill.{int.from_bytes(file.read(32)[24:], 'little'):016x}"
        spill.mkdir()
        restore(version, spill / "1.0", "spill")
        q = _reopen(ringshard.JoinableQueue, segments, "spool", None)
    assert q.full() and q.qsize() == len(ITEMS)
    for item in ITEMS:
        assert repr(q.get_nowait()) == repr(item)


def test_a_list_and_a_loader(segments):
    with ExitStack() as files:
        for name in ("list", "loader"):
            restore(VERSIONS[1], segments / name, name)
            fcntl.lockf(files.enter_context(open(segments / name, "rb")), fcntl.LOCK_SH, 1)
        assert list(ringshard.SharedList.open("list")) == ["a", {"b": 2.5}]
        workers = json.loads(run("-m", "ringshard", "inspect", "--json", "loader").stdout)["loader_workers"]
    assert [(worker["batches"], worker["ready"]) for worker in workers] == [(1, 0)]


def save_a_list_and_a_loader(folder):
    from ringshard.torch import DataLoader

    with ringshard.SharedList(["a", {"b": 2.5}], name="list"):
        save(folder / "list", "list")
    next(iterator := iter(DataLoader([7], num_workers=1)))
    save(next(folder.glob("loader.*")), "loader")
    del iterator


if __name__ == "__main__":
    folder = Path(os.environ["RINGSHARD_DIR"])
    save_a_list_and_a_loader(folder)
    with channel.Queue("arrays", capacity=4096, max_senders=1).sender() as sender:
        for array in ARRAYS:
            sender.send(array)
    save(folder / "arrays", "arrays")
    q = small_queue(len(ITEMS), kind=ringshard.JoinableQueue)
    q.put("taken")
    q.get()
    for item in ITEMS:
        q.put(item)
    save(next(folder.glob("python-queue.*")), "spool")
    save(next(folder.glob(".*/spill/1.0")), "spill")
