"""Runs gensim and ringshard interleaved, and prints their speed, memory and quality side by side."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from threading import Event

import numpy as np
import psutil
from busy import busy_loops
from gensim.models import KeyedVectors
from gensim.test.utils import datapath

ROOT = Path(__file__).resolve().parents[2]
RINGSHARD = str(ROOT / "target/release/ringshard")
GCIDE = ROOT / "target/corpus/gcide.txt"
PAIRS = ["wordsim353.tsv", "simlex999.txt"]
ANALOGIES = "questions-words.txt"
CORES = len(os.sched_getaffinity(0))

# This script maps the same libraries as gensim's job, which lowers that job's PSS: the error favours gensim.
# Reading a process's PSS walks its page tables, so a shorter period would slow the contestant down.
SAMPLE_PERIOD_S = 0.25

GENSIM_JOB = """
import sys
from gensim.models import Word2Vec
corpus, output, seed, workers, model, hs, dim, sample = sys.argv[1:]
model = Word2Vec(corpus_file=corpus, sg=int(model == "skipgram"), hs=int(hs), negative=0 if int(hs) else 5,
                 vector_size=int(dim), window=5, sample=float(sample), min_count=5, alpha=0.025, epochs=5,
                 seed=int(seed), workers=int(workers))
model.wv.save_word2vec_format(output, binary=True)
"""

RINGSHARD_FLAGS = {
    "sharded": ["--mode", "sharded"],
    "checkpoints": ["--mode", "sharded"],
    "hogwild": ["--mode", "hogwild"],
    "1shard": ["--shards", "1"],
    "2shards": ["--shards", "2"],
}
NAMES = ["gensim", *RINGSHARD_FLAGS]


@dataclass(frozen=True)
class Run:
    """One contestant's result in one pass."""

    seconds: float
    pss_bytes: int
    segment_bytes: int
    scores: tuple[float, float, float]
    near: bool | None
    """Nothing if that changed."""


def command(name: str, args: argparse.Namespace, output: Path, seed: int) -> list[str]:
    """A contestant's whole job, from the corpus to the written file."""
    if name == "gensim":
        settings = (args.corpus, output, seed, CORES, args.model, int(args.hs), args.dim, args.sample)
        return [sys.executable, "-c", GENSIM_JOB, *map(str, settings)]
    flags = [*RINGSHARD_FLAGS[name], *(["--hs"] if args.hs else [])]
    flags += ["--dim", str(args.dim)]
    flags += ["--checkpoint", str(output.with_name("checkpoints"))] if name == "checkpoints" else []
    train = [RINGSHARD, "train", str(args.corpus), "-o", str(output), "--model", args.model]
    return [*train, "--sample", str(args.sample), "--seed", str(seed), "--json", *flags]


def cores_are_near() -> bool:
    """Whether a cache line goes there and back in under 300 ns. A virtual machine's host moves its cores."""
    probe = [
        RINGSHARD,
        "bench",
        "latency",
        "--transport",
        "floor",
        "--passes",
        "1",
        "--duration",
        "20ms",
        "--json",
    ]
    return CORES < 2 or bool(
        json.loads(subprocess.check_output(probe, stderr=subprocess.DEVNULL))["results"][0]["p50_ns"] < 300
    )


def watch(pid: int, segments: Path, done: Event) -> tuple[int, int]:
    """The peaks of a process tree's summed PSS and of the bytes allocated in `segments`."""
    pss = allocated = 0
    while not done.wait(SAMPLE_PERIOD_S):
        # A sample is lost when a process or a file goes away in the middle of it.
        with suppress(psutil.NoSuchProcess, FileNotFoundError):
            root = psutil.Process(pid)
            pss = max(pss, sum(p.memory_full_info().pss for p in [root, *root.children(recursive=True)]))
            allocated = max(allocated, sum(file.stat().st_blocks * 512 for file in segments.rglob("*")))
    return pss, allocated


