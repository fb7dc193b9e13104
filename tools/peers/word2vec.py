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
from gensim.models import KeyedVectors
from gensim.test.utils import datapath

ROOT = Path(__file__).resolve().parents[2]
RINGSHARD = str(ROOT / "target/release/ringshard")
GCIDE = ROOT / "target/corpus/gcide.txt"
CORES = len(os.sched_getaffinity(0))

# This script maps the same libraries as gensim's job, which lowers that job's PSS: the error favours gensim.
# Reading a process's PSS walks its page tables, so a shorter period would slow the contestant down.
SAMPLE_PERIOD_S = 0.25

GENSIM_JOB = """
import sys
from gensim.models import Word2Vec
corpus, output, seed, workers = sys.argv[1:]
model = Word2Vec(corpus_file=corpus, sg=1, vector_size=100, window=5, negative=5, sample=1e-4, min_count=5,
                 alpha=0.025, epochs=5, seed=int(seed), workers=int(workers))
model.wv.save_word2vec_format(output, binary=True)
"""

RINGSHARD_FLAGS = {
    "sharded": ["--mode", "sharded"],
    "hogwild": ["--mode", "hogwild"],
    "dim300-1shard": ["--dim", "300", "--shards", "1"],
    "dim300-2shards": ["--dim", "300", "--shards", "2"],
}
NAMES = ["gensim", *RINGSHARD_FLAGS]


@dataclass(frozen=True)
class Run:
    """One contestant's result in one pass."""

    seconds: float
    pss_bytes: int
    segment_bytes: int
    scores: tuple[float, float, float]
    near: bool


def command(name: str, corpus: Path, output: Path, seed: int) -> list[str]:
    """A contestant's whole job, from the corpus to the written file."""
    if name == "gensim":
        return [sys.executable, "-c", GENSIM_JOB, str(corpus), str(output), str(seed), str(CORES)]
    train = [RINGSHARD, "train", str(corpus), "-o", str(output)]
    return [*train, "--sample", "1e-4", "--seed", str(seed), "--json", *RINGSHARD_FLAGS[name]]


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


def analogy_accuracy(vectors: KeyedVectors) -> float:
    """3CosAdd over the whole vocabulary, ignoring case, on the questions that it covers."""
    first: dict[str, int] = {}
    folded = np.array([first.setdefault(word.upper(), i) for i, word in enumerate(vectors.index_to_key)])
    lines = map(str.split, Path(datapath("questions-words.txt")).read_text().upper().splitlines())
    questions = [[first[w] for w in line] for line in lines if len(line) == 4 and set(line) <= first.keys()]
    unit = vectors.get_normed_vectors()
    variants = np.flatnonzero(folded != np.arange(len(folded)))
    correct = 0
    for start in range(0, len(questions), 256):
        a, b, c, expected = np.array(questions[start : start + 256]).T
        cosines = (unit[b] - unit[a] + unit[c]) @ unit.T
        for given in (a, b, c):
            cosines[np.arange(len(given)), given] = -np.inf
            rows, columns = np.nonzero(given[:, None] == folded[variants])
            cosines[rows, variants[columns]] = -np.inf
        correct += int((folded[cosines.argmax(axis=1)] == expected).sum())
    return correct / len(questions) if questions else np.nan


def evaluate(path: Path) -> tuple[float, float, float]:
    """Spearman's correlation on WordSim-353 and on SimLex-999, and the accuracy on analogies."""
    vectors = KeyedVectors.load_word2vec_format(path, binary=True, unicode_errors="replace")

    def correlation(pairs: str) -> float:
        try:
            return float(vectors.evaluate_word_pairs(datapath(pairs), restrict_vocab=len(vectors))[1][0])
        except ValueError:  # The vocabulary covers too few of the pairs.
            return np.nan

    return correlation("wordsim353.tsv"), correlation("simlex999.txt"), analogy_accuracy(vectors)


def report(runs: dict[str, list[Run]]) -> None:
    """Prints the median time, the highest peaks and the mean scores."""
    medians = {name: statistics.median(run.seconds for run in passes) for name, passes in runs.items()}
    row = "{:<15}{:>9}{:>11}{:>8}{:>11}{:>13}{:>12}{:>11}".format
    print(row("", "seconds", "vs gensim", "PSS MB", "shared MB", "WordSim-353", "SimLex-999", "analogies"))
    for name, passes in runs.items():
        same_work = "gensim" in runs and "--dim" not in RINGSHARD_FLAGS.get(name, [])
        ratio = f"{medians['gensim'] / medians[name]:.1f}x" if same_work else "-"
        pss = max(run.pss_bytes for run in passes)
        shared = max(run.segment_bytes for run in passes)
        memory = (f"{pss / 1e6:.0f}", f"{shared / 1e6:.1f}") if pss else ("-", "-")
        wordsim, simlex, analogies = np.mean([run.scores for run in passes], axis=0)
        scores = f"{wordsim:.3f}", f"{simlex:.3f}", f"{analogies:.1%}"
        print(row(name, f"{medians[name]:.2f}", ratio, *memory, *scores))
    if {"dim300-1shard", "dim300-2shards"} <= runs.keys():
        gain = medians["dim300-1shard"] / medians["dim300-2shards"]
        print(f"two shards against one at --dim 300: {gain:.2f}x")


def main() -> None:
    """Runs the passes that the command line asks for."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--passes", type=int, default=5, help="pass n uses seed n (default: 5)")
    parser.add_argument("--corpus", type=Path, default=GCIDE, help="plain text (default: GCIDE)")
    parser.add_argument("--only", default=",".join(NAMES), metavar="NAME,...", help="default: %(default)s")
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

    for seed in range(1, args.passes + 1):
        for name, passes in runs.items():
            with tempfile.TemporaryDirectory() as folder:
                output = Path(folder, "vectors.bin")
                # The evaluation's BLAS threads spin for a while after their last product.
                time.sleep(0.5)
                near = cores_are_near()
                figures = measure(command(name, args.corpus, output, seed))
                near &= cores_are_near()
                passes.append(Run(*figures, evaluate(output), near))
            print(
                f"pass {seed}: {name} took {figures[0]:.2f} s, {'near' if near else 'far'}", file=sys.stderr
            )
    print(f"{args.corpus.name}, {CORES} cores, {args.passes} pass(es)")
    report(runs)
    print("\nonly the passes that began and ended with the cores near")
    report({name: kept for name, passes in runs.items() if (kept := [run for run in passes if run.near])})


if __name__ == "__main__":
    main()
