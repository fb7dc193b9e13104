import gc
import importlib
import multiprocessing
import os
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

import pytest

PATIENCE = 60
METHODS = ["fork", "spawn", "forkserver"]
ROOT = Path(__file__).parents[2]
# A shell ignores it in a job that it starts in the background, and children would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def segments(monkeypatch, tmp_path):
    """A segment folder and a TMPDIR of the test's own."""
    folder = Path(tempfile.mkdtemp(prefix="pytest-", dir=os.environ.get("RINGSHARD_DIR", "/dev/shm")))
    monkeypatch.setenv("RINGSHARD_DIR", str(folder))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    marks = set(Path("/dev/shm").glob("__KMP_REGISTERED_LIB_*"))
    yield folder
    for child in multiprocessing.active_children():
        child.kill()
        child.join()
    gc.collect()
    shutil.rmtree(folder)
    # OpenMP's runtime leaves one of these for each process of PyTorch's that is forked or killed.
    for mark in set(Path("/dev/shm").glob("__KMP_REGISTERED_LIB_*")) - marks:
        if not Path("/proc", mark.name.split("_")[5]).exists():
            mark.unlink(missing_ok=True)


def start(target, *args, method="fork"):
    child = multiprocessing.get_context(method).Process(target=target, args=args)
    child.start()
    return child


def finish(*children):
    for child in children:
        child.join(PATIENCE)
        assert child.exitcode == 0


def kill(child):
    child.kill()
    child.join()


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def run(*arguments, code=0, **options):
    """Runs Python, and returns what it printed."""
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=3 * PATIENCE, **options)
    assert done.returncode == code, done.stdout + done.stderr
    return done


def script(folder, text):
    path = folder / "script.py"
    path.write_text(textwrap.dedent(text))
    return path


def need_torch():
    """Outside CI, a missing PyTorch only skips."""
    if os.environ.get("CI"):
        return importlib.import_module("torch")
    return pytest.importorskip("torch", reason="PyTorch is not installed, so its tests are skipped")


@pytest.fixture(scope="session")
def lacking(tmp_path_factory):
    """A program that runs another without the calls that gVisor lacks."""
    program = tmp_path_factory.mktemp("lacking") / "missing_calls"
    subprocess.run(["cc", "-Wall", "-Werror", ROOT / "tools/missing_calls.c", "-o", program], check=True)
    return program


def small_queue(*arguments, kind=None):
    """A queue whose buffers have 512 KiB, so that larger items spill."""
    import ringshard

    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (41 << 20, before[1]))
    try:
        return (kind or ringshard.Queue)(*arguments)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
