"""Runs PyTorch's own `DistributedTest`, as it is run for Gloo, with this backend in Gloo's place.

A test that fails is run again on Gloo. The exit code is 1 if Gloo passes one that is not in `EXPECTED`.
Arguments keep only the tests whose names contain one of them.
"""

import multiprocessing
import os
import sys
import tempfile
import time
import traceback
import unittest
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from datetime import timedelta
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import Any

RANKS = 3
os.environ.update(BACKEND="gloo", WORLD_SIZE=str(RANKS), MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo")

import ringshard.torch  # noqa: E402, F401
import torch  # noqa: E402
import torch._dynamo  # noqa: E402 (or each rank would import it)
import torch.distributed as dist  # noqa: E402
from torch.testing._internal import common_distributed  # noqa: E402
from torch.testing._internal.distributed import distributed_test  # noqa: E402

PATIENCE_S = 90
SKIPS = {skip.exit_code for skip in common_distributed.TEST_SKIPS.values()}
EXPECTED = {
    "test_get_backend": "it tests Gloo's name",
    "test_monitored_barrier_*": "it tests Gloo's wording, and before 2.14 the call is reserved for Gloo",
}


class Suite(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):  # type: ignore[misc]
    pass


def substitute(backend: str) -> None:
    c10d = dist.distributed_c10d

    def replaced(function: Any, place: int, *arguments: Any, **named: Any) -> Any:
        if named.get("backend") == "gloo":
            named["backend"] = backend
        given = [backend if index == place and one == "gloo" else one for index, one in enumerate(arguments)]
        return function(*given, **named)

    for name, place in [("init_process_group", 0), ("new_group", 2)]:
        function = partial(replaced, getattr(c10d, name), place)
        setattr(c10d, name, function)
        setattr(dist, name, function)


def play(name: str, backend: str, rank: int, folder: str) -> None:
    log = os.open(f"{folder}/log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    torch.set_num_threads(1)
    substitute(backend)
    test = Suite(name)
    test.rank, test.file_name = rank, f"{folder}/store"
    limit = distributed_test.CUSTOM_PG_TIMEOUT.get(name, distributed_test.default_pg_timeout)
    dist.init_process_group(
        "gloo", init_method=test.init_method, world_size=RANKS, rank=rank, timeout=timedelta(seconds=limit)
    )
    test._barrier()
    try:
        getattr(test, name)()
    except unittest.SkipTest:
        sys.exit(min(SKIPS))
    except Exception:
        traceback.print_exc()
        os._exit(1)
    test._barrier()
    dist.destroy_process_group()


def run(name: str, backend: str) -> tuple[str, str]:
    """The verdict, and what the ranks printed."""
    if getattr(getattr(Suite, name), "__unittest_skip__", False):
        return "skipped", ""
    common_distributed.initialize_temp_directories()
    distributed_test.Barrier.init()
    with tempfile.TemporaryDirectory() as folder:
        context, deadline = multiprocessing.get_context("fork"), time.monotonic() + PATIENCE_S
        ranks = [context.Process(target=play, args=(name, backend, rank, folder)) for rank in range(RANKS)]
        for rank in ranks:
            rank.start()
        while time.monotonic() < deadline and {rank.exitcode for rank in ranks} in ({None}, {None, 0}):
            time.sleep(0.02)
        codes = {rank.exitcode for rank in ranks}
        for rank in ranks:
            rank.kill()
            rank.join()
        common_distributed.cleanup_temp_dir()
        verdict = "passed" if codes == {0} else "skipped" if codes & SKIPS else "failed"
        return verdict, Path(folder, "log").read_text()


def judge(name: str) -> str:
    verdict, log = run(name, "ringshard")
    if verdict != "failed":
        return verdict
    if run(name, "gloo")[0] != "passed":
        return "not passed by Gloo either"
    reason = next((reason for pattern, reason in EXPECTED.items() if fnmatch(name, pattern)), None)
    print(f"{name}: {reason or log[-3000:]}", flush=True)
    return "failed as expected" if reason else "failed"


if __name__ == "__main__":
    names = [name for name in dir(Suite) if name.startswith("test_")]
    names = [name for name in names if any(part in name for part in sys.argv[1:] or [""])]
    # The tests sleep more than they compute.
    with ProcessPoolExecutor(4, multiprocessing.get_context("fork")) as pool:
        verdicts = Counter(pool.map(judge, names))
    print(
        f"PyTorch {torch.__version__}:",
        ", ".join(f"{count} {verdict}" for verdict, count in verdicts.items()),
    )
    sys.exit("failed" in verdicts or "passed" not in verdicts)
