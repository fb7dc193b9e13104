"""`ringshard.torch.DataLoader` beside PyTorch's: the CPU for each batch over all processes, with two workers.

The trainer reads every byte. Each figure is the median of interleaved passes, in the steady state.
"""

import argparse
import io
import os
import signal
import statistics
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import ringshard
import ringshard.torch
import torch
from PIL import Image
from torch.utils import data

PASS_S = 1.0
WARM_BATCHES = 12
LOADERS: Any = ringshard.torch.DataLoader, data.DataLoader


class Samples:
    def __init__(self, make: Callable[[int], Any]) -> None:
        self.make = make

    def __len__(self) -> int:
        return 1 << 40

    def __getitem__(self, index: int) -> Any:
        return self.make(index % 64)


def augmented(image: Any) -> Any:
    top, left = torch.randint(32, (2,)).tolist()
    image = image[:, top : top + 224, left : left + 224]
    return (image.flip(2) if torch.rand(()) < 0.5 else image).float().sub_(114).div_(58)


def jpeg(seed: int) -> bytes:
    coarse = Image.fromarray(np.random.default_rng(seed).integers(0, 256, (48, 64, 3), np.uint8))
    coarse.resize((500, 375)).save(file := io.BytesIO(), "JPEG", quality=90)
    return file.getvalue()


def decoded(file: bytes) -> Any:
    return augmented(
        torch.from_numpy(np.array(Image.open(io.BytesIO(file)).resize((256, 256)))).permute(2, 0, 1)
    )


def numpy_collate(samples: list[dict[str, Any]]) -> dict[str, Any]:
    return {key: np.stack([sample[key] for sample in samples]) for key in samples[0]}


def cases() -> Iterator[tuple[str, Callable[[int], Any], int, Any]]:
    """Each has a name, its samples, its batch size, and the peer's `collate_fn`."""
    small, large = (list(torch.randint(256, (64, 3, side, side), dtype=torch.uint8)) for side in (224, 256))
    floats, files = [image.float() for image in small], [jpeg(seed) for seed in range(64)]
    yield "ready images, uint8", lambda index: (small[index], index), 64, None
    yield "ready images, float32", lambda index: (floats[index], index), 64, None
    yield "crop, flip, normalise", lambda index: (augmented(large[index]), index), 64, None
    yield "JPEG decoding", lambda index: (decoded(files[index]), index), 64, None
    for name, keys, width in [("three token tensors", 3, 128), ("40 small tensors", 40, 16)]:
        tensors = [{f"key{key}": torch.randint(1000, (width,)) for key in range(keys)} for _ in range(64)]
        arrays = [{key: tensor.numpy() for key, tensor in sample.items()} for sample in tensors]
        yield name, tensors.__getitem__, 32, None
        yield f"{name}, as NumPy", arrays.__getitem__, 32, numpy_collate


def read(batch: Any) -> None:
    for part in batch.values() if isinstance(batch, dict) else batch:
        (part if isinstance(part, np.ndarray) else part.numpy()).view(np.uint64).max()


def cpu_s(iterator: Any) -> float:
    # The kernel's clock for another process's CPU time.
    workers = [time.clock_gettime(~worker.pid << 3 | 2) for worker in iterator._workers]
    return time.process_time() + sum(workers)


def measure(loader: Any) -> tuple[float, float, float]:
    """The CPU's milliseconds for each batch, the batches a second, and the milliseconds until the first."""
    started = time.perf_counter()
    read(next(iterator := iter(loader)))
    first = time.perf_counter() - started
    for _ in range(WARM_BATCHES):
        read(next(iterator))
    started, before, count = time.perf_counter(), cpu_s(iterator), 0
    while time.perf_counter() < started + PASS_S or count < 16:
        read(next(iterator))
        count += 1
    return 1e3 * (cpu_s(iterator) - before) / count, count / (time.perf_counter() - started), 1e3 * first


def compare(passes: int, only: str) -> None:
    print(f"{'':32}{'CPU ms a batch':>26}{'batches/s':>18}{'first batch, ms':>18}")
    for name, make, size, collate_fn in cases():
        if only in name:
            loaders = [
                kind(Samples(make), size, num_workers=2, collate_fn=collate, multiprocessing_context="fork")
                for kind, collate in zip(LOADERS, (None, collate_fn), strict=True)
            ]
            results = zip(*([measure(loader) for loader in loaders] for _ in range(passes)), strict=True)
            ours, peer = (
                [statistics.median(figure) for figure in zip(*rows, strict=True)] for rows in results
            )
            figures = f"{ours[1]:9.0f}{peer[1]:9.0f}{ours[2]:9.0f}{peer[2]:9.0f}"
            print(f"{name:32}{ours[0]:9.2f}{peer[0]:9.2f}{peer[0] / ours[0]:7.1f}x{figures}", flush=True)


def recovery() -> None:
    """The longest gap between batches after a kill, where a batch takes no time."""
    iterator, gaps = iter(LOADERS[0](Samples(int), num_workers=2, multiprocessing_context="fork")), []
    warnings.simplefilter("ignore", RuntimeWarning)
    for _ in range(20):
        os.kill(iterator._workers[0].pid, signal.SIGKILL)
        times = [time.perf_counter()] + [(next(iterator), time.perf_counter())[1] for _ in range(20)]
        gaps.append(1e3 * max(np.diff(times)))
    print(f"from a worker's death to the next batch: {min(gaps):.0f} to {max(gaps):.0f} ms")


def private_bytes() -> int:
    lines = Path("/proc/self/smaps_rollup").read_text().splitlines()
    return 1024 * sum(int(line.split()[1]) for line in lines if line.startswith("Private"))


def list_memory() -> None:
    def grown(_index: int) -> int:
        before = private_bytes()
        assert sum(len(record["text"]) for record in records) == 10**9
        return private_bytes() - before

    records: Any = ringshard.SharedList({"id": index, "text": f"{index:1000}"} for index in range(10**6))
    with records:
        loader = LOADERS[0](Samples(grown), None, sampler=[0], num_workers=1, multiprocessing_context="fork")
        print(f"a worker's private memory grows by {next(iter(loader)) / 1e6:.1f} MB over a list of 1 GB")


if __name__ == "__main__":
    # Otherwise glibc gives back, and faults in again, the memory of every image.
    if "MALLOC_TRIM_THRESHOLD_" not in os.environ:
        os.environ.update(MALLOC_TRIM_THRESHOLD_=str(1 << 31), MALLOC_MMAP_THRESHOLD_=str(1 << 30))
        os.execv(sys.executable, [sys.executable, *sys.argv])
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="the cases whose names have this in them")
    parser.add_argument("--passes", type=int, default=5)
    args = parser.parse_args()
    torch.set_num_threads(1)
    compare(args.passes, args.only)
    if not args.only:
        recovery()
        list_memory()
