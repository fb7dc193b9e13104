"""Waiting for channels under asyncio."""

import asyncio
import os
from collections.abc import Callable
from typing import TypeVar
from weakref import WeakKeyDictionary

from ._errors import Empty, Full
from ._native import Selector

_T = TypeVar("_T")
# Adds an end to a selector under a key, and says whether its next change will bring that key.
Watch = Callable[[Selector, int], bool]


class _Waits:
    """The waits of one event loop. They share a selector, so that they cost nothing while they are idle."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.selector = Selector()
        self.futures: dict[int, set[asyncio.Future[None]]] = {}
        loop.add_reader(self.selector.fileno(), self._wake)

    def _wake(self) -> None:
        for key in self.selector.take_woken():
            for future in self.futures.pop(key, ()):
                if not future.done():
                    future.set_result(None)


_waits: WeakKeyDictionary[asyncio.AbstractEventLoop, _Waits] = WeakKeyDictionary()
os.register_at_fork(after_in_child=_waits.clear)


def _waits_of(loop: asyncio.AbstractEventLoop) -> _Waits:
    if loop not in _waits:
        # An end that a closed loop still watched would need a FIFO of its own.
        for reference in _waits.keyrefs():
            if (other := reference()) and other.is_closed():
                _waits.pop(other, None)
        _waits[loop] = _Waits(loop)
    return _waits[loop]


async def retry(attempt: Callable[[], _T], watch: Watch, key: int) -> _T:
    """Makes a call that does not wait, until it succeeds. `key` stands for what `watch` adds."""
    loop = asyncio.get_running_loop()
    # A busy channel must not starve other tasks.
    await asyncio.sleep(0)
    while True:
        try:
            return attempt()
        except (Empty, Full):
            pass
        waits = _waits_of(loop)
        if not watch(waits.selector, key):
            await asyncio.sleep(0)
            continue
        future = loop.create_future()
        futures = waits.futures.setdefault(key, set())
        futures.add(future)
        try:
            await future
        finally:
            futures.remove(future)
