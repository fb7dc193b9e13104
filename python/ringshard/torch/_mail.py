"""`send` and `recv` between the ranks of one host, on the group's mailbox.

A message goes to the first receive that was posted for it. That is settled while someone waits for one of its
tag.
"""

import threading
import time
from collections import deque
from datetime import timedelta

import torch
from torch import Tensor

from .._errors import Empty, Error, Invalid, TimedOut
from ._hosts import Host, explained
from ._tensors import check, flat, in_place
from ._work import Done, Pending, seconds

# How often a wait looks whether another thread has served it.
_LOOK_S = 0.05


class Receipt(Pending):
    """A receive that has been posted."""

    def __init__(self, mail: "Mail", tensor: Tensor, source: int | None, tag: int) -> None:
        super().__init__([tensor])
        self._mail, self.tensor, self.source, self.tag = mail, tensor, source, tag

    def finish_here(self, timeout: timedelta | None) -> None:
        self._mail.settle(self, seconds(timeout))

    def finish_elsewhere(self) -> None:
        threading.Thread(target=self.finish_here, args=(None,), daemon=True).start()

    def poll(self) -> None:
        while not self.is_over and self._mail.deliver(self, 0):
            pass

    def _source_rank(self) -> int:
        return -1 if self.source is None else self.source

    source_rank = _source_rank


class Mail:
    def __init__(self, host: Host, timeout: timedelta) -> None:
        self._host, self._mailbox, self.timeout = host, host.group.mailbox(), timeout
        self._index_of = {rank: index for index, rank in enumerate(host.ranks)}
        self._matching = threading.Lock()
        self._posted: dict[int, deque[Receipt]] = {}

    def send(self, tensor: Tensor, to: int, tag: int) -> Done:
        explained(self._host, self._mailbox.send, self._index_of[to], tag % 2**64, flat(tensor), "bytes")
        return Done([])

    def receive(self, tensor: Tensor, source: int | None, tag: int) -> Receipt:
        check(tensor)
        receipt = Receipt(self, tensor, source, tag % 2**64)
        with self._matching:
            self._posted.setdefault(receipt.tag, deque()).append(receipt)
        return receipt

    def deliver(self, receipt: Receipt, patience: float) -> bool:
        """Hands out a message that `receipt` could take. Returns false if none came for `patience`
        seconds."""
        index = None if receipt.source is None else self._index_of[receipt.source]
        try:
            index, _ = self._mailbox.probe(index, receipt.tag, patience)
            with self._matching:
                if receipt.is_over:
                    return True
                # Another thread may have taken that one.
                _, size = self._mailbox.probe(index, receipt.tag, 0)
                sources = None, self._host.ranks[index]
                served = next(one for one in self._posted[receipt.tag] if one.source in sources)
                self._end(served, self._fill(served, index, size))
        except (Empty, TimedOut):
            return False
        except Error as error:
            self._fail(receipt, self._host.explain(error))
        else:
            served.announce()
        return True

    def _fill(self, receipt: Receipt, index: int, size: int) -> Exception | None:
        receipt.source, room = self._host.ranks[index], receipt.tensor.nbytes
        target = receipt.tensor if size <= room else torch.empty(size, dtype=torch.uint8)
        timeout = self.timeout.total_seconds()
        try:
            in_place(target, lambda values: self._mailbox.recv(index, receipt.tag, values, "bytes", timeout))
        except Error as error:
            return self._host.explain(error)
        if size > room:
            return Invalid(f"rank {receipt.source} sent {size} bytes, and the tensor for them holds {room}")
        return None

    def _end(self, receipt: Receipt, error: Exception | None) -> None:
        self._posted[receipt.tag].remove(receipt)
        if not self._posted[receipt.tag]:
            del self._posted[receipt.tag]
        del receipt.tensor
        receipt.mark(error)

    def _fail(self, receipt: Receipt, error: Exception) -> None:
        with self._matching:
            if not receipt.is_over:
                self._end(receipt, error)
        receipt.announce()

    def settle(self, receipt: Receipt, timeout: float | None) -> None:
        """Returns when `receipt` has its message or its error."""
        timeout = timeout or self.timeout.total_seconds()
        deadline = time.monotonic() + timeout
        while not receipt.is_over:
            if not self.deliver(receipt, min(_LOOK_S, timeout)) and time.monotonic() > deadline:
                source = receipt.source
                whom = "any rank" if source is None else f"rank {self._host.members[source].global_rank}"
                message = f"timed out after {timeout} s waiting for the tag {receipt.tag} from {whom}"
                self._fail(receipt, TimedOut(message))

    def close(self) -> None:
        self._mailbox.close()
