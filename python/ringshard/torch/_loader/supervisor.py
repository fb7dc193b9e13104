"""The trainer's side of the workers: it hands out tasks, collects answers, and replaces a worker that
dies."""

import os
import signal
import time
import warnings
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from ... import _exit, _native  # noqa: F401
from ..._errors import Error
from . import worker
from .messages import BATCH, DIVERGED, Memory, Message, Packer, note_of
from .progress import Mark

# A worker that dies before it has joined tells nobody, so a wait looks this often.
_LOOK_S = 0.05
_MOST_DEATHS = 3
# How long a worker may take to end by itself. PyTorch gives it as long.
_GRACE_S = 5.0
_STACK_S = 0.2


@dataclass(slots=True)
class Task:
    number: int
    worker: int
    index: Any
    deaths: int = 0
    # The answer, and the worker's mark after it.
    message: Message | None = None
    mark: Mark | None = None
    # The batch, if a thread is pinning it.
    pinning: Any = None
    # The worker's iterable dataset had ended, so there is no batch.
    is_past_the_end: bool = False


@dataclass
class Worker:
    index: int
    # After its last answer.
    mark: Mark
    process: Any = None
    ended: Any = None
    incarnation: int = 0
    # Whether its iterable dataset has ended, in this epoch.
    is_exhausted: bool = False
    unanswered: deque[Task] = field(default_factory=deque)
    # The deaths that have yet to be warned of.
    deaths: list[str] = field(default_factory=list)


def _fate(process: Any) -> str:
    code = process.exitcode
    if code is None or code >= 0:
        return f"(pid {process.pid}) exited with code {code}"
    return f"(pid {process.pid}) was killed by {signal.strsignal(-code)!r} (signal {-code})"


