"""Limited hosts, and what the package may assume of the process that it is in."""

import bz2
import glob
import gzip
import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
import ringshard
from conftest import PATIENCE, ROOT, finish, need_torch, run, script, small_queue, start, until
from ringshard import channel, word2vec
from ringshard.recording import Recorder

PYTHON = [sys.executable]
COMMAND = [*PYTHON, "-m", "ringshard"]
EVERYTHING = """
import multiprocessing, numpy as np, ringshard
from ringshard import channel

queue, ticks = ringshard.Queue(), channel.Queue("ticks")
with ticks.sender() as sender, ticks.receiver() as receiver:
    sender.send(b"tick")
    child = multiprocessing.get_context("fork").Process(target=queue.put, args=(np.ones(1 << 18),))
    child.start()
    assert queue.get(timeout=60).sum() == 1 << 18 and receiver.recv(60) == b"tick"
    child.join()
with ringshard.Table.create("items", 10, 2) as table:
    table.serve()
    table.push([1], [[1, 2]], "add"), table.flush()
    assert table.pull([1]).tolist() == [[1, 2]]
"""


def output(*command, code=0):
    done = subprocess.run(command, capture_output=True, text=True, timeout=3 * PATIENCE)
    assert done.returncode == code, done.stdout + done.stderr
    return done.stdout + done.stderr


def test_without_the_calls_that_gvisor_lacks(lacking, tmp_path, segments):
    output(lacking, *PYTHON, script(tmp_path, EVERYTHING))
    output(lacking, *COMMAND, "demo")
    assert "all is well" in output(lacking, *COMMAND, "doctor")
    assert os.listdir(segments) == []


def test_pytorch_without_those_calls(lacking, segments):
    need_torch()
    output(lacking, *PYTHON, ROOT / "examples/loader.py")
    output(lacking, *PYTHON, ROOT / "examples/ddp.py")
    assert os.listdir(segments) == []


def test_missing_locks_are_named(lacking, segments):
    for arguments in (["recv", "q"], ["doctor"]):
        assert "open-file-description locks" in output(lacking, "--no-locks", *COMMAND, *arguments, code=1)
    assert os.listdir(segments) == []


def test_a_dead_makers_draft_is_swept(segments):
    (segments / ".draft.0123").write_bytes(b"half made")
    run("-c", "import ringshard; ringshard.Queue()")
    assert os.listdir(segments) == []


@pytest.mark.parametrize(
    "setting",
    [
        "[signal.signal(one, signal.SIG_DFL) for one in (signal.SIGPIPE, signal.SIGXFSZ)]",
        "signal.signal(signal.SIGALRM, lambda *_: None); signal.setitimer(signal.ITIMER_REAL, 0.002, 0.002)",
        "signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())",
        "os.close(0); os.close(1)",
        "os.umask(0o777)",
        "os.environ.pop('PATH'); os.environ['PYTHONHOME'] = '/nowhere'",
        "os.mkdir('gone'); os.chdir('gone'); os.rmdir('../gone')",
        "sys.executable = '/bin/false'",
        "resource.setrlimit(resource.RLIMIT_AS, (6 << 30, 6 << 30))",
        "resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 30, 1 << 30))",
    ],
)
def test_a_host_program_may_do_this(setting, tmp_path):
    lines = ["import os, resource, signal, sys, numpy", setting, EVERYTHING, "signal.setitimer(0, 0)"]
    run(script(tmp_path, "\n".join(lines)), cwd=tmp_path)


@pytest.mark.parametrize(("limit", "words"), [("FSIZE", "ulimit -f"), ("AS", "ulimit -v")])
def test_a_limit_is_named_with_the_size(limit, words):
    code = f"""
        import resource, signal, ringshard.channel
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_{limit}, (4 << 30, 4 << 30))
        ringshard.channel.Queue("q", capacity=64 << 20).sender()
    """
    message = run("-c", textwrap.dedent(code), code=1).stderr.splitlines()[-2]
    assert words in message and "8.3 GiB" in message


def test_a_frozen_application_is_not_started_again(monkeypatch):
    monkeypatch.setattr(sys, "frozen", True, raising=False)
    with pytest.raises(ringshard.Error, match="set_executable"):
        word2vec.train([["a", "b"]] * 50, dim=4)


def test_a_child_keeps_its_queue_without_the_folder_or_its_user(segments):
    def put():
        if os.geteuid() == 0:
            os.setuid(65534)
        queue.put(queue.get() + 1)

    queue = ringshard.Queue()
    queue.put(1)
    (segments / os.listdir(segments)[0]).unlink()
    finish(start(put))
    assert queue.get(timeout=PATIENCE) == 2


