"""`doctor` on every role of every kind of channel, and on `Queue`. Groups and tables are in tests/inspect."""

import asyncio
import contextlib
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import ringshard
from conftest import PATIENCE, kill, start, until
from ringshard import channel


def command(*arguments):
    done = subprocess.run([sys.executable, "-m", "ringshard", *arguments], capture_output=True, text=True)
    return json.loads(done.stdout) if "--json" in arguments else done.stdout


def codes():
    found = [finding["code"] for finding in command("doctor", "--json")["findings"]]
    return [code for code in found if code not in ("not-in-memory", "nearly-full")]


def peer(attach, first=None, then=None, fate=None):
    """A process that attaches, does `first`, and then blocks in `then`, whatever that raises."""
    ready = multiprocessing.Event()

    def main():
        end = attach()
        _held = first and first(end)
        ready.set()
        while then:
            with contextlib.suppress(ringshard.PeerDied):
                _held = then(end)
        signal.pause()

    child = start(main)
    assert ready.wait(PATIENCE)
    if fate == "stopped":
        os.kill(child.pid, signal.SIGSTOP)
    elif fate == "dead":
        kill(child)
    return child


def recv(end):
    return end.recv(copy=False)


def send(end):
    end.send(b"x")


def call(end):
    end.call(b"x")


def flood(end):
    end.send(bytes(1000))


def drain(end):
    got = end.recv()
    getattr(got, "ack", int)()


def echo(server):
    server.reply(*server.recv())


KINDS = [channel.Queue, channel.Broadcast, channel.WorkQueue]
TABLE = {}
for kind in KINDS:
    c = kind("c", keep_open=True, capacity=4096)
    name, is_kept = kind.__name__, kind is not channel.Broadcast
    TABLE |= {
        f"{name}: idle": ([], (c.sender,), (c.receiver, None, drain)),
        f"{name}: between two senders": ([], (c.receiver, None, drain), (c.sender, lambda end: end.close())),
        f"{name}: a sender comes early": ([], (c.sender, send)),
        f"{name}: no sender": (["sender-absent"], (c.receiver, None, drain)),
        f"{name}: a stopped sender": (
            ["sender-stopped"],
            (c.receiver, None, drain),
            (c.sender, send, None, "stopped"),
        ),
        f"{name}: a dead sender": (
            ["sender-dead"],
            (c.receiver, None, drain),
            (c.sender, send, None, "dead"),
        ),
        f"{name}: a mistyped name": (["similar-name"], (c.receiver, None, drain), (kind("C").sender, send)),
        f"{name}: a stopped receiver": (
            ["receiver-stopped"],
            (c.receiver, None, None, "stopped"),
            (c.sender, send),
        ),
        f"{name}: a dead receiver": (
            ["receiver-dead"] * is_kept,
            (c.sender, send),
            (c.receiver, None, None, "dead"),
        ),
        f"{name}: a hung receiver": (["receiver-slow"], (c.receiver,), (c.sender, None, flood)),
    }
w, s = channel.WorkQueue("w", capacity=4096), channel.Service("s", keep_open=True)
a, b = channel.Queue("a"), channel.Queue("b")
TABLE |= {
    "Queue: no receiver": (["receiver-absent"], (channel.Queue("c", capacity=4096).sender, None, flood)),
    "WorkQueue: a stopped holder": (
        ["receiver-stopped"],
        (w.sender, send),
        (w.receiver, recv, None, "stopped"),
        (w.receiver, None, drain),
    ),
    "Service: no client": ([], (s.server, None, echo)),
    "Service: a client that only listens": ([], (s.server, None, echo), (s.client, call, recv)),
    "Service: no server": (["server-absent"], (s.client, None, call)),
    "Service: a mistyped name": (
        ["similar-name"],
        (s.client, None, call),
        (channel.Service("S").server, None, echo),
    ),
    "Service: a hung server": (["server-silent"], (s.server,), (s.client, None, call)),
    "Service: a server that forgets": (["server-silent"], (s.server, None, drain), (s.client, None, call)),
    "Service: a stopped server": (
        ["receiver-stopped"],
        (s.server, None, None, "stopped"),
        (s.client, None, call),
    ),
    "Service: a dead server": (["receiver-dead"], (s.client, send, recv), (s.server, None, None, "dead")),
    "an idle pair": (
        [],
        (lambda: (a.sender(), b.receiver()), None, lambda ends: ends[1].recv()),
        (lambda: (b.sender(), a.receiver()), None, lambda ends: ends[1].recv(PATIENCE)),
    ),
    "a pair that can never go on": (
        ["deadlock"],
        (lambda: (a.sender(), b.receiver()), None, lambda ends: ends[1].recv()),
        (lambda: (b.sender(), a.receiver()), None, lambda ends: ends[1].recv()),
    ),
}


def put(q):
    q.put(1)


def get(q):
    q.get()


def touch(q):
    put(q), get(q)


QUEUES = {
    "an idle pool": ([], (None, get)),
    "a backlog": ([], (put,)),
    "a stopped putter": (["sender-stopped"], (None, get), (put, None, "stopped")),
    "a dead putter": (["sender-dead"], (None, get), (put, None, "dead")),
    "no getter": (["receiver-absent"], (None, put)),
    "a hung getter": (["receiver-slow"], (touch,), (None, put)),
    "a stopped getter": (["receiver-stopped"], (touch, None, "stopped"), (put,)),
    "a dead getter": (["receiver-dead"], (touch, None, "dead"), (put,)),
}


