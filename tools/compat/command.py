"""Lists the subcommands, flags, choices and JSON keys of the `ringshard` on the path, one to a line.

Given an earlier list, it reports the lines that no longer hold instead.

usage: command.py [SNAPSHOT]
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, chdir
from pathlib import Path
from typing import Any

import ringshard
from ringshard import Group, Table, channel

BRIEFLY = "--passes 1 --duration 5ms"
BENCHMARKS = {
    "latency": BRIEFLY,
    "throughput": BRIEFLY,
    "collectives": f"{BRIEFLY} --size 8",
    "shard": f"{BRIEFLY} --rows 1000 --batch 64",
    "resources": "--passes 1",
}
# Whether these keys are null or empty depends on the machine and its load, so a value stands in.
STAND_INS = {"awaits": "", "is_near": False, "speedup_far": 0, "speedup_near": 0, "warnings": [""]}
TYPES = {dict: "object", list: "array", str: "string", bool: "boolean", int: "number", float: "number"}


def run(line: str, code: int = 0) -> str:
    done = subprocess.run(["ringshard", *line.split()], capture_output=True, text=True, timeout=120)
    if done.returncode != code:
        sys.exit(f"error: `ringshard {line}` ended with {done.returncode}, and not {code}\n{done.stderr}")
    return done.stdout


def usage(command: str) -> Iterator[str]:
    """What the help of a command and of its subcommands offers."""
    yield command
    text = run(f"{command.removeprefix('ringshard')} -h")
    for title, body in re.findall(r"^(\w[\w ]*):\n((?: .*\n)+)", text, re.MULTILINE):
        # A line that is indented further continues an entry.
        for position, entry in enumerate(re.split(r"\n(?= {2,6}\S)", body), 1):
            head, _, description = re.sub(r"\s*\n\s*", "  ", entry.strip()).partition("  ")
            if title == "Commands":
                yield from usage(f"{command} {head}") if head != "help" else []
                continue
            if title == "Arguments":
                names = [f"argument-{position}"]
                yield from [f"{command} {names[0]} repeats"] if head.endswith("...") else []
            elif head.startswith("-"):
                value = " VALUE" if " <" in head else ""
                names = [flag + value for flag in re.findall(r"(?:^| )(-[\w-]+)", head)]
            else:
                continue
            choices = re.search(r"\[possible\s+values:(.*?)\]", description)
            for name in names:
                yield f"{command} {name}"
                if choices:
                    yield from (f"{command} {name} = {choice.strip()}" for choice in choices[1].split(","))


def keys(path: str, value: Any) -> Iterator[str]:
    """Each path into a document, and again with its type unless it is null."""
    yield path
    if value is None:
        return
    yield f"{path} is {TYPES[type(value)]}"
    if isinstance(value, dict):
        for key, member in value.items():
            yield from keys(f"{path}.{key}", STAND_INS.get(key, member) if member in (None, []) else member)
    elif isinstance(value, list):
        for element in value:
            yield from keys(f"{path}[]", element)


def document(line: str, code: int = 0) -> Any:
    return json.loads(run(f"{line} --json", code))


def once_it_shows(line: str, pattern: str) -> Any:
    deadline = time.monotonic() + 30
    while not re.search(pattern, json.dumps(found := document(line))):
        if time.monotonic() > deadline:
            sys.exit(f"error: `ringshard {line} --json` never matches {pattern}")
        time.sleep(0.02)
    return found


def documents(stack: ExitStack) -> Iterator[tuple[str, Any]]:
    """Each kind of JSON document, in a state that fills its arrays."""
    Path("corpus").write_text("king man woman queen\n" * 50)
    Path("pairs").write_text("king\tqueen\t9\nman\twoman\t8\nking\twoman\t2\n")
    Path("analogies").write_text(": family\nman woman king queen\n")
    yield "train", document("train corpus -o vectors --dim 4 --sample 0 --epochs 1")
    yield "eval", document("eval vectors --pairs pairs --analogies analogies")
    for name, options in BENCHMARKS.items():
        yield f"bench {name}", document(f"bench {name} {options}")

    keep = stack.enter_context
    threads = keep(ThreadPoolExecutor())
    for kind, name in [
        (channel.Queue, "queue"),
        (channel.Broadcast, "broadcast"),
        (channel.WorkQueue, "work"),
    ]:
        keep(kind(name).receiver())
        keep(kind(name).sender()).send(b"message")
    keep(channel.Service("service").client()).send(b"request")
    keep(ringshard.Queue[int](5)).put(1)
    table = keep(Table.create("table", 4, 2))
    table.serve()
    table.push([0], [[1.0, 2.0]])
    table.end_step()
    for segment in document("ls"):
        if segment["kind"] != "ledger":
            yield f"inspect {segment['kind']}", document(f"inspect {segment['name']}")

    joining = threads.submit(Group, "group", 2, timeout=60)
    first, second = keep(Group("group", 2, timeout=60)), keep(joining.result())
    threads.submit(first.barrier)
    yield "inspect group", once_it_shows("inspect group", r'"waits_for": \[\d')
    second.barrier()

    # The first job holds the resource, and the second waits for it.
    run("resources set gpus:1")
    for key in "holders", "waiting":
        line = "ringshard run -n 1 --wait --resources gpus:1 -- sleep 60"
        job = keep(subprocess.Popen(line.split(), stderr=subprocess.DEVNULL))
        stack.callback(job.terminate)
        yield "resources", once_it_shows("resources", rf'"{key}": \[{{')

    Path(os.environ["RINGSHARD_DIR"], "damaged").write_bytes(b"RINGSHRD")
    yield "ls", document("ls")
    yield "doctor", document("doctor", code=1)


def facts() -> set[str]:
    found = set(usage("ringshard"))
    with tempfile.TemporaryDirectory() as folder, chdir(folder), ExitStack() as stack:
        for name, value in documents(stack):
            found.update(keys(f"{name} --json: $", value))
    return found


if __name__ == "__main__":
    found = facts()
    if len(sys.argv) > 1:
        lost = [line for line in Path(sys.argv[1]).read_text().splitlines() if line not in found]
        sys.exit("\n".join(f"error: no longer so: {line}" for line in lost) or 0)
    # A path with a type needs no line without one.
    typed = {line.partition(" is ")[0] for line in found if " is " in line}
    print(*sorted(found - typed), sep="\n")