def test_closing_a_used_queue_frees_it(segments):
    queue = ringshard.JoinableQueue()
    queue.put(1), queue.get(), queue.task_done(), queue.close()
    held = [os.path.realpath(path) for path in glob.glob("/proc/self/fd/*")]
    assert os.listdir(segments) == [] and not [path for path in held if path.startswith(str(segments))]
    assert queue.qsize() == 0 and queue.join() is None
    with pytest.raises(ValueError, match="closed"):
        queue.put(1)


def test_closing_anything_else_unmaps_it(segments, tmp_path):
    ticks, tasks, calls = channel.Broadcast("ticks"), channel.WorkQueue("tasks"), channel.Service("calls")
    kept = [Recorder(ticks, tmp_path), ticks.sender(), ticks.receiver(), tasks.sender(), tasks.receiver()]
    kept += [calls.server(), calls.client(), ringshard.Pool("pool"), ringshard.Group("group", 1, rank=0)]
    kept += [ringshard.Table.create("table", 4, 4)]
    assert str(segments) in Path("/proc/self/maps").read_text()
    for one in kept:
        one.close()
    # The thread that watches for deaths lets go a moment later.
    until(lambda: str(segments) not in Path("/proc/self/maps").read_text())


def test_large_items_stay_in_memory(tmp_path):
    queue = ringshard.Queue()
    if os.statvfs(os.environ["RINGSHARD_DIR"]).f_bavail * 4096 < 2 << 30:
        pytest.skip("the folder has no room to spare")
    for _ in range(3):
        queue.put(np.ones(77 << 20, np.uint8))
        assert os.listdir(tmp_path) == [] and queue.get().size == 77 << 20


def test_removed_spill_files_lose_only_their_items(tmp_path):
    code = """
        import glob, os, resource, ringshard
        resource.setrlimit(resource.RLIMIT_FSIZE, (40 << 20, 40 << 20))
        queue, got = ringshard.Queue(), []
        for number in range(8):
            if number == 6:
                [os.unlink(path) for path in glob.glob(os.environ["TMPDIR"] + "/*/1.[01]")]
            queue.put(bytes([number]) * (1500 << 10 if number != 2 else 1))
        while not queue.empty():
            try:
                got.append(queue.get()[0])
            except ringshard.Corrupt:
                got.append(None)
        print(got)
    """
    assert run("-c", textwrap.dedent(code)).stdout == "[None, None, 2, None, None, None, 6, 7]\n"


def test_a_damaged_spilled_item_is_found(tmp_path):
    queue = small_queue()
    queue.put(bytes(2 << 20)), queue.put("later")
    with open(next(tmp_path.glob("*/1.0")), "r+b") as file:
        file.seek(1 << 20), file.write(b"x")
    with pytest.raises(ringshard.Corrupt, match="damaged"):
        queue.get()
    assert queue.get() == "later"


def test_compressed_vectors_are_written_as_named(tmp_path):
    vectors = word2vec.Vectors(["a", "b"], np.eye(2))
    for plain, ending, codec in [("v.bin", ".gz", gzip), ("v.txt", ".bz2", bz2)]:
        vectors.save(tmp_path / plain), vectors.save(tmp_path / (plain + ending))
        assert codec.decompress((tmp_path / (plain + ending)).read_bytes()) == (tmp_path / plain).read_bytes()
    with pytest.raises(ringshard.Error, match="not written as"):
        vectors.save(tmp_path / "v.xz")


def test_errors_have_pythons_names():
    with pytest.raises(ValueError, match="lower min_count"):
        word2vec.train([["a", "b"]])


def test_a_rank_that_is_ended_keeps_what_it_printed(monkeypatch, tmp_path):
    code = """
        import os, ringshard, signal
        print("rank", os.environ["ROLE_RANK"], "of", os.environ["CUDA_VISIBLE_DEVICES"])
        group = ringshard.Group.from_env()
        group.barrier()
        signal.pause() if group.rank == 0 else exit(1)
    """
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    output(*COMMAND, "resources", "set", "gpus:{4,5}")
    log = output(
        *COMMAND,
        "run",
        "-n",
        "2",
        "--resources",
        "gpus:1",
        "--prefix",
        "--",
        *PYTHON,
        script(tmp_path, code),
        code=1,
    )
    assert "rank 0 of 4" in log and "rank 1 of 5" in log


def test_sigterm_to_a_whole_group_restarts_no_shard():
    command = [*COMMAND, "shard", "t", "--rows", "8", "--columns", "2", "--shards", "2"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, process_group=0) as server:
        assert server.stdout.readline().startswith(b"ready")
        os.killpg(server.pid, signal.SIGTERM)
        assert server.communicate(timeout=PATIENCE)[1] == b"" and server.returncode == 0


def test_a_usage_error_prints_no_controls():
    assert output(*COMMAND, "ls", "--\x9b2J\u202e", code=2).isascii()
