"""A worker's process. It runs PyTorch's own loop, which seeds it and fetches its batches, and stands in for
that loop's queues.

Before its first task it goes to the mark that it is given. For a map-style dataset that means setting the
random states. An iterable one is replayed, and must give the very batches that it gave before.
"""

import ctypes
import faulthandler
import inspect
import itertools
import os
import signal
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from torch._utils import ExceptionWrapper
from torch.utils.data import get_worker_info
from torch.utils.data._utils import worker as theirs

from ... import _exit, _native  # noqa: F401
from . import collation, randomness
from .messages import BATCH, DIVERGED, END, Memory, Packer, note_of, value_of
from .progress import Mark

# It makes a worker write its stack. Until the worker listens, it does nothing.
STACK_SIGNAL = signal.SIGURG
_PR_SET_PDEATHSIG = 1


@dataclass
class Site:
    """Where a loader's processes meet."""

    folder: Path
    name: str
    # Only if the folder cannot hold the loader's segment.
    lanes: Memory | None
    pool: Memory
    stacks: Memory

    def link(self, number: int, depth: int | None = None) -> _native.Link:
        home = self.folder, self.name, self.lanes.descriptor if self.lanes else None
        return _native.Link(home, self.pool.descriptor, number, depth)


@dataclass
class Start:
    index: int
    # Counts the processes that this worker has had. Messages for another are dropped.
    incarnation: int
    epoch: int
    mark: Mark
    is_iterable: bool
    follows_a_death: bool
    # Those of PyTorch's loop, by name, but for its queues.
    arguments: dict[str, Any]


class Feed:
    """PyTorch's loop takes this for its queue of indices, its queue of batches, and its event for being
    done."""

    def __init__(self, link: _native.Link, start: Start) -> None:
        self._link, self._start, self._packer, self._watcher = link, start, Packer(), randomness.Watcher()
        self._digest, self._has_ended, self._is_closed = 0, False, False
        self._is_replaying, self._looks_for_generators = False, start.follows_a_death
        self._parcel: _native.Parcel | None = None
        # In a child that only tries the first batch: where its digest goes. In its parent: that digest.
        self._trial_pipe: int | None = None
        self._trial: int | None = None
        self._incoming, self._steps = self._tasks(), self._script()

    def get(self, timeout: float | None = None) -> Any:
        # By now the loop has let go of the last batch, so its buffers can go as they are.
        if self._parcel:
            self._link.send(0, self._parcel)
            self._parcel = None
        return next(self._steps, None)

    def is_set(self) -> bool:
        return self._is_closed

    def close(self) -> None:
        pass

    cancel_join_thread = close

    def _tasks(self) -> Iterator[tuple[int, int | None, Any]]:
        while (arrival := self._link.recv(None, None)) and not isinstance(message := arrival[1], int):
            incarnation, epoch, shared_seed = note_of(message)
            if incarnation == self._start.incarnation:
                yield epoch, shared_seed, value_of(message)
        self._is_closed = True

    def _script(self) -> Iterator[Any]:
        """What the loop gets."""
        last_epoch, is_first = self._start.epoch, True
        for epoch, shared_seed, index in self._incoming:
            if is_first:
                yield from self._go_to_mark(index)
            if epoch != last_epoch:
                self._digest, self._has_ended = 0, False
                yield theirs._ResumeIteration(shared_seed)
            last_epoch, is_first = epoch, False
            if not self._has_ended:
                yield 0, index

    def _go_to_mark(self, index: Any) -> Iterator[Any]:
        mark = self._start.mark
        if not self._start.is_iterable:
            if mark.states:
                randomness.restore(mark.states)
            return
        if mark.origin:
            randomness.restore(mark.origin)
            yield theirs._ResumeIteration(self._start.arguments["shared_seed"])
        self._is_replaying = True
        for _ in range(mark.batches):
            if not self._has_ended:
                yield 0, index
        self._is_replaying = False
        if self._has_ended or mark.digest not in (None, self._digest):
            self._has_ended = True
            self._link.send(0, self._answer(DIVERGED, None))

    def try_in_child(self) -> None:
        """Has a child make the first batch too: a worker that died before it may have used up samples.

        This comes before PyTorch's loop, so that the child has an iterator of its own.
        """
        if (task := next(self._incoming, None)) is None:
            return
        self._incoming, (reading, writing) = itertools.chain([task], self._incoming), os.pipe()
        if child := os.fork():
            os.close(writing)
            told = os.read(reading, 8)
            os.close(reading)
            os.waitpid(child, 0)
            self._trial = int.from_bytes(told, "little") if told else None
        else:
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            self._trial_pipe, collation.alloc = writing, np.empty

    def put(self, result: tuple[Any, Any]) -> None:
        if isinstance(result[0], theirs._ResumeIteration):
            return
        self._has_ended = isinstance(data := result[1], theirs._IterableDatasetStopIteration)
        is_pickled = self._dump(data)
        if self._start.is_iterable and is_pickled and not isinstance(data, ExceptionWrapper):
            self._digest = self._packer.digest(self._digest)
        if self._trial_pipe is not None:
            os.write(self._trial_pipe, self._digest.to_bytes(8, "little"))
            os._exit(0)
        if self._is_replaying:
            return self._packer.clear()
        kind = END if self._has_ended else BATCH
        if self._trial not in (None, self._digest):
            kind, self._has_ended = DIVERGED, True
        self._trial, self._parcel = None, self._pack(kind)

    def _dump(self, data: object) -> bool:
        try:
            self._packer.dump(data)
        except Exception:
            failure = ExceptionWrapper(where=f"in DataLoader worker process {self._start.index}")
            if isinstance(data, ExceptionWrapper):
                # The class of the exception cannot be pickled.
                failure, data.exc_type = data, RuntimeError
            self._packer.dump(failure)
            return False
        return True

    def _answer(self, kind: int, data: object) -> _native.Parcel:
        self._packer.dump(data)
        return self._pack(kind)

    def _pack(self, kind: int) -> _native.Parcel:
        is_random = self._looks_for_generators and randomness.has_own_generator(
            get_worker_info().dataset, self._start.arguments["collate_fn"]
        )
        self._looks_for_generators = False
        note = self._start.incarnation, kind, self._watcher.changes(), self._digest, is_random
        try:
            return self._packer.pack(self._link, note)
        except OSError:
            self._packer.dump(ExceptionWrapper(where=f"in DataLoader worker process {self._start.index}"))
            return self._packer.pack(self._link, note)


def main(site: Site, start: Start) -> None:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
    try:
        link = site.link(start.index)
    except FileNotFoundError:
        # The trainer has gone already.
        return
    faulthandler.register(STACK_SIGNAL, site.stacks.descriptor, all_threads=False)
    collation.install(link)
    feed = Feed(link, start)
    if start.is_iterable and start.follows_a_death and not start.mark.batches:
        feed.try_in_child()
    named = start.arguments | dict.fromkeys(["index_queue", "data_queue", "done_event"], feed)
    named["dataset_holder"] = [named["dataset"]]
    theirs._worker_loop(**{name: named[name] for name in inspect.signature(theirs._worker_loop).parameters})
    link.hang_up()
