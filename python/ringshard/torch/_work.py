"""What a call of the backend returns, and the thread that runs asynchronous collectives."""

import queue
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.futures import Future

from .._errors import TimedOut


def seconds(timeout: timedelta | None) -> float | None:
    """PyTorch gives zero or less for no timeout of its own."""
    return timeout.total_seconds() if timeout and timeout > timedelta(0) else None


def _raise_or_return(future: Future[Any]) -> Any:
    outcome = future.value()
    if isinstance(outcome, BaseException):
        raise outcome
    return outcome


class Done(dist.Work):
    """A call that is over."""

    def __init__(self, result: list[torch.Tensor]) -> None:
        super().__init__()
        self._result = result

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def is_success(self) -> bool:
        return True

    def result(self) -> list[torch.Tensor]:
        return self._result

    def get_future(self) -> Future[Any]:
        future: Future[Any] = Future()
        future.set_result(self._result)
        return future


# For a call whose result nobody asks for. A new `Work` costs more than a small collective.
DONE = Done([])


class Pending(Done):
    """A call that another thread finishes."""

    def __init__(self, result: list[torch.Tensor]) -> None:
        super().__init__(result)
        self._error: BaseException | None = None
        self._is_over = threading.Event()
        self._outcome: Future[Any] = Future()

    def mark(self, error: BaseException | None) -> None:
        self._error = error
        self._is_over.set()

    def announce(self) -> None:
        """Runs the future's callbacks, which may make calls of their own."""
        self._outcome.set_result(self._error or self._result)

    def attempt(self, call: Callable[[], None]) -> None:
        try:
            call()
        except BaseException as error:
            self.mark(error)
        else:
            self.mark(None)
        self.announce()

    def wait(self, timeout: timedelta | None = None) -> bool:
        if not self._is_over.wait(seconds(timeout)):
            raise TimedOut(f"timed out after {timeout} waiting for an asynchronous call")
        if self._error:
            raise self._error
        return True

    def is_completed(self) -> bool:
        return self._is_over.is_set()

    def is_success(self) -> bool:
        return self._error is None

    def exception(self) -> BaseException | None:
        return self._error

    def get_future(self) -> Future[Any]:
        # Only an error that a callback raises reaches C++. DDP crashes on one from `set_exception`.
        return self._outcome.then(_raise_or_return)


class Distant(Pending):
    """A message to or from another host. As with Gloo itself, only a wait finds out that it is through."""

    def __init__(self, result: list[torch.Tensor], wait: Callable[[timedelta | None], None]) -> None:
        super().__init__(result)
        self._wait, self._is_awaited = wait, threading.Lock()

    def _settle(self, timeout: timedelta | None) -> None:
        if self._is_awaited.acquire(blocking=False):
            self.attempt(lambda: self._wait(timeout))

    def wait(self, timeout: timedelta | None = None) -> bool:
        self._settle(timeout)
        return super().wait(timeout)

    def get_future(self) -> Future[Any]:
        threading.Thread(target=self._settle, args=(None,), daemon=True).start()
        return super().get_future()


class Runner:
    """Runs a group's collectives in the order of their calls. Its thread starts when one needs it."""

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[tuple[Callable[[], None], Pending] | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        # Each has one writer. They are equal while the thread has nothing to do.
        self.begun = self.ended = 0

    def run(self, is_async: bool, result: list[torch.Tensor], call: Callable[[], None]) -> Done:
        # A callback, as in DDP's hooks, may wait for its own call.
        if (not is_async and self.begun == self.ended) or threading.current_thread() is self._thread:
            call()
            return Done(result)
        if self._thread is None:
            self._thread = threading.Thread(target=self._serve, name="ringshard-collectives", daemon=True)
            self._thread.start()
        work = Pending(result)
        self.begun += 1
        self._calls.put((call, work))
        if not is_async:
            work.wait()
        return work

    def _serve(self) -> None:
        for call, work in iter(self._calls.get, None):
            work.attempt(call)
            self.ended += 1
            del call, work

    def stop(self) -> None:
        """Returns when the calls so far are over."""
        self._calls.put(None)
        if self._thread and self._thread is not threading.current_thread():
            self._thread.join()
