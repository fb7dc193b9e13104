"""Runs every part together for twenty minutes, while it kills and stops their processes at random.

It needs the Python package, and PyTorch. It fails if anything is lost, torn or hung, or if memory,
descriptors or files grow. Each part has one process that is never killed, in which a leak would show.
"""

import argparse
import os
import random
import signal
import statistics
import subprocess
import tempfile
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from soak_parts import FORK, PARTS, Part, Tools

# No part may go this long without progress.
HUNG_S = 90


@dataclass
class Actor:
    part: Part
    role: str
    index: int
    # Its own processes, such as shards, are killed all the same.
    is_spared: bool
    process: Any = None

    def __str__(self) -> str:
        return f"{type(self.part).__name__}.{self.role}"

    def start(self) -> None:
        def play() -> None:
            os.setpgid(0, 0)
            getattr(self.part, self.role)(self.index)

        self.process = FORK.Process(target=play)
        self.process.start()


def family(pid: int) -> list[int]:
    """A process and its descendants."""
    found = [pid]
    with suppress(OSError):
        for children in Path(f"/proc/{pid}/task").glob("*/children"):
            found += [one for child in children.read_text().split() for one in family(int(child))]
    return found


def usage(actors: list[Actor], folder: Path) -> dict[str, float]:
    watched = [actor for actor in actors if actor.is_spared]
    pids = [pid for actor in watched for pid in family(actor.process.pid)[: 2 if actor.role == "top" else 1]]
    status = [line.split() for pid in pids for line in Path(f"/proc/{pid}/status").read_text().splitlines()]
    blocks = []
    for path in folder.rglob("*"):
        with suppress(FileNotFoundError):
            blocks.append(path.lstat().st_blocks)
    return {
        "private MiB": sum(int(line[1]) for line in status if line[0] == "RssAnon:") / 1024,
        "descriptors": sum(len(os.listdir(f"/proc/{pid}/fd")) for pid in pids),
        "files": len(blocks),
        "shared MiB": sum(blocks) / 2048,
    }


def disturb(actor: Actor, choices: random.Random, kills: Counter[str]) -> None:
    """Kills or stops one of the actor's processes."""
    victims = family(actor.process.pid)[actor.is_spared :]
    if not victims or isinstance(actor.part, Tools):
        return
    victim = choices.choice(victims)
    with suppress(ProcessLookupError):
        if choices.random() < 0.4:
            os.kill(victim, signal.SIGSTOP)
            kills["stops"] += 1
            time.sleep(choices.uniform(0, 0.3))
            return os.kill(victim, signal.SIGCONT)
        os.kill(victim, signal.SIGKILL)
        kills[str(actor)] += 1
    if victim == actor.process.pid:
        actor.process.join()
        actor.start()


def soak(actors: list[Actor], parts: list[Part], seconds: float, seed: int, folder: Path) -> None:
    choices, started = random.Random(seed), time.monotonic()
    kills: Counter[str] = Counter()
    samples, moved = [], {part: (0, started) for part in parts}
    while (now := time.monotonic()) < started + seconds:
        time.sleep(choices.uniform(0, 0.3))
        disturb(choices.choice(actors), choices, kills)
        for actor in actors:
            assert actor.process.is_alive(), f"{actor} has failed"
        for part, (progress, then) in moved.items():
            moved[part] = (progress, then) if part.progress[0] == progress else (part.progress[0], now)
            assert now - then < HUNG_S, f"{type(part).__name__} hangs"
        samples.append(usage(actors, folder))
    for part in parts:
        part.is_ending[0] = 1
    while any(part.lost() > part.allowance(kills) for part in parts) and time.monotonic() < now + HUNG_S:
        time.sleep(0.5)
    print(f"{kills.total() - kills['stops']} kills and {kills['stops']} stops")
    for part in parts:
        own = sum(count for name, count in kills.items() if name.startswith(f"{type(part).__name__}."))
        print(f"{type(part).__name__:10}{part.progress[0]:12,} done{own:6} kills{part.lost():6} lost")
    quarter, grown = len(samples) // 4, []
    for name in samples[0]:
        early, late = (
            statistics.median(one[name] for one in samples[first:][:quarter]) for first in (quarter, -quarter)
        )
        print(f"{name:12}{early:8.1f} in the second quarter{late:8.1f} in the last")
        grown += [name] * (late > 1.02 * early + 3)
    assert all(part.lost() <= part.allowance(kills) for part in parts), "messages were lost"
    assert not grown, f"these grew: {grown}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--seed", type=int, default=random.randrange(1 << 32))
    parser.add_argument("--busy", action="store_true", help="run an endless loop for each core meanwhile")
    args = parser.parse_args()
    print(f"--seed {args.seed}", flush=True)
    with (
        tempfile.TemporaryDirectory(dir="/dev/shm") as folder,
        tempfile.TemporaryDirectory() as tempfile.tempdir,
    ):
        os.environ["RINGSHARD_DIR"] = folder
        parts = [kind() for kind in PARTS]
        cores = os.sched_getaffinity(0) if args.busy else ()
        loops = [subprocess.Popen(["sh", "-c", "while :; do :; done"]) for _ in cores]
        actors = [
            Actor(part, role, index, (place, index) == (0, 0) or isinstance(part, Tools))
            for part in parts
            for place, (role, count) in enumerate(part.roles)
            for index in range(count)
        ]
        try:
            for actor in actors:
                actor.start()
            soak(actors, parts, 60 * args.minutes, args.seed, Path(folder))
        finally:
            for loop in loops:
                loop.kill()
                loop.wait()
            for process in [actor.process for actor in actors if actor.process]:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.join()
    print("nothing was torn or hung, or lost except what a killed consumer had already got")


if __name__ == "__main__":
    main()
