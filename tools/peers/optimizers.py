"""Compares a served table's optimizers with PyTorch's: first their results, and then their speed."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.synchronize import Barrier
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file

ROOT = Path(__file__).resolve().parents[2]
CORES = sorted(os.sched_getaffinity(0))[:2]

# As a share of a tensor's largest value. An f32 rounds by 6e-8, and a run has 200 steps.
TOLERANCE = 1e-5
RATES = [0.05] * 100 + [0.02] * 100
# The rows span several shards, and the columns end in part of a vector.
SHAPE = (100, 37)

COLUMNS = 64
BATCH = 1024
DISTINCT_IDS = 1 << 22

# The settings are those of replay.rs. The names are those of the state, in a checkpoint's order.
OPTIMIZERS: dict[str, tuple[Callable[[torch.Tensor], torch.optim.Optimizer], list[str]]] = {
    "sgd": (lambda weight: torch.optim.SGD([weight]), []),
    "sgd-momentum": (
        lambda weight: torch.optim.SGD([weight], momentum=0.9, weight_decay=0.01),
        ["momentum_buffer"],
    ),
    "adagrad": (lambda weight: torch.optim.Adagrad([weight]), ["sum"]),
    "adam": (lambda weight: torch.optim.SparseAdam([weight]), ["exp_avg", "exp_avg_sq"]),
}

Push = tuple[torch.Tensor, torch.Tensor]


def sparse(push: Push, weight: torch.Tensor) -> torch.Tensor:
    ids, gradients = push
    return torch.sparse_coo_tensor(ids[None], gradients, weight.shape)


def make_pushes(has_every_row: bool) -> Iterator[Push]:
    for _ in RATES:
        ids = (SHAPE[0] * torch.rand(64) ** 3).long()
        if has_every_row:
            ids = torch.cat([ids, torch.randperm(SHAPE[0])])
        yield ids, torch.randn(len(ids), SHAPE[1])


def by_torch(name: str, first: torch.Tensor, pushes: list[Push]) -> dict[str, torch.Tensor]:
    weight = first.clone()
    if name == "row-adagrad":
        total = torch.zeros(len(weight), 1)
        for rate, push in zip(RATES, pushes, strict=True):
            gradient = sparse(push, weight).to_dense()
            total += gradient.square().mean(dim=1, keepdim=True)
            weight -= rate * gradient / (total.sqrt() + 1e-10)
        return {"weight": weight, "sum": total}
    make, states = OPTIMIZERS[name]
    optimizer = make(weight)
    for rate, push in zip(RATES, pushes, strict=True):
        optimizer.param_groups[0]["lr"] = rate
        # PyTorch's weight decay takes no sparse gradient.
        weight.grad = sparse(push, weight).to_dense() if name == "sgd-momentum" else sparse(push, weight)
        optimizer.step()
    return {"weight": weight} | {state: optimizer.state[weight][state] for state in states}


def by_ringshard(build: Path, name: str, first: torch.Tensor, pushes: list[Push]) -> list[torch.Tensor]:
    lines: list[object] = []
    for step, (ids, gradients) in enumerate(pushes):
        if step == 0 or RATES[step] != RATES[step - 1]:
            lines.append(RATES[step])
        lines.append([ids.tolist(), gradients.flatten().tolist()])
    with tempfile.TemporaryDirectory() as folder:
        before, after = f"{folder}/before.safetensors", f"{folder}/after.safetensors"
        save_file({"weight": first}, before)
        text = "\n".join(json.dumps(line) for line in lines)
        subprocess.run([build / "examples/replay", name, before, after], input=text, text=True, check=True)
        saved = load_file(after)
    states = saved["optimizer.state"].split(SHAPE[1], dim=1) if "optimizer.state" in saved else []
    return [saved["weight"], *states]


def compare_values(build: Path) -> bool:
    print(f"{'optimizer':<14}{'tensor':<17}{'largest difference':>18}{'of largest value':>18}")
    agrees = True
    for name in [*OPTIMIZERS, "row-adagrad"]:
        torch.manual_seed(1)
        # PyTorch's momentum also moves the rows that get no gradient.
        first, pushes = torch.randn(SHAPE), list(make_pushes(has_every_row=name == "sgd-momentum"))
        expected, found = by_torch(name, first, pushes), by_ringshard(build, name, first, pushes)
        for (tensor, theirs), ours in zip(expected.items(), found, strict=True):
            difference = float((ours - theirs).abs().max())
            share = difference / float(theirs.abs().max())
            is_close = ours.shape == theirs.shape and share <= TOLERANCE
            print(f"{name:<14}{tensor:<17}{difference:>18.1e}{share:>18.1e}{'' if is_close else '  DIFFERS'}")
            agrees &= is_close
    return agrees


# What the timed processes inherit.
shared: tuple[torch.optim.Optimizer, torch.Tensor, Barrier]


def time_steps(rank: int, seconds: float) -> float:
    """One process's rows per second, with only the step timed."""
    optimizer, batches, barrier = shared
    os.sched_setaffinity(0, {CORES[rank % len(CORES)]})
    weight, gradients = optimizer.param_groups[0]["params"][0], torch.rand(BATCH, COLUMNS) * 2 - 1

    def step(index: int) -> float:
        weight.grad = sparse((batches[index % len(batches)], gradients), weight)
        started = time.perf_counter()
        optimizer.step()
        return time.perf_counter() - started

    # A new process must map the pages first.
    float(weight.sum() + optimizer.state[weight]["sum"].sum())
    for index in range(200):
        step(-1 - index)
    barrier.wait(60)
    steps, spent, end = 0, 0.0, time.perf_counter() + seconds
    while time.perf_counter() < end:
        spent += step(2 * steps + rank)
        steps += 1
    return steps * BATCH / spent