class Supervisor:
    def __init__(
        self, context: Any, arguments: dict[str, Any], marks: list[Mark], depth: int, is_iterable: bool
    ) -> None:
        self._context, self._arguments, self._is_iterable = context, arguments, is_iterable
        self.workers = [Worker(index, mark) for index, mark in enumerate(marks)]
        self._epoch, self._packer, self._pid = 0, Packer(), os.getpid()
        name = f"loader.{self._pid}.{os.urandom(4).hex()}"
        self._site = worker.Site(_native.segment_dir(None), name, None, Memory(), Memory())
        # A worker that dies before it reads its lane leaves its tasks there.
        depth *= _MOST_DEATHS + 1
        try:
            self._link = self._site.link(len(marks), depth)
        except OSError:
            # Then the inspection commands cannot see it, and nothing else changes.
            self._site.lanes = Memory()
            self._link = self._site.link(len(marks), depth)
        self.is_closed = False

    def start(self) -> None:
        for one in self.workers:
            self._launch(one)

    def begin_epoch(self, shared_seed: int | None) -> None:
        """All tasks have been answered."""
        self._epoch += 1
        self._arguments["shared_seed"] = shared_seed
        for one in self.workers:
            one.mark, one.is_exhausted = one.mark.in_next_epoch(), False

    def _launch(self, one: Worker) -> None:
        arguments = self._arguments | {"worker_id": one.index}
        start = worker.Start(
            one.index, one.incarnation, self._epoch, one.mark, self._is_iterable, bool(one.deaths), arguments
        )
        process = self._context.Process(target=worker.main, args=(self._site, start), daemon=True)
        # A Ctrl-C just after the fork would be raised in the child, inside the trainer's own code.
        blocked = [signal.SIGINT] if self._context.get_start_method() == "fork" else []
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, blocked)
        try:
            process.start()
            one.process = process
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        for task in one.unanswered:
            self._send(one, task)

    def ask(self, task: Task) -> None:
        one = self.workers[task.worker]
        if one.is_exhausted:
            task.is_past_the_end = True
            return
        one.unanswered.append(task)
        if one.process:
            self._send(one, task)
        else:
            self._launch(one)

    def _send(self, one: Worker, task: Task) -> None:
        self._packer.dump(task.index)
        note = one.incarnation, self._epoch, self._arguments["shared_seed"]
        self._link.send(one.index, self._packer.pack(self._link, note))

    def collect(self, awaited: int | None, settle: Callable[[Task], None]) -> bool:
        """Waits a moment for an answer, unless nobody is `awaited`. Returns false if nothing happened.

        `settle` gets its task. If that is past the end of the dataset, so are all the worker's later ones.
        """
        arrival = self._link.recv(awaited, 0 if awaited is None else _LOOK_S)
        if arrival is None:
            return awaited is not None and self._replace_the_silent(settle)
        one, message = self.workers[arrival[0]], arrival[1]
        if not isinstance(message, int):
            self._accept(one, message, settle)
        elif one.process and one.process.pid == message:
            self._replace(one)
        return True

    def _replace_the_silent(self, settle: Callable[[Task], None]) -> bool:
        for one in self.workers:
            if one.unanswered and not one.process:
                self._launch(one)
            elif one.unanswered and one.process.exitcode is not None:
                # What it sent just before it died comes first, or the death would count against that batch.
                if not self.collect(None, settle):
                    self._replace(one)
                return True
        return False

    def _accept(self, one: Worker, message: Message, settle: Callable[[Task], None]) -> None:
        incarnation, kind, changes, digest, has_own_generator = note_of(message)
        if incarnation != one.incarnation:
            return
        if kind == DIVERGED:
            self.close()
            after = f"its predecessor {one.deaths[-1]}" if one.deaths else "a saved state was loaded"
            raise Error(
                f"DataLoader worker {one.index} cannot go on after {after}: the iterable dataset does not "
                "give the same batches again, so samples could be skipped or repeated\n"
                "  seed it from get_worker_info() or the global generators, or use a map-style dataset"
            )
        states, origin, batches, _ = one.mark
        if any(changes):
            states = tuple(new or old for new, old in zip(changes, states or changes, strict=True))
        one.mark = Mark(
            states, origin, batches + (kind == BATCH), digest if kind == BATCH else one.mark.digest
        )
        task = one.unanswered.popleft()
        if kind == BATCH:
            task.message, task.mark = message, one.mark
        else:
            for late in task, *one.unanswered:
                late.is_past_the_end = True
            one.is_exhausted, one.unanswered = True, deque()
        settle(task)
        if one.deaths:
            self._warn(one, has_own_generator)

    def _warn(self, one: Worker, has_own_generator: bool) -> None:
        outcome = "The epoch goes on with the same batches"
        if has_own_generator and not self._is_iterable:
            outcome = (
                "Every index still comes once, but the dataset keeps random state of its own, "
                "so augmentations may differ"
            )
        deaths, one.deaths = one.deaths, []
        for death in deaths:
            message = f"DataLoader worker {one.index} {death}, and has been replaced. {outcome}."
            warnings.warn(message, RuntimeWarning, stacklevel=2)

    def _replace(self, one: Worker) -> None:
        process = self._end(one, _GRACE_S)
        one.deaths.append(_fate(process))
        if not one.unanswered:
            return
        task = one.unanswered[0]
        task.deaths += 1
        if task.deaths < _MOST_DEATHS:
            return self._launch(one)
        self.close()
        batch = f"its batch {one.mark.batches}" if self._is_iterable else f"the batch of indices {task.index}"
        raise Error(
            f"DataLoader worker {one.index} exited unexpectedly {_MOST_DEATHS} times on {batch}; "
            f"the last {_fate(process)}"
        )

    def _end(self, one: Worker, grace: float) -> Any:
        process, one.process, one.ended = one.process, None, one.process
        one.incarnation += 1
        process.join(max(grace, 0))
        if process.exitcode is None:
            process.kill()
            process.join()
        return process

    def suspend(self) -> None:
        """Ends the processes at once. They are started again when they are needed, and go on from their
        marks."""
        for one in self.workers:
            if one.process:
                self._end(one, 0)

    def describe(self, index: int) -> str:
        """What a worker is doing, with its stack if it can tell."""
        process, stacks = self.workers[index].process, self._site.stacks.descriptor
        if not process or process.exitcode is not None:
            return f"worker {index} has died"
        start = os.fstat(stacks).st_size
        os.kill(process.pid, worker.STACK_SIGNAL)
        time.sleep(_STACK_S)
        stack = os.pread(stacks, 1 << 16, start).decode(errors="replace").rstrip()
        doing = f"is here:\n{stack}" if stack else "does not answer: it is stopped, or still starting"
        return f"worker {index} (pid {process.pid}) {doing}"

    def close(self) -> None:
        # A forked child has only a copy.
        if self.is_closed or os.getpid() != self._pid:
            return
        self.is_closed, deadline = True, time.monotonic() + _GRACE_S
        self._link.hang_up()
        try:
            for one in self.workers:
                if one.process:
                    self._end(one, deadline - time.monotonic())
        finally:
            self.suspend()
            self._link.close()
            for memory in filter(None, [self._site.lanes, self._site.pool, self._site.stacks]):
                memory.close()
            # The last to leave removes the segment, but a worker may have been killed instead.
            with suppress(OSError):
                (self._site.folder / self._site.name).unlink()
            _native.release_inherited_buffers()
