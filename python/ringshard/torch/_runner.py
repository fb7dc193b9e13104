"""Running a group's collectives in the order of their calls, with as little of a thread as can be.

An asynchronous call is first tried on the caller's thread. If the other ranks are not there in a moment, it
is postponed, with this rank's part of the first step done. A call of one step then holds nobody up, and is
finished by whoever waits for it or makes the next call. Only a longer one, or one with a future, needs the
group's thread.
"""

import math
import os
import queue
import threading
from collections import deque
from collections.abc import Callable
from datetime import timedelta

import torch

from .._errors import Empty
from ._hosts import Host, Hosts
from ._work import Done, Pending, seconds

# Longer than the ranks of a loop drift apart, and shorter than a handover to the thread.
_GRACE_S = 100e-6
# A large call waits about as long again as it will take: with no core to spare, the thread would cost more.
_GRACE_S_PER_BYTE = 0.4e-9
# A larger call is worth running beside the caller's computation, if there is a core for it.
_INLINE_BYTES = 256 << 10


class Queued(Pending):
    def __init__(self, runner: "Runner", result: list[torch.Tensor], call: Callable[[], None]) -> None:
        super().__init__(result)
        self._runner, self.call, self.number = runner, call, runner.calls
        # The last call that was made before its future was asked for.
        self.horizon = self.number

    def finish_here(self, timeout: timedelta | None) -> None:
        if seconds(timeout) is not None or not self._runner.try_drive(self, None):
            self._runner.wake()

    def finish_elsewhere(self) -> None:
        self.horizon = self._runner.calls
        self._runner.wake()

    def poll(self) -> None:
        self._runner.try_drive(self, 0)


class Runner:
    def __init__(self, hosts: Host | Hosts) -> None:
        self._hosts = hosts
        # The calls that are not over, or whose callbacks are not. Only the holder of the lock removes any.
        self.backlog: deque[Queued] = deque()
        self.lock = threading.Lock()
        # The thread that is inside a callback.
        self._announcer: int | None = None
        self._wakes: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self.calls = 0
        self._inline_bytes: float = -1
        if isinstance(hosts, Host):
            has_spare_core = len(os.sched_getaffinity(0)) > len(hosts.ranks) * torch.get_num_threads()
            self._inline_bytes = _INLINE_BYTES if has_spare_core else math.inf
            self._set_grace, self._one_step_bytes = hosts.group.set_grace, hosts.group.one_step_bytes()

    def run(
        self, is_async: bool, result: list[torch.Tensor], call: Callable[[], None], size: int, is_simple: bool
    ) -> Done:
        """`call` may be made again until it has got through its first collective, which `is_simple` if it is
        the only one, and has the `size` in bytes on every rank."""
        self.calls += 1
        # A callback's call comes where it would on a rank whose future was ready when it was asked for.
        if self._announcer == threading.get_ident():
            self._catch_up(self.backlog[0].horizon)
            self._attempt(call, None)
        elif is_async:
            return self._start(result, call, size, is_simple)
        else:
            with self.lock:
                self._drive(None, None)
                self._attempt(call, None)
        return Done(result)

    def _start(
        self, result: list[torch.Tensor], call: Callable[[], None], size: int, is_simple: bool
    ) -> Done:
        if size > self._inline_bytes or not self.lock.acquire(blocking=False):
            return self._queue(result, call, needs_thread=True)
        try:
            if self.backlog and not self._drive(None, _GRACE_S):
                return self._queue(result, call, needs_thread=True)
            if self._attempt(call, _GRACE_S + size * _GRACE_S_PER_BYTE):
                return Done(result)
            return self._queue(result, call, needs_thread=not is_simple or size > self._one_step_bytes)
        except Exception as error:
            failed = Pending(result)
            failed.mark(error)
            return failed
        finally:
            self.lock.release()

    def _queue(self, result: list[torch.Tensor], call: Callable[[], None], needs_thread: bool) -> Queued:
        work = Queued(self, result, call)
        self.backlog.append(work)
        if needs_thread:
            self.wake()
        return work

    def _attempt(self, call: Callable[[], None], grace: float | None) -> bool:
        """Returns false if the call is postponed."""
        if grace is not None:
            self._set_grace(grace)
        try:
            call()
        except Empty:
            return False
        except RuntimeError as error:
            raise self._hosts.explain(error) from None
        finally:
            if grace is not None:
                self._set_grace(None)
        return True

    def _drive(self, last: Queued | None, grace: float | None) -> bool:
        """Runs the backlog, up to `last` if that is given. Returns false if a call is postponed."""
        while self.backlog and not (last and last.is_over):
            work = self.backlog[0]
            try:
                if not work.is_over and not self._finish(work, grace):
                    return False
            finally:
                if work.is_over:
                    self._retire(work)
        return True

    def _finish(self, work: Queued, grace: float | None) -> bool:
        try:
            if not self._attempt(work.call, grace):
                return False
        except BaseException as error:
            work.mark(error)
            if not isinstance(error, Exception):
                raise
        else:
            work.mark(None)
        return True

    def _catch_up(self, number: int) -> None:
        """Inside a callback, finishes the calls up to this one. Their own callbacks wait for their turn."""
        for work in list(self.backlog):
            if work.number <= number and not work.is_over:
                self._finish(work, None)

    def _retire(self, work: Queued) -> None:
        self._announcer = threading.get_ident()
        try:
            work.announce()
        finally:
            self._announcer = None
            self.backlog.popleft()
            del work.call

    def try_drive(self, last: Queued, grace: float | None) -> bool:
        """Returns false if another thread is at it."""
        if grace is None and self._announcer == threading.get_ident():
            self._catch_up(last.number)
            return True
        if (grace is not None and self._inline_bytes < 0) or not self.lock.acquire(blocking=False):
            return False
        try:
            self._drive(last, grace)
        finally:
            self.lock.release()
        return True

    def wake(self) -> None:
        if self._thread is None:
            self._thread = threading.Thread(target=self._serve, name="ringshard-collectives", daemon=True)
            self._thread.start()
        self._wakes.put(True)

    def _serve(self) -> None:
        while self._wakes.get():
            with self.lock:
                self._drive(None, None)

    def stop(self) -> None:
        """Returns when the calls so far are over."""
        if self._announcer != threading.get_ident():
            with self.lock:
                self._drive(None, None)
        self._wakes.put(False)
