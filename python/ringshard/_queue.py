"""Stand-ins for the queues of `multiprocessing`."""

import operator
import os
import warnings
from contextlib import suppress
from multiprocessing import context, reduction
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

from . import _exit, _native, _pickling  # noqa: F401

T = TypeVar("T")
_PREFIX = "python-queue."


def _reopen(cls: type["Queue[T]"], folder: Path, name: str, pin: Any) -> "Queue[T]":
    queue = _native.Queue.__new__(cls)
    # If it is gone, its calls say so. An error here would end a pool's worker, and leave its caller waiting.
    with suppress(FileNotFoundError):
        queue._open(folder, name, None)
    if pin is not None:
        os.close(pin.detach())
    return queue


class Queue(_native.Queue, Generic[T]):
    """A queue of any picklable objects between processes and threads, as `multiprocessing.Queue`.

    Items come out in the order in which their `put` calls took effect. With a `maxsize` of 0, `put` never
    waits: what does not fit in memory spills to files in `$TMPDIR`. Killing a process never wedges the queue.
    `ctx` is accepted and ignored.
    """

    def __init__(self, maxsize: int = 0, *, ctx: object = None) -> None:
        folder = _native.segment_dir(None)
        self._open(folder, f"{_PREFIX}{os.getpid()}.{os.urandom(6).hex()}", max(0, operator.index(maxsize)))

    def __getstate__(self) -> Any:
        return vars(self) or None

    def __reduce__(self) -> tuple[Any, ...]:
        folder, name, descriptor = self._identity()
        # A child that is being started keeps the queue in being, even if this process lets go of it first.
        pin = reduction.DupFd(descriptor) if context.get_spawning_popen() else None
        return _reopen, (type(self), folder, name, pin), self.__getstate__()

    if TYPE_CHECKING:

        def put(self, obj: T, block: bool = True, timeout: float | None = None) -> None: ...
        def get(self, block: bool = True, timeout: float | None = None) -> T: ...

    def put_nowait(self, obj: T) -> None:
        """As `put(obj, False)`."""
        self.put(obj, False)

    def get_nowait(self) -> T:
        """As `get(False)`."""
        return self.get(False)

    def empty(self) -> bool:
        """Whether no item is waiting."""
        return not self.qsize()

    def close(self) -> None:
        """Ends `put` and `get` in this process. What it has put still arrives.

        A queue that this process has used, and that has nothing left, gives back its descriptors and memory.
        """
        self._close(isinstance(self, JoinableQueue))

    def join_thread(self) -> None:
        """Does nothing: an item is on the queue when `put` returns."""

    def cancel_join_thread(self) -> None:
        """Does nothing: no item keeps a process from exiting."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()


class JoinableQueue(Queue[T]):
    """A `Queue` that counts unfinished tasks, as `multiprocessing.JoinableQueue`."""

    def task_done(self) -> None:
        """Says that an item from `get` has been dealt with."""
        if not self._finish():
            raise ValueError("task_done() called too many times")

    def join(self) -> None:
        """Waits until every item is done. Those of a process that was killed are given up, with a warning."""
        if lost := self._join():
            warnings.warn(f"{lost} task(s) went to a process that died", RuntimeWarning, stacklevel=2)


Queue.__module__ = JoinableQueue.__module__ = "ringshard"
os.register_at_fork(after_in_child=_native.prepare_queues_after_fork)
