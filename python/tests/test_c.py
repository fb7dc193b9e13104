"""The C library as it is installed, with programs that are built under the sanitizers."""

import json
import mmap
import os
import signal
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import ringshard
from conftest import PATIENCE, ROOT, kill, run, start, until
from ringshard import channel
from ringshard.recording import Recorder
from test_examples import blocks

BUILT = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target"), "debug")
TICK = np.dtype([("id", "u8"), ("price", "f8")])
BOOK = np.dtype(
    [("best", TICK), ("levels", TICK, 2), ("symbol", "S6"), ("depth", "i2"), ("weights", "f4", 2)]
)
TYPES = {1: TICK, 2: BOOK}
KINDS = {1: channel.Queue, 2: channel.Broadcast, 3: channel.WorkQueue}
WARNINGS = "-Wall -Wextra -Wpedantic -Wconversion -Wshadow -Werror"
FLAGS = f"{WARNINGS} -fsanitize=address,undefined -fno-sanitize-recover=all"


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    prefix = tmp_path_factory.mktemp("prefix")
    environment = {**os.environ, "RINGSHARD_BUILT": str(BUILT)}
    subprocess.run([ROOT / "tools/install-c.sh", prefix], env=environment, check=True)

    def build(source):
        program = prefix / source.stem
        compiler = ["c++", "-std=c++17"] if source.suffix == ".cpp" else ["cc", "-std=gnu11"]
        found = [f"-I{prefix}/include", f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib", "-lringshard"]
        if not program.exists():
            subprocess.run([*compiler, *FLAGS.split(), source, "-o", program, *found], check=True)
        return program

    return build


@pytest.fixture
def launch():
    children = []

    def launch(*command):
        children.append(subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True))
        return children[-1]

    yield launch
    for child in children:
        with child:
            child.kill()


@pytest.fixture
def peer(build, launch):
    return lambda *arguments: launch(build(ROOT / "c/tests/peer.c"), *arguments)


def says(child, *lines):
    assert [child.stdout.readline().strip() for _ in lines] == list(lines)


def ends(child, *lines):
    assert child.communicate(timeout=PATIENCE)[0].splitlines() == list(lines) and child.returncode == 0


def tick(id):
    return np.array([(id, 0)], TICK)


def then_sleep(action):
    """A process that keeps what `action` gives."""
    return start(lambda: (action(), signal.pause()))


def test_the_rules_of_the_header(build, launch, lacking, segments):
    ends(launch(lacking, build(ROOT / "c/tests/alone.c")))
    ends(launch(build(ROOT / "c/tests/alone.c")))
    assert os.listdir(segments) == []


