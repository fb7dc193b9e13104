"""What a call of the backend returns."""

import sys
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.futures import Future

from .._errors import TimedOut

_NO_TIME = timedelta(0)


def seconds(timeout: timedelta | None) -> float | None:
    """PyTorch gives zero or less for no timeout of its own."""
    return timeout.total_seconds() if timeout and timeout > _NO_TIME else None


def _raise_or_return(future: Future[Any]) -> Any:
    outcome = future.value()
    if isinstance(outcome, BaseException):
        raise outcome
    return outcome


class Done(dist.Work):
    """A call that is over."""

    is_over = True
    _is_used = False

    def __init__(self, result: list[torch.Tensor]) -> None:
        dist.Work.__init__(self)
        self._result = result
        if _MUST_KEEP:
            _keep(self)

    def wait(self, timeout: timedelta | None = None) -> bool:
        self._is_used = True
        return True

    def is_completed(self) -> bool:
        return True

    def is_success(self) -> bool:
        return True

    def result(self) -> list[torch.Tensor]:
        return self._result

    def get_future(self) -> Future[Any]:
        self._is_used = True
        future: Future[Any] = Future()
        future.set_result(self._result)
        return future


# Before 2.8, a caller in C++ holds only the C++ half of a `Work`, and would wait for ever once the other half
# has gone.
_MUST_KEEP = torch.__version__ < (2, 8)
_kept: deque[Done] = deque(maxlen=4096)
_holding_tensors: deque[Done] = deque(maxlen=64)


def _keep(work: Done) -> None:
    """Keeps the latest ones alive. One that has been used, and that Python has let go of, loses its
    tensors."""
    for _ in range(min(2, len(_holding_tensors))):
        old = _holding_tensors.popleft()
        # The references are `old`, the argument, and the one in `_kept`.
        if old._is_used and old.is_over and sys.getrefcount(old) <= 3:
            old._result = []
        else:
            _holding_tensors.append(old)
    _kept.append(work)
    _holding_tensors.append(work)


class Pending(Done):
    """A call that is finished later: by whoever waits for it, or else by another thread."""

    _error: BaseException | None = None
    is_over = False

    def __init__(self, result: list[torch.Tensor]) -> None:
        super().__init__(result)
        self._outcomes: list[Future[Any]] = []
        # Released when the call is over. An `Event` costs more than a small collective.
        self._latch = threading.Lock()
        self._latch.acquire()

    def finish_here(self, timeout: timedelta | None) -> None:
        """Finishes the call on this thread, or sees to it that another does."""

    def finish_elsewhere(self) -> None:
        """Sees to it that the call ends with nobody waiting for it."""

    def poll(self) -> None:
        """Finishes the call if that takes no waiting."""

    def mark(self, error: BaseException | None) -> None:
        self._error, self.is_over = error, True
        self._latch.release()

    def announce(self) -> None:
        """Runs the futures' callbacks, which may make calls of their own."""
        while self._outcomes:
            # Another thread may take the last one first.
            with suppress(IndexError):
                self._outcomes.pop(0).set_result(self._error or self._result)

    def wait(self, timeout: timedelta | None = None) -> bool:
        self._is_used = True
        if not self.is_over:
            self.finish_here(timeout)
        if not self.is_over:
            if not self._latch.acquire(timeout=seconds(timeout) or -1):
                raise TimedOut(f"timed out after {timeout} waiting for an asynchronous call")
            self._latch.release()
        if self._error:
            raise self._error
        return True

    def is_completed(self) -> bool:
        if not self.is_over:
            self.poll()
        return self.is_over

    def is_success(self) -> bool:
        return self._error is None

    def exception(self) -> BaseException | None:
        return self._error

    def get_future(self) -> Future[Any]:
        self._is_used = True
        outcome: Future[Any] = Future()
        # Only an error that a callback raises reaches C++. DDP crashes on one from `set_exception`.
        future = outcome.then(_raise_or_return)
        self._outcomes.append(outcome)
        if self.is_over:
            self.announce()
        else:
            self.finish_elsewhere()
        return future


class Distant(Pending):
    """A message to or from another host. As with Gloo itself, only a wait finds out that it is through."""

    def __init__(
        self, result: list[torch.Tensor], peer: int, wait: Callable[[timedelta | None], None]
    ) -> None:
        super().__init__(result)
        self._peer, self._wait, self._is_awaited = peer, wait, threading.Lock()

    def finish_here(self, timeout: timedelta | None) -> None:
        if not self._is_awaited.acquire(blocking=False):
            return
        try:
            self._wait(timeout)
        except BaseException as error:
            self.mark(error)
        else:
            self.mark(None)
        self.announce()

    def finish_elsewhere(self) -> None:
        threading.Thread(target=self.finish_here, args=(None,), daemon=True).start()

    def _source_rank(self) -> int:
        return self._peer

    source_rank = _source_rank
