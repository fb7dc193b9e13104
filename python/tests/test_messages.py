"""Headers and tails, types that are unknown or change, batches and tensors."""

import asyncio
import json

import numpy as np
import pytest
import ringshard
from conftest import finish, need_torch, run, start
from ringshard import channel
from test_channels import TICK, same

HEADER = np.dtype([("time_ns", "u8"), ("width", "u4"), ("is_last", "?"), ("tag", "S3")])
SHOT = channel.Headed(HEADER, pixels="u1")
WIDE = np.dtype([(f"a_field_with_a_long_name_{index}", "f4") for index in range(100)])
NESTED = np.dtype(
    [("at", [("x", "f4"), ("y", "f4")], 2), ("grid", "i2", (2, 3)), ("half", ringshard.bfloat16, 2)]
)


@pytest.mark.parametrize("copy", [True, False])
@pytest.mark.parametrize("most", [1000, 1 << 20])
def test_a_header_and_a_tail_are_claimed_long_and_sent_short(copy, most):
    queue = channel.Queue("q", types={3: SHOT, 4: channel.Headed(HEADER, ranges="f4")}, capacity=8 << 20)
    sender, receiver = queue.sender(), queue.receiver()
    claim = sender.claim(most, "u1", header=(7, 640, True, b"cam"))
    with claim as pixels:
        pixels[:] = 9
        pytest.raises(ValueError, claim.truncate, most + 1)
        claim.truncate(most - 5)
    header, got = receiver.recv(copy=copy)
    assert header.tolist() == (7, 640, True, b"cam") and same(got, np.full(most - 5, 9, "u1"))
    for items in [b"abc", np.ones(3, "f4"), np.ones(0, "f4")]:
        sender.send((header, items))
        again, got = receiver.recv(copy=copy)
        assert again == header and got.tobytes() == bytes(memoryview(items))
    pytest.raises(TypeError, sender.send, (header, np.ones(3))).match("Headed")

    claim = sender.claim((most, 3), "u1")
    with claim as rows:
        rows[:] = 1
        claim.truncate(5)
    assert same(receiver.recv(copy=copy), np.ones((5, 3), "u1"))


def test_a_type_that_is_unknown_is_skipped_learned_or_taken_as_bytes():
    types = {1: TICK, 2: WIDE, 3: SHOT, 4: NESTED, 5: channel.Headed(HEADER, ticks=TICK)}
    ends = {
        how: channel.Broadcast("b", unknown=how).receiver() for how in ["raise", "skip", "bytes", "learn"]
    }
    header = np.zeros((), HEADER)[()]
    sent = [
        np.ones(2, TICK),
        np.ones(1, WIDE),
        (header, np.ones(3, "u1")),
        np.ones(1, NESTED),
        (header, np.ones(2, TICK)),
    ]
    with channel.Broadcast("b", types=types).sender() as sender:
        for message in [*sent, b"end"]:
            sender.send(message)
        records = json.loads(run("-m", "ringshard", "dump", "b", "--json").stdout)
    assert records[1]["value"] == dict.fromkeys(WIDE.names, 1.0) and records[5]["text"] == "end"
    assert records[2]["value"] == {"time_ns": 0, "width": 0, "is_last": False, "tag": "", "pixels": [1, 1, 1]}
    pytest.raises(ringshard.WrongType, ends["raise"].recv).match('unknown="learn"')
    assert list(ends["skip"]) == [b"end"]
    assert repr(list(ends["learn"])) == repr([*sent, b"end"])

    opaque = list(ends["bytes"])
    assert (opaque[0], opaque[0].type_id, opaque[0].layout) == (sent[0].tobytes(), 1, "{id:u64,price:f64}")
    with channel.Queue("far").sender() as forwarder:
        for message in opaque:
            forwarder.send(message)
    assert repr(list(channel.Queue("far", types=types).receiver())) == repr([*sent, b"end"])


def test_a_worker_leaves_what_it_skips():
    with channel.WorkQueue("w", types={1: TICK}).sender() as sender:
        sender.send(np.ones(1, TICK)), sender.send(b"known")
    with channel.WorkQueue("w", unknown="skip").receiver().recv(0) as message:
        assert message == b"known"
    assert channel.WorkQueue("w", unknown="learn").receiver().recv(0).deliveries == 1


def test_a_reader_that_learns_follows_a_change_of_layout():
    receiver = channel.Broadcast("b", unknown="learn", keep_open=True).receiver()
    for dtype in [TICK, WIDE, TICK]:
        with channel.Broadcast("b", types={1: dtype}).sender() as sender:
            sender.send(np.ones(1, dtype))
        assert receiver.recv(0).dtype == dtype