def measure(job: list[str]) -> tuple[float, int, int]:
    """Runs `job`, and gives its wall time with the peaks that `watch` saw."""
    # These two would override OpenBLAS's own choice of kernels, and handicap gensim.
    env = {k: v for k, v in os.environ.items() if k not in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")}
    with tempfile.TemporaryDirectory(dir="/dev/shm") as segments, ThreadPoolExecutor(1) as pool:
        env["RINGSHARD_DIR"] = segments
        done = Event()
        start = time.perf_counter()
        with subprocess.Popen(job, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
            try:
                peaks = pool.submit(watch, process.pid, Path(segments), done)
                _, errors = process.communicate()
                seconds = time.perf_counter() - start
            finally:
                done.set()
        if process.returncode != 0:
            sys.exit(f"error: {job[0]} ended with {process.returncode}\n{errors.decode(errors='replace')}")
        return seconds, *peaks.result()


def evaluate(path: Path) -> tuple[float, float, float]:
    """Spearman's correlation on WordSim-353 and on SimLex-999, and the accuracy on analogies."""
    files = [f"--pairs={datapath(name)}" for name in PAIRS] + [f"--analogies={datapath(ANALOGIES)}"]
    found = json.loads(subprocess.check_output([RINGSHARD, "eval", str(path), "--json", *files]))
    scores = [pairs["spearman"] for pairs in found["pairs"]] + [found["analogies"][0]["accuracy"]]
    wordsim, simlex, analogies = (np.nan if score is None else float(score) for score in scores)
    return wordsim, simlex, analogies


def check_evaluation(path: Path) -> None:
    """Fails unless `ringshard eval` agrees with gensim to three decimals, and compares their times."""
    start = time.perf_counter()
    ours = evaluate(path)
    middle = time.perf_counter()
    vectors = KeyedVectors.load_word2vec_format(path, binary=True, unicode_errors="replace")
    whole = {"restrict_vocab": len(vectors)}
    theirs = [vectors.evaluate_word_pairs(datapath(name), **whole)[1][0] for name in PAIRS]
    theirs.append(vectors.evaluate_word_analogies(datapath(ANALOGIES), **whole)[0])
    seconds = middle - start, time.perf_counter() - middle
    for name, one, other in zip([*PAIRS, ANALOGIES], ours, theirs, strict=True):
        print(f"{name:<22} ringshard {one:.6f}  gensim {other:.6f}")
    print(f"ringshard {seconds[0]:.2f} s, gensim {seconds[1]:.2f} s: {seconds[1] / seconds[0]:.0f}x")
    if not np.allclose(ours, theirs, rtol=0, atol=5e-4):
        sys.exit("error: they differ in the third decimal")


def report(runs: dict[str, list[Run]]) -> None:
    """Prints the median time, the highest peaks and the mean scores."""
    medians = {name: statistics.median(run.seconds for run in passes) for name, passes in runs.items()}
    row = "{:<15}{:>9}{:>11}{:>8}{:>11}{:>13}{:>12}{:>11}".format
    print(row("", "seconds", "vs gensim", "PSS MB", "shared MB", "WordSim-353", "SimLex-999", "analogies"))
    for name, passes in runs.items():
        ratio = f"{medians['gensim'] / medians[name]:.1f}x" if "gensim" in runs else "-"
        pss = max(run.pss_bytes for run in passes)
        shared = max(run.segment_bytes for run in passes)
        memory = (f"{pss / 1e6:.0f}", f"{shared / 1e6:.1f}") if pss else ("-", "-")
        wordsim, simlex, analogies = np.mean([run.scores for run in passes], axis=0)
        scores = f"{wordsim:.3f}", f"{simlex:.3f}", f"{analogies:.1%}"
        print(row(name, f"{medians[name]:.2f}", ratio, *memory, *scores))
    if {"1shard", "2shards"} <= runs.keys():
        gain = medians["1shard"] / medians["2shards"]
        print(f"two shards against one: {gain:.2f}x")


def main() -> None:
    """Runs the passes that the command line asks for."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--passes", type=int, default=5, help="pass n uses seed n (default: 5)")
    parser.add_argument("--corpus", type=Path, default=GCIDE, help="plain text (default: GCIDE)")
    parser.add_argument("--only", default=",".join(NAMES), metavar="NAME,...", help="default: %(default)s")
    parser.add_argument("--model", choices=["skipgram", "cbow"], default="skipgram")
    parser.add_argument("--hs", action="store_true", help="hierarchical softmax instead of negative sampling")
    parser.add_argument("--dim", type=int, default=100)
    parser.add_argument("--sample", type=float, default=1e-4)
    parser.add_argument("--busy", action="store_true", help="run a shell loop on each core meanwhile")
    parser.add_argument("--evaluation", action="store_true", help="only compare `ringshard eval` with gensim")
    args = parser.parse_args()
    runs: dict[str, list[Run]] = {name: [] for name in args.only.split(",")}
    if unknown := [name for name in runs if name not in NAMES]:
        parser.error(f"there is no contestant {unknown[0]!r}; choose from {', '.join(NAMES)}")
    if args.passes < 1:
        parser.error("--passes must be 1 or more")
    if args.corpus == GCIDE and not GCIDE.exists():
        subprocess.run([ROOT / "tools/corpus.sh", GCIDE], check=True, stdout=sys.stderr)
    if not args.corpus.is_file():
        parser.error(f"the corpus {str(args.corpus)!r} is not a file")

    if args.evaluation:
        with tempfile.TemporaryDirectory() as folder:
            measure(command("sharded", args, Path(folder, "vectors.bin"), 1))
            return check_evaluation(Path(folder, "vectors.bin"))

    for seed in range(1, args.passes + 1):
        for name, passes in runs.items():
            with tempfile.TemporaryDirectory() as folder:
                output = Path(folder, "vectors.bin")
                # The evaluation's BLAS threads spin for a while after their last product.
                time.sleep(0.5)
                near = cores_are_near()
                with busy_loops(os.sched_getaffinity(0) if args.busy else []):
                    figures = measure(command(name, args, output, seed))
                stayed = near == cores_are_near()
                passes.append(Run(*figures, evaluate(output), near if stayed else None))
            print(
                f"pass {seed}: {name} took {figures[0]:.2f} s, {'near' if near else 'far'}", file=sys.stderr
            )
    print(f"{args.corpus.name}, {CORES} cores, {args.passes} pass(es)")
    report(runs)
    for state, near in [("near", True), ("far apart", False)]:
        print(f"\nonly the passes that began and ended with the cores {state}")
        some = {name: [run for run in passes if run.near == near] for name, passes in runs.items()}
        report({name: passes for name, passes in some.items() if passes})


if __name__ == "__main__":
    main()
