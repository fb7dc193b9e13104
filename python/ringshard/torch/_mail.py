"""Tagged messages between the ranks of one host.

Each rank has a `Queue` for an inbox, so a send never waits. A receive is matched while someone waits for it.
"""

import threading
import time
from collections import deque
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.futures import Future

from .. import _native
from .._errors import Empty, Error, PeerDied, TimedOut
from .._queue import Queue, _reopen
from ._hosts import Host
from ._tensors import as_bytes, check, fill
from ._work import Done, Pending, seconds

# How often a wait asks whether its sender is alive.
_PROBE_S = 0.02
_T = TypeVar("_T")
Letter = tuple[int, int, Any]


class Receipt(Pending):
    """A receive that has been posted."""

    def __init__(self, mail: "Mail", tensor: Tensor, source: int | None, tag: int) -> None:
        super().__init__([tensor])
        self._mail, self.source, self.tag = mail, source, tag

    def accept(self, letter: Letter) -> None:
        self.source = letter[0]
        try:
            fill(self._result[0], torch.from_numpy(letter[2]), letter[0])
        except Exception as error:
            self.mark(error)
        else:
            self.mark(None)

    def wait(self, timeout: timedelta | None = None) -> bool:
        self._mail.settle(self, seconds(timeout))
        return super().wait()

    def is_completed(self) -> bool:
        self._mail.sort(self, 0)
        return super().is_completed()

    def _source_rank(self) -> int:
        return -1 if self.source is None else self.source

    source_rank = _source_rank

    def get_future(self) -> Future[Any]:
        threading.Thread(target=self._mail.settle, args=(self, None), daemon=True).start()
        return super().get_future()


class Mail:
    def __init__(self, inbox: Queue[Letter], host: Host, timeout: timedelta) -> None:
        self._inbox, self._host, self.timeout = inbox, host, timeout
        self._folder, self._rank = _native.segment_dir(None), host.ranks[host.index]
        self._outboxes = {self._rank: inbox}
        # Held while the inbox is read, so that letters are matched in order.
        self._sorting, self._matching = threading.Lock(), threading.Lock()
        self._posted: dict[int, deque[Receipt]] = {}
        self._early: dict[int, deque[Letter]] = {}

    def _check(self, rank: int) -> None:
        try:
            self._host.liveness_probe.check(self._host.ranks.index(rank))
        except Error as error:
            raise self._host.explain(error) from None

    def send(self, tensor: Tensor, to: int, tag: int) -> Done:
        self._check(to)
        if to not in self._outboxes:
            self._outboxes[to] = _reopen(Queue, self._folder, self._host.members[to].inbox, None)
        self._outboxes[to].put((self._rank, tag, as_bytes(tensor).numpy()))
        return Done([tensor])

    def receive(self, tensor: Tensor, source: int | None, tag: int) -> Receipt:
        check(tensor)
        receipt = Receipt(self, tensor, source, tag)
        with self._matching:
            letter = _take(self._early, tag, lambda letter: source in (None, letter[0]))
            if letter is None:
                self._posted.setdefault(tag, deque()).append(receipt)
        if letter is not None:
            receipt.accept(letter)
            receipt.announce()
        return receipt

    def sort(self, receipt: Receipt, patience: float) -> None:
        """Hands out letters until `receipt` has its own, or none comes for `patience` seconds."""
        while not receipt._is_over.is_set():
            if not self._sorting.acquire(blocking=False):
                receipt._is_over.wait(min(patience, 0.001))
                return
            try:
                # Asked first, since what a rank sent before it went still counts.
                gone = self._gone(receipt.source)
                served, failure = self._deliver(self._inbox.get(timeout=0 if gone else patience)), None
            except Empty:
                if not gone:
                    return
                served, failure = None, gone
            except Error as error:
                served, failure = None, error
            finally:
                self._sorting.release()
            if served:
                served.announce()
            if failure:
                return self._fail(receipt, failure)

    def _deliver(self, letter: Letter) -> Receipt | None:
        source, tag, _ = letter
        with self._matching:
            receipt = _take(self._posted, tag, lambda receipt: receipt.source in (None, source))
            if receipt is None:
                self._early.setdefault(tag, deque()).append(letter)
        if receipt is not None:
            receipt.accept(letter)
        return receipt

    def _gone(self, source: int | None) -> Error | None:
        """Why no letter can come any more: its sender has gone; or, if anyone may send it, one has died."""
        others = [rank for rank in self._host.ranks if rank != self._rank] if source is None else [source]
        errors = []
        for rank in others:
            try:
                self._check(rank)
            except Error as error:
                errors.append(error)
        deaths = [error for error in errors if isinstance(error, PeerDied)]
        return next(iter(deaths or (errors if len(errors) == len(others) else [])), None)

    def _fail(self, receipt: Receipt, error: Error) -> None:
        with self._matching:
            is_posted = _take(self._posted, receipt.tag, lambda posted: posted is receipt) is not None
        if is_posted:
            receipt.mark(error)
            receipt.announce()

    def settle(self, receipt: Receipt, timeout: float | None) -> None:
        """Returns when `receipt` has its letter or its error."""
        timeout = timeout or self.timeout.total_seconds()
        deadline = time.monotonic() + timeout
        while not receipt._is_over.is_set():
            self.sort(receipt, _PROBE_S)
            if time.monotonic() > deadline:
                whom = (
                    "any rank"
                    if receipt.source is None
                    else f"rank {self._host.members[receipt.source].global_rank}"
                )
                self._fail(
                    receipt,
                    TimedOut(f"timed out after {timeout} s waiting for the tag {receipt.tag} from {whom}"),
                )

    def close(self) -> None:
        for outbox in self._outboxes.values():
            outbox._release()
        # Those of ranks that were killed.
        for rank in self._host.ranks:
            _native.sweep_queues(self._folder, self._host.members[rank].inbox)


def _take(by_tag: dict[int, deque[_T]], tag: int, is_wanted: Callable[[_T], bool]) -> _T | None:
    """Removes the oldest entry with this tag that is wanted."""
    entries = by_tag.get(tag, deque())
    for index, entry in enumerate(entries):
        if is_wanted(entry):
            del entries[index]
            if not entries:
                del by_tag[tag]
            return entry
    return None
