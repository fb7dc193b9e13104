#!/usr/bin/env python3
"""Weakens each memory ordering in turn, and reports those that no loom model catches.

usage: tools/orderings.py [PART_OF_A_PATH]

An acquire or a release becomes relaxed, each half by itself, and a full fence becomes an acquire and a
release. One build serves for all, through the switch in src/sys/model/atomics.rs. An ordering that survives,
or that no model reaches, needs a reason in tools/orderings.txt. The exit code is 1 if one lacks it, or if a
reason is given for one that is caught.
"""

import json
import os
import re
import subprocess
import sys
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
REASONS = ROOT / "tools/orderings.txt"
ORDERING = re.compile(r"\b(Acquire|Release|AcqRel|SeqCst)\b|\blight_fence\(\);")
# rustfmt may put a call's ordering this many lines below its name.
CALL_LINES = 3


def is_shipped(file: str) -> bool:
    return not re.search(r"loom\.rs|model|sys/sync\.rs", file)


def build() -> str:
    command = "cargo test --locked --profile loom --lib --no-default-features --no-run --message-format json"
    environment = {**os.environ, "RUSTFLAGS": "--cfg loom"}
    output = subprocess.run(command.split(), cwd=ROOT, env=environment, stdout=subprocess.PIPE, check=True)
    messages = map(json.loads, output.stdout.splitlines())
    return str(next(message["executable"] for message in messages if message.get("executable")))


def run(program: str, model: str, **variables: str) -> subprocess.CompletedProcess[str]:
    command = [program, "--exact", model, "--nocapture"]
    return subprocess.run(command, env={**os.environ, **variables}, capture_output=True, text=True)


def name_of(file: str, line: int, half: str) -> str:
    """A name that outlasts edits elsewhere: the path, the function, the call's text and the half."""
    lines = (ROOT / file).read_text().splitlines()[:line]
    functions = re.findall(r"\bfn (\w+)", "\n".join(lines))
    return f"{file.removeprefix('src/')} | {functions[-1]} | {lines[-1].strip()} | {half}"


def unreached(calls: set[tuple[str, int]]) -> list[str]:
    names = []
    for path in sorted(ROOT.glob("src/**/*.rs")):
        file = str(path.relative_to(ROOT))
        lines = path.read_text().splitlines() if is_shipped(file) else []
        for number, line in enumerate(lines, 1):
            is_call = ORDERING.search(line) and not line.lstrip().startswith(("//", "use "))
            if is_call and not any((file, number - back) in calls for back in range(CALL_LINES)):
                names.append(name_of(file, number, "no model"))
    return names


def reasons() -> set[str]:
    """The names in paragraphs that start with a reason."""
    paragraphs = [part.splitlines() for part in REASONS.read_text().split("\n\n")]
    return {line for lines in paragraphs if lines[0].startswith("#") for line in lines if line[0] != "#"}


def main() -> int:
    wanted = sys.argv[1] if len(sys.argv) > 1 else ""
    program = build()
    listing = subprocess.run([program, "--list", "loom"], capture_output=True, text=True, check=True).stdout
    seconds: dict[str, float] = {}
    models_of: dict[str, list[str]] = defaultdict(list)

    def survey(model: str) -> None:
        started = time.monotonic()
        done = run(program, model, LIST_ORDERINGS="1")
        if done.returncode != 0:
            raise SystemExit(f"{model} fails with nothing weakened:\n{done.stderr}")
        seconds[model] = time.monotonic() - started
        for call in set(re.findall(r"^ordering (\S+)$", done.stdout, re.MULTILINE)):
            if is_shipped(call):
                models_of[call].append(model)

    def survives(call: str) -> bool:
        quickest_first = sorted(models_of[call], key=seconds.__getitem__)
        return all(run(program, model, WEAKEN_ORDERING=call).returncode == 0 for model in quickest_first)

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        list(pool.map(survey, re.findall(r"^(\S+): test$", listing, re.MULTILINE)))
        calls = sorted(call for call in models_of if wanted in call)
        surviving = [call for call, lives in zip(calls, pool.map(survives, calls), strict=True) if lives]

    parts = {call: call.split(":") for call in models_of}
    survivors = [name_of(parts[call][0], int(parts[call][1]), parts[call][3]) for call in surviving]
    reached = {(file, int(line)) for file, line, _, _ in parts.values()}
    unmodelled = [name for name in unreached(reached) if wanted in name.split(" | ")[0]]
    found = {*survivors, *unmodelled}
    known = {name for name in reasons() if wanted in name.split(" | ")[0]}
    print(f"{len(calls)} orderings weakened: {len(calls) - len(surviving)} caught, {len(surviving)} survive")
    print(f"{len(unmodelled)} more are in no model")
    for title, names in [("need a model or a reason", found - known), ("need no reason now", known - found)]:
        if names:
            print(f"\nThese {title}:", *sorted(names), sep="\n")
    return int(found != known)


if __name__ == "__main__":
    sys.exit(main())