def expect(wanted):
    """A peer that is on its way to blocking may not have got there."""
    deadline = time.monotonic() + PATIENCE
    while (found := codes()) != wanted:
        assert wanted and time.monotonic() < deadline, found


@pytest.mark.parametrize("case", TABLE)
def test_channels(case):
    wanted, *peers = TABLE[case]
    for one in peers:
        peer(*one)
    expect(wanted)


@pytest.mark.parametrize("case", QUEUES)
def test_queues(case):
    q, (wanted, *peers) = ringshard.Queue(2), QUEUES[case]
    for one in peers:
        peer(lambda: q, *one)
    expect(wanted)


def join(q):
    q.join()


def get_and_join(q):
    get(q), join(q)


JOINS = {
    "no getter": (["receiver-absent"], (None, join)),
    "a getter at work": ([], (get,), (None, join)),
    "a stopped getter": (["receiver-stopped"], (get, None, "stopped"), (None, join)),
    "a getter that goes on without task_done": (["receiver-keeps"], (get, get), (None, join)),
    "the same, with no join": ([], (get, get)),
    "a join of its own task": (["receiver-keeps"], (None, get_and_join)),
}


@pytest.mark.parametrize("case", JOINS)
def test_joins(case):
    q, (wanted, *peers) = ringshard.JoinableQueue(), JOINS[case]
    put(q)
    for one in peers:
        peer(lambda: q, *one)
    expect(wanted)


def test_a_long_task_is_named():
    peer(w.receiver, None, lambda end: (end.recv(), signal.pause()))
    sender = w.sender()
    send(sender)
    until(lambda: command("dump", "w", "--json")[0]["deliveries"])
    peer(w.receiver, None, drain)
    pytest.raises(ringshard.Full, lambda: [sender.send(bytes(1000), 0) for _ in range(9)])
    expect(["receiver-keeps"])


def test_a_reader_in_an_event_loop_counts_as_blocked():
    peer(a.sender, fate="stopped")
    peer(a.receiver, then=lambda end: asyncio.run(end.recv_async()))
    expect(["sender-stopped"])


def test_two_users_look_in_their_own_folders(segments, monkeypatch):
    folders = [segments / f"ringshard-{user}" for user in (1000, 1001, 1002)]
    peer(channel.Queue("mislaid", dir=folders[0]).receiver, then=drain)
    peer(channel.Queue("mislaid", dir=folders[1]).sender, send)
    for folder in folders:
        monkeypatch.setenv("RINGSHARD_DIR", str(folder))
        expect(["other-folder"])


def test_backlogs_deaths_gaps_and_waits_are_counted():
    q, feed = ringshard.Queue(), channel.Broadcast("b", capacity=4096)
    for _ in range(4):
        q.put(np.zeros(1000))
    q.get()
    viewer, sender = feed.receiver(lossy=True), feed.sender()
    pytest.raises(TimeoutError, viewer.recv, 0.05)
    for _ in range(100):
        flood(sender)
    viewer.recv()
    peer(feed.receiver, fate="dead")
    listed = next(one for one in command("ls", "--json") if one["kind"] == "spool")
    assert (
        listed["backlog_items"] == 3
        and 24_000 < listed["backlog_bytes"] < 25_000
        and "3 items" in command("ls")
    )
    series = dict(line.rsplit(" ", 1) for line in command("metrics").splitlines() if not line.startswith("#"))

    def total(family):
        return sum(float(value) for name, value in series.items() if name.startswith(f"ringshard_{family}{{"))

    assert (total("queue_backlog_items"), total("deaths_total")) == (3, 1)
    assert (
        total("reader_missed_messages_total") == viewer.missed == 99
        and total("peer_blocked_seconds_total") >= 0.05
    )


def test_following_as_json_ends_as_one_document():
    sender = a.sender()
    sender.send(np.array([np.nan, 1]))
    follow = [sys.executable, "-m", "ringshard", "dump", "a", "--follow", "--json"]
    with subprocess.Popen(follow, stdout=subprocess.PIPE, text=True) as dump:
        first = dump.stdout.readline()
        sender.send(b"\xff\0")
        dump.terminate()
        records = json.loads(first + dump.stdout.read())
    assert [records[0]["value"], records[1]["hex"]] == [["NaN", 1], "ff00"]


@pytest.mark.skipif(os.geteuid() != 0 and not os.environ.get("CI"), reason="only root can be another user")
def test_a_monitoring_account_can_read_and_no_more(segments, monkeypatch):
    os.chown(segments, -1, 65534)
    segments.chmod(0o2750)
    monkeypatch.setenv("RINGSHARD_GROUP_READ", "1")
    sender, q = a.sender(), ringshard.Queue()
    send(sender), put(q)
    text = """
import contextlib, os, sys, ringshard
from ringshard import _native, channel
os.chdir(os.environ["RINGSHARD_DIR"]), os.setgroups([]), os.setgid(65534), os.setuid(65534)
with contextlib.suppress(PermissionError):
    sys.exit(channel.Queue("a").receiver())
for words in [["dump", "a"], ["ls"], ["doctor"]]:
    _native.main(["ringshard", *words])
"""
    mode = segments.parent.stat().st_mode
    segments.parent.chmod(mode | 0o001)
    try:
        output = subprocess.run([sys.executable, "-c", text], capture_output=True, text=True).stdout
    finally:
        segments.parent.chmod(mode)
    assert all(part in output for part in ['"x"', "1 items"]) and "cannot" not in output, output
