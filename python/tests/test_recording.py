import json
import time
from datetime import UTC, datetime

import numpy as np
import pytest
import ringshard
from conftest import run
from ringshard import channel
from ringshard.recording import Recorder, Recording

QUOTE = np.dtype([("id", "u8"), ("bid", [("price", "f4"), ("size", "u2", (2,))]), ("venue", "S8")])


def quotes(first, count):
    made = np.zeros(count, QUOTE)
    made["id"], made["venue"] = np.arange(first, first + count), b"X"
    made["bid"]["size"] = 1, 2
    return made


@pytest.fixture
def feed(tmp_path):
    """A broadcast and its sender, with ten quotes and a line in the recording."""
    broadcast = channel.Broadcast("feed", types={7: QUOTE}, stamps="all")
    with Recorder(broadcast, tmp_path / "rec", count=10) as recorder, broadcast.sender() as sender:
        for first in range(8):
            sender.send(quotes(first, 1))
        sender.send(b"halt")
        sender.send(quotes(8, 2))
        assert recorder.wait() == 10
        yield broadcast, sender


def test_arrays_and_messages(feed, tmp_path):
    recording = Recording(tmp_path / "rec")
    assert (recording.channel, recording.kind, recording.sequences) == ("feed", "broadcast", range(10))
    array = recording.array(7)
    assert array.dtype.names[4:] == ("id", "bid.price", "bid.size[0]", "bid.size[1]", "venue")
    assert array[["_sequence", "_stamped", "id", "bid.size[1]", "venue"]][-1].item() == (9, True, 9, 2, b"X")
    assert abs(array["_time"][0].astype(int) - time.time_ns()) < 600e9
    assert recording.array(7, array["_time"][2], 5)["id"].tolist() == [2, 3, 4]
    assert recording.arrays(datetime(2200, 1, 1, tzinfo=UTC)) == {}
    assert [message.payload for message in recording.messages(8, 9)] == [b"halt"]
    pytest.raises(ValueError, recording.array).match("2 such types")
    pytest.raises(FileNotFoundError, Recording, tmp_path / "missing")


def test_exports_open_in_their_own_readers(feed, tmp_path):
    from mcap.reader import make_reader

    for name, more in [("x.npy", ["--type", "7"]), ("x.jsonl", []), ("x.mcap", [])]:
        run("-m", "ringshard", "export", tmp_path / "rec", "-o", tmp_path / name, *more)
    loaded, array = np.load(tmp_path / "x.npy"), Recording(tmp_path / "rec").array(7)
    assert loaded.dtype == array.dtype and np.array_equal(loaded, array)
    lines = [json.loads(line) for line in (tmp_path / "x.jsonl").read_text().splitlines()]
    assert lines[3]["value"] == {"id": 3, "bid": {"price": 0, "size": [1, 2]}, "venue": "X"}
    assert lines[8]["text"] == "halt"
    with open(tmp_path / "x.mcap", "rb") as file:
        found = list(make_reader(file, validate_crcs=True).iter_messages())
    assert [json.loads(message.data) for _, _, message in found] == lines
    assert [(topic.topic, message.log_time) for _, topic, message in found][8] == (
        "feed/u8",
        lines[8]["time_ns"],
    )


def test_a_receiver_catches_up_and_reads_stamps(feed, tmp_path):
    broadcast, sender = feed
    sender.send(quotes(10, 1))
    with broadcast.catch_up(tmp_path / "rec", 9) as receiver:
        assert [receiver.recv()["id"].tolist() for _ in range(2)] == [[8, 9], [10]]
        pytest.raises(ringshard.Empty, receiver.recv, 0)
        before = time.monotonic_ns()
        sender.send(b"live")
        assert (receiver.recv(), receiver.sequence) == (b"live", 12)
        assert before <= receiver.stamp_ns <= time.monotonic_ns()


def test_damage_is_a_warning_with_its_place(feed, tmp_path):
    (path,) = (tmp_path / "rec").iterdir()
    path.write_bytes(path.read_bytes().replace(b"halt", b"salt"))
    with pytest.warns(RuntimeWarning, match=r"at offset \d+ .* damaged"):
        assert b"salt" not in [message.payload for message in Recording(tmp_path / "rec")]
