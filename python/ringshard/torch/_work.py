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

    def finish(self, error: BaseException | None = None) -> None:
        self._error = error
        self._is_over.set()
        self._outcome.set_result(error or self._result)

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


class Distant(Done):
    """A message to or from another host. As with Gloo itself, only `wait` finds out that it is through."""

    def __init__(self, result: list[torch.Tensor], finish: Callable[[timedelta | None], None]) -> None:
        super().__init__(result)
        self._finish: Callable[[timedelta | None], None] | None = finish

    def wait(self, timeout: timedelta | None = None) -> bool:
        if self._finish:
            self._finish(timeout)
            self._finish = None
        return True

    def is_completed(self) -> bool:
        return self._finish is None

    def get_future(self) -> Future[Any]:
        self.wait()
        return super().get_future()


class Runner:
    """Runs a group's collectives in the order of their calls. Its thread starts when one needs it."""

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[tuple[Callable[[], None], Pending] | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self.last: Pending | None = None

    def run(self, is_async: bool, result: list[torch.Tensor], call: Callable[[], None]) -> Done:
        if not is_async and (self.last is None or self.last.is_completed()):
            self.last = None
            call()
            return Done(result)
        if self._thread is None:
            self._thread = threading.Thread(target=self._serve, name="ringshard-collectives", daemon=True)
            self._thread.start()
        work = self.last = Pending(result)
        self._calls.put((call, work))
        if not is_async:
            work.wait()
        return work

    def _serve(self) -> None:
        for call, work in iter(self._calls.get, None):
            try:
                call()
            except BaseException as error:
                work.finish(error)
            else:
                work.finish()
            del call, work

    def stop(self) -> None:
        """Returns when the calls so far are over."""
        self._calls.put(None)
        if self._thread and self._thread is not threading.current_thread():
            self._thread.join()
