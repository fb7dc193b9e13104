"""Served tables through PyTorch, against FBGEMM; keyed and half rows against plain ones; and a save's pause.

A step is a forward pass, a backward pass and a flush, on 26 tables of 100,000 by 64 with summed bags, a batch
of 2,048, and scattered ids from Zipf(1.05). All contestants get the same batches, and must end with the same
rows.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from ringshard import Collection, Optimizer, Table, TableSpec
from ringshard.torch import EmbeddingBagCollection, TableOptimizer

TABLES, ROWS, COLUMNS, BATCH, RATE, EPSILON = 26, 100_000, 64, 2048, 0.05, 1e-8
STEPS = 8
RANDOM = np.random.default_rng(1)
Step = Callable[[torch.Tensor], None]


def zipf(rows: int, *shape: int) -> NDArray[np.int64]:
    weights = np.arange(1, rows + 1) ** -1.05
    return RANDOM.permutation(rows)[RANDOM.choice(rows, shape, p=weights / weights.sum())]


def fbgemm(gradient: torch.Tensor, size: int, threads: int) -> tuple[Step, Callable[[], Any]]:
    from fbgemm_gpu.split_embedding_configs import EmbOptimType
    from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation
    from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
        ComputeDevice,
        SplitTableBatchedEmbeddingBagsCodegen,
    )

    specs = [(ROWS, COLUMNS, EmbeddingLocation.HOST, ComputeDevice.CPU)] * TABLES
    module = SplitTableBatchedEmbeddingBagsCodegen(
        specs, optimizer=EmbOptimType.EXACT_ROWWISE_ADAGRAD, learning_rate=RATE, eps=EPSILON
    )
    for weights in module.split_embedding_weights():
        weights.fill_(0.5)
    offsets = torch.arange(TABLES * BATCH + 1) * size

    def step(ids: torch.Tensor) -> None:
        torch.set_num_threads(threads)
        module(ids.flatten(), offsets).backward(gradient)

    return step, lambda: module.split_embedding_weights()[-1].numpy()


def ours(
    stack: ExitStack, gradient: torch.Tensor, threads: int = 2, has_optimizer: bool = False, **options: Any
) -> tuple[Step, Callable[[], Any]]:
    specs = {str(index): TableSpec(ROWS, COLUMNS, **options) for index in range(TABLES)}
    name, rule = f"tables.{os.urandom(4).hex()}", Optimizer.row_adagrad(RATE, eps=EPSILON)
    tables = stack.enter_context(Collection.create(name, specs, optimizer=rule, init=0.5))
    tables.serve()
    module = EmbeddingBagCollection(tables)
    optimizer = TableOptimizer(module) if has_optimizer else None

    def step(ids: torch.Tensor) -> None:
        torch.set_num_threads(threads)
        module(dict(zip(specs, ids, strict=True))).backward(gradient)
        if optimizer:
            optimizer.step()
            optimizer.zero_grad()
        tables.flush()

    return step, lambda: tables[str(TABLES - 1)].pull(np.arange(ROWS))


def compare(contestants: dict[str, Callable[[], object]], passes: int) -> dict[str, float]:
    """The median seconds of each, after one pass to warm up."""
    seconds: dict[str, list[float]] = {name: [] for name in contestants}
    for _ in range(passes + 1):
        for name, contestant in contestants.items():
            # The last one's threads must have gone to sleep. Those of LLVM's OpenMP spin for 0.2 s.
            time.sleep(0.25)
            started = time.perf_counter()
            contestant()
            seconds[name].append(time.perf_counter() - started)
    return {name: statistics.median(each[1:]) for name, each in seconds.items()}


def steps(size: int, passes: int) -> None:
    batches = torch.from_numpy(zipf(ROWS, STEPS, TABLES, BATCH, size))
    gradient = torch.randn(BATCH, TABLES * COLUMNS)
    with ExitStack() as stack:
        made = {
            "FBGEMM, 1 thread": fbgemm(gradient, size, 1),
            "FBGEMM, 2 threads": fbgemm(gradient, size, 2),
            "ringshard, 1 thread": ours(stack, gradient, 1),
            "ringshard, 2 threads": ours(stack, gradient),
            "TableOptimizer, 1 thread": ours(stack, gradient, 1, has_optimizer=True),
            "keyed": ours(stack, gradient, keyed=True),
            "bfloat16": ours(stack, gradient, dtype="bfloat16"),
        }
        runs = {name: (lambda step=step: [step(ids) for ids in batches]) for name, (step, _) in made.items()}
        seconds = compare(dict(runs), passes)
        peer = min(seconds["FBGEMM, 1 thread"], seconds["FBGEMM, 2 threads"])
        for name, (_, rows) in made.items():
            error = np.abs(rows() - made["FBGEMM, 1 thread"][1]()).mean()
            assert error < (0.01 if name == "bfloat16" else 1e-5), (name, error)
            print(
                f"bags of {size:<3} {name:<24} {1e3 * seconds[name] / STEPS:6.1f} ms  "
                f"{peer / seconds[name]:.2f}x"
            )


def calls(passes: int) -> None:
    """Pulls and pushes of 4,096 ids, on a million rows that all exist."""
    rows, values = 1_000_000, RANDOM.standard_normal((4096, COLUMNS), np.float32)
    batches, keys = zipf(rows, 200, 4096), RANDOM.integers(-(2**63), 2**63 - 1, rows)
    kinds: dict[str, dict[str, Any]] = {
        "plain": {},
        "keyed": {"keyed": True},
        "bfloat16": {"dtype": "bfloat16"},
    }
    with ExitStack() as stack:
        pulls: dict[str, Callable[[], object]] = {}
        pushes: dict[str, Callable[[], object]] = {}
        for name, options in kinds.items():
            table = Table.create(
                f"{name}.{os.getpid()}", rows, COLUMNS, optimizer=Optimizer.row_adagrad(RATE), **options
            )
            stack.enter_context(table).serve()
            ids = keys if table.keyed else np.arange(rows)
            table.push(ids, np.ones((rows, COLUMNS), np.float32), "assign")
            table.flush()

            def pull(table: Table = table, own: Any = ids[batches]) -> None:
                for batch in own:
                    table.pull(batch)

            def push(table: Table = table, own: Any = ids[batches]) -> None:
                for batch in own:
                    table.push(batch, values)
                table.flush()

            pulls[name], pushes[name] = pull, push
        for call, contestants in [("pull", pulls), ("push", pushes)]:
            seconds = compare(contestants, passes)
            for name, each in seconds.items():
                print(
                    f"{call} {name:<9} {batches.size / each / 1e6:6.1f} M rows/s  "
                    f"{seconds['plain'] / each:.2f}x"
                )


def pause(passes: int) -> None:
    """The longest push and flush of 1,024 evenly spread rows, while another process saves 2 GB."""
    rows, name = 8_000_000, f"pause.{os.getpid()}"
    values, longest = np.ones((1024, COLUMNS), np.float32), []
    with Table.create(name, rows, COLUMNS) as table, tempfile.TemporaryDirectory() as folder:
        table.serve()
        table.flush()
        for _ in range(passes):
            saver, times = (
                subprocess.Popen([sys.executable, "-m", "ringshard", "save", name, f"{folder}/saved"]),
                [],
            )
            while saver.poll() is None:
                ids, started = RANDOM.integers(rows, size=1024), time.perf_counter()
                table.push(ids, values, "add")
                table.flush()
                times.append(time.perf_counter() - started)
            assert saver.returncode == 0
            longest.append(f"{1e3 * max(times):.1f} ms of {len(times)}")
    print("the longest push while 2 GB are saved:", ", ".join(longest))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--passes", type=int, default=7)
    parser.add_argument("--only", choices=["steps", "calls", "pause"])
    arguments = parser.parse_args()
    # One contestant has an optimizer, and the others step in their backward passes on purpose.
    warnings.filterwarnings("ignore", ".*not accumulated")
    if arguments.only in (None, "steps"):
        steps(1, arguments.passes)
        steps(10, arguments.passes)
    if arguments.only in (None, "calls"):
        calls(arguments.passes)
    if arguments.only in (None, "pause"):
        pause(min(3, arguments.passes))


if __name__ == "__main__":
    main()
