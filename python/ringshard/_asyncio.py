"""Waiting for a channel's descriptor under asyncio."""

import asyncio
import os
from collections.abc import Callable
from typing import TypeVar

from . import _native
from ._errors import Empty, Full

_T = TypeVar("_T")
# How soon a wait ends if its end is closed meanwhile, which makes no descriptor readable.
_CLOSE_CHECK_S = 0.25


class _Waits:
    """The waits of one event loop. They share a timer, so that any number costs the same when idle."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self.futures: set[asyncio.Future[None]] = set()
        self.closed_count = _native.closed_count()
        self.timer = loop.call_later(_CLOSE_CHECK_S, self._check)

    def _check(self) -> None:
        if self.closed_count != (count := _native.closed_count()):
            self.closed_count = count
            for future in self.futures:
                _finish(future)
        self.timer = self.loop.call_later(_CLOSE_CHECK_S, self._check)


_waits: dict[asyncio.AbstractEventLoop, _Waits] = {}


def _finish(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)


async def _readable(fileno: Callable[[], int]) -> None:
    loop = asyncio.get_running_loop()
    # Each waiting task has a descriptor of its own, since a loop keeps one reader for each.
    descriptor = os.dup(fileno())
    waits = _waits.get(loop) or _waits.setdefault(loop, _Waits(loop))
    future = loop.create_future()
    waits.futures.add(future)
    try:
        loop.add_reader(descriptor, _finish, future)
        await future
    finally:
        loop.remove_reader(descriptor)
        os.close(descriptor)
        waits.futures.remove(future)
        if not waits.futures:
            _waits.pop(loop).timer.cancel()


async def retry(attempt: Callable[[], _T], fileno: Callable[[], int]) -> _T:
    """Makes a call that does not wait, until it succeeds."""
    # A busy channel must not starve other tasks.
    await asyncio.sleep(0)
    while True:
        try:
            return attempt()
        except (Empty, Full):
            pass
        await _readable(fileno)
