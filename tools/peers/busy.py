"""Keeping cores busy during a benchmark."""

import contextlib
import os
import subprocess
from collections.abc import Iterable, Iterator


@contextlib.contextmanager
def busy_loops(cores: Iterable[int]) -> Iterator[None]:
    # Each ends by itself if this process is killed.
    loop = f"while kill -0 {os.getpid()}; do i=0; while [ $((i += 1)) -lt 100000 ]; do :; done; done"
    loops = [subprocess.Popen(["taskset", "-c", str(core), "sh", "-c", loop]) for core in cores]
    try:
        yield
    finally:
        for process in loops:
            process.kill()
            process.wait()