def compare_speed(build: Path, rows: int, passes: int, seconds: float) -> None:
    global shared
    chances = np.arange(1, rows + 1) ** -1.05
    random = np.random.default_rng(1)
    ids = random.choice(random.permutation(rows), DISTINCT_IDS, p=chances / chances.sum())
    weight = torch.zeros(rows, COLUMNS).share_memory_()
    optimizer = torch.optim.Adagrad([weight], lr=0.01, foreach=False)
    optimizer.share_memory()
    context = torch.multiprocessing.get_context("fork")
    shared = optimizer, torch.from_numpy(ids).view(-1, BATCH), context.Barrier(2)

    print(f"\n{'M rows/s':<10}{'PyTorch':>10}{'ringshard':>11}{'ratio':>8}  cores")
    samples: dict[str, list[tuple[float, float, float]]] = {}
    line = "{:<10}{:>10.2f}{:>11.2f}{:>8.1f}  {}"
    for index in range(passes):
        with ProcessPoolExecutor(2, context) as pool:
            theirs = sum(pool.map(time_steps, range(2), [seconds] * 2)) / 1e6
        command = [str(build / "ringshard"), "bench", "shard", "--json", f"--rows={rows}"]
        results = json.loads(subprocess.check_output(command))["results"]
        result = next(result for result in results if result["name"] == "push-adagrad")
        ours, cores = (
            result["rows_per_s"] / 1e6,
            {True: "near", False: "far", None: "mixed"}[result["is_near"]],
        )
        samples.setdefault(cores, []).append((theirs, ours, ours / theirs))
        print(line.format(f"pass {index + 1}", *samples[cores][-1], cores), flush=True)
    if not (weight.any() and weight.isfinite().all()):
        sys.exit("PyTorch's steps did not reach the shared tensor, or made it diverge")
    for cores, alike in samples.items():
        medians = map(statistics.median, zip(*alike, strict=True))
        print(line.format("median", *medians, f"{cores}, {len(alike)} of {passes} passes"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["values", "speed"])
    parser.add_argument("--passes", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=1.0, help="the length of each of PyTorch's passes")
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--build", type=Path, default=ROOT / "target/release", help="cargo's output folder")
    options = parser.parse_args()
    # Each of the two processes has one core.
    torch.set_num_threads(1)
    torch.sparse.check_sparse_tensor_invariants.disable()
    if options.only != "speed" and not compare_values(options.build):
        sys.exit(f"ringshard differs from PyTorch by more than {TOLERANCE}")
    if options.only != "values":
        compare_speed(options.build, options.rows, options.passes, options.seconds)


if __name__ == "__main__":
    main()