def test_a_batch_is_one_array():
    queue = channel.Queue("q", types={1: TICK})
    senders, receiver = [queue.sender(), queue.sender()], channel.Queue("q").receiver()
    ticks = np.array([(index, 0.5) for index in range(3000)], TICK)
    for index in range(0, 3000, 3):
        senders[0].send(ticks[index]), senders[0].send(ticks[index + 1 : index + 3])
    senders[0].send(np.arange(2.0)), senders[0].send(b"end")
    assert same(receiver.recv_batch(3), ticks[:4]) and same(receiver.recv_batch(), ticks[4:])
    assert same(asyncio.run(receiver.recv_batch_async()), np.arange(2.0))
    pytest.raises(ringshard.WrongType, receiver.recv_batch)
    assert receiver.recv() == b"end"
    for sender in senders:
        sender.send(ticks[:2])
    assert len(receiver.recv_batch()) == 4
    pytest.raises(ringshard.Empty, receiver.recv_batch, timeout=0)


def test_a_display_comes_first_and_shows_the_newest():
    display, lossless = channel.Broadcast("b").receiver(lossy=True), channel.Broadcast("b").receiver()
    with channel.Broadcast("b", capacity=4096, lossy_only=True).sender() as feed:
        for index in range(1000):
            feed.send(np.array([index]), 0)
        assert display.skip_to_latest() == 999 and display.recv(0) == 999
        pytest.raises(ringshard.Mismatch, lossless.recv, 0)


@pytest.mark.parametrize("length", [4, 100_000, 1 << 20])
def test_no_write_through_a_tensor_reaches_another_peer(length):
    torch = need_torch()
    frames = channel.Broadcast("b", capacity=16 * length + 4096)
    one, two, sender = frames.receiver(), frames.receiver(), frames.sender()
    sender.send(np.full(length, 255, "f4"))
    changed = torch.from_dlpack(one.recv(copy=False)).div_(255)
    assert (changed == 1).all() and (two.recv(copy=False) == 255).all()
    del changed
    with sender.claim(length, "f4") as claimed:
        claimed = torch.from_numpy(claimed).fill_(1)
    claimed[0] = 99
    assert all((end.recv() == 1).all() for end in (one, two))
    # More than two laps.
    for index in range(20 if length > 4 else 1000):
        sender.send(np.full(length, index, "f4"))
        claimed[-1] = -1
        assert all((end.recv(copy=False) == index).all() for end in (one, two))
    assert claimed[0] == 99 and (claimed[1:-1] == 1).all()


def test_a_large_task_in_place_is_delivered_again_as_it_was():
    torch, work = need_torch(), channel.WorkQueue("w", capacity=4 << 20)
    work.sender().send(np.ones(1 << 18))
    receiver = work.receiver()
    torch.from_dlpack(receiver.recv(copy=False).message).zero_()
    assert receiver.recv(0).message.all()


class Exporter:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_a_channel_takes_tensors():
    torch, queue = need_torch(), channel.Queue("q")
    sender, receiver = queue.sender(), queue.receiver()
    square = torch.arange(6.0).reshape(2, 3)
    for tensor in [
        square.T,
        square.clone().requires_grad_(),
        square > 1,
        torch.tensor(3),
        torch.ones(0, 2),
        (1j * square).conj().imag,
    ]:
        sender.send(tensor)
        assert same(receiver.recv(), tensor.numpy(force=True))
    for tensor in [square.bfloat16(), square.bfloat16()[1]]:
        sender.send(tensor)
        got = receiver.recv()
        assert got.dtype == ringshard.bfloat16 and torch.from_numpy(got.view("u2")).view(
            torch.bfloat16
        ).equal(tensor)
    for array in [np.arange(9)[::-2], np.broadcast_to(1.5, (2, 2))]:
        sender.send(Exporter(array))
        assert same(receiver.recv(), array)
    freed = torch.ones(3)
    freed.untyped_storage().resize_(0)
    pytest.raises((ValueError, RuntimeError), sender.send, freed)
    pytest.raises(TypeError, sender.send, torch.zeros(2, dtype=torch.float8_e4m3fn))


def test_a_group_takes_tensors():
    torch = need_torch()

    def rank(index):
        with ringshard.Group("g", 2, rank=index) as group:
            for dtype in [torch.float32, torch.bfloat16]:
                tensor = torch.full((3, 2), index + 1.5, dtype=dtype).T
                group.all_reduce(tensor)
                assert (tensor == 4).all()
                group.broadcast(tensor.mul_(index + 1), root=1)
                assert (tensor == 8).all() and group.all_gather(tensor).shape == (2, 2, 3)
            assert group.scatter(tensor if index else None, root=1, order="rank").dtype == ringshard.bfloat16

    finish(*(start(rank, index) for index in range(2)))