def test_the_guards_of_cpp(build, launch, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ticks = channel.Broadcast("ticks", types=TYPES)
    with Recorder(ticks, "rec"), ticks.sender() as sender:
        for id in range(10):
            sender.send(tick(id))
    with ringshard.Table.create("items", 10, 2) as table:
        table.serve()
        ends(launch(build(ROOT / "c/tests/guards.cpp")))
        assert table.pull([9]).tolist() == [[6, 8]]


def test_padding_does_not_compile():
    source = "#include <ringshard.h>\nRS_MESSAGE(Odd, 1, (char, side) (double, price));"
    command = ["cc", "-fsyntax-only", f"-I{ROOT}/c/include", "-xc", "-"]
    assert "Odd has padding" in subprocess.run(command, input=source, text=True, capture_output=True).stderr


@pytest.mark.parametrize("kind", KINDS)
def test_a_sender_is_killed_inside_a_claim(kind, peer):
    with KINDS[kind]("c", types=TYPES).receiver() as receiver:
        sender = peer("send", kind)
        says(sender, "stopped")
        sender.kill()
        book = receiver.recv(PATIENCE)
        if kind == 3:
            with book as message:
                book = message
        assert (
            book.tobytes() == np.array([((7, 9.5), [(1, 1), (2, 2)], b"ACME", -3, [0.25, 4])], BOOK).tobytes()
        )
        with pytest.raises(ringshard.PeerDied, match=f"pid {sender.pid}"):
            receiver.recv(PATIENCE)


@pytest.mark.parametrize("kind", KINDS)
def test_a_sender_hears_of_its_receivers_death(kind, peer):
    receiver = then_sleep(KINDS[kind]("c", types=TYPES).receiver)
    sender = peer("outlive", kind)
    says(sender, "ready")
    kill(receiver)
    ends(sender, f"died {receiver.pid}")


@pytest.mark.parametrize("kind", KINDS)
def test_a_receiver_hears_of_its_senders_death(kind, peer):
    def send():
        sender = KINDS[kind]("c", types=TYPES).sender()
        return sender, sender.send(tick(1)), sender.send(tick(2))

    receiver = peer("receive", kind)
    says(receiver, "ready")
    sender = then_sleep(send)
    says(receiver, "1", "2")
    kill(sender)
    ends(receiver, f"died {sender.pid}")


@pytest.mark.parametrize("kind", KINDS)
def test_a_receiver_is_killed_with_a_message_in_its_hands(kind, peer):
    receiver, ticks = peer("receive", kind), KINDS[kind]("c", types=TYPES)
    says(receiver, "ready")
    with ticks.sender() as sender:
        sender.send(tick(1)), sender.send(tick(0))
        says(receiver, "1", "stopped")
        receiver.kill(), receiver.wait()
        until(lambda: sender.peers() == [])
        if kind == 2:
            for _ in range(1 << 16):
                sender.send(tick(1), PATIENCE)
        else:
            says(peer("receive", kind), "ready", "stopped")


def test_other_fields_are_refused(peer):
    with channel.Queue("c", types={1: np.dtype([("id", "u8"), ("cost", "f8")])}).sender() as sender:
        sender.send(np.zeros(1, [("id", "u8"), ("cost", "f8")]))
        assert "this program has Tick{id:u64,price:f64}" in peer("receive", 1).communicate()[0]


def test_a_server_is_killed(peer):
    server = peer("serve")
    says(server, "ready")
    with channel.Service("c", types=TYPES).client() as client:
        assert client.call(tick(5), timeout=PATIENCE)["id"] == 5
        client.send(tick(0))
        says(server, "5", "stopped")
        server.kill()
        with pytest.raises(ringshard.PeerDied, match=f"pid {server.pid}"):
            client.recv(PATIENCE)


def test_a_client_hears_that_its_request_may_have_been_served(peer, tmp_path):
    def serve():
        server = channel.Service("c", types=TYPES).server()
        server.reply(*server.recv())
        return server, server.recv(copy=False), (tmp_path / "taken").touch()

    server, client = then_sleep(serve), peer("call")
    until((tmp_path / "taken").exists)
    kill(server)
    ends(client, "1", f"died {server.pid} served")


def test_a_rank_outlives_another(peer):
    def join():
        group = ringshard.Group("c", 2, rank=0)
        return group, group.all_reduce(np.array([10, 20], "f4"))

    other, rank = then_sleep(join), peer("rank")
    says(rank, "11 22")
    kill(other)
    ends(rank, f"died {other.pid}")


def test_the_guide(build, launch, tmp_path):
    sources = {
        **dict(zip(["send.c", "receive.c"], blocks("c").values(), strict=True)),
        "both.cpp": next(iter(blocks("cpp").values())),
    }
    for (name, text), lines in zip(sources.items(), [[], ["9.5"] * 3, []], strict=True):
        (tmp_path / name).write_text(text)
        ends(launch(build(tmp_path / name)), *lines)


def test_three_languages_share_a_broadcast(build, launch):
    market = ROOT / "examples/market"
    strategy, reader = launch(BUILT / "examples/market"), launch(sys.executable, market / "reader.py")
    ends(launch(build(market / "feed.cpp")))
    ends(strategy, "bought 200")
    ends(reader, "mean 104.5")


@pytest.mark.parametrize("length", [-24, 0], ids=["tryClaim", "write"])
def test_a_bare_lane_is_recovered(length, segments):
    def command(line, code=0):
        return run("-m", "ringshard", *line.split(), code=code).stdout

    def write(length, id):
        """What Agrona's writer leaves: the tail first, and the length last."""
        (tail,) = struct.unpack_from("q", ring, 4096 + 128)
        struct.pack_into("q", ring, 4096 + 128, tail + 24)
        struct.pack_into("iiQdq", ring, tail, length, 1, id, 0, 0)

    lane = json.loads(command("lane reserve c --capacity 4KiB"))
    assert json.loads(command("lane show c")) == lane
    with open(lane["path"], "r+b") as file, channel.Queue("c", types=TYPES).receiver() as receiver:
        ring = mmap.mmap(file.fileno(), lane["bytes"], offset=lane["offset"])
        write(24, 1), write(length, 2)
        assert receiver.recv(PATIENCE)["id"] == 1
        if length:
            write(24, 3)
        assert "has not finished a message" in command("doctor c", code=1)
        assert [command("lane recover c")[:7] for _ in range(2)] == ["dropped", "nothing"]
        if not length:
            write(24, 3)
        assert receiver.recv(PATIENCE)["id"] == 3
        command("lane release c")
        assert list(receiver) == []
    command("lane release c", code=1)
    assert os.listdir(segments) == []
