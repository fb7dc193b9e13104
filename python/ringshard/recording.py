"""Recordings of a queue or a broadcast: making one, and reading it.

ticks = Recording("ticks.rec").array("Tick")
pandas.DataFrame(ticks)
"""

import os
import time
import warnings
import weakref
from collections.abc import Iterator
from datetime import datetime
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from . import _native, channel
from ._errors import Invalid, TimedOut

__all__ = ["Message", "Recorder", "Recording"]

_Path = str | os.PathLike[str]
# A sequence, or a time.
_Point = int | datetime | np.datetime64 | None
_NEVER = 2**64 - 1


class Message(NamedTuple):
    """A recorded message. Its times are in nanoseconds since 1970."""

    sequence: int
    time_ns: int
    """Its stamp, or else the recorder's time."""
    stamp_ns: int | None
    sender: int
    type_id: int
    layout: str
    """Such as `Tick{id:u64,price:f64}`."""
    payload: bytes


def _point(point: _Point, default: int) -> tuple[int, int]:
    if point is None:
        return default, default
    if isinstance(point, datetime):
        # pandas's timestamps have nanoseconds too.
        whole = round(point.replace(microsecond=0).timestamp()) * 10**9
        return default, max(0, whole + point.microsecond * 1000 + getattr(point, "nanosecond", 0))
    if isinstance(point, np.datetime64):
        return default, max(0, int(point.astype("M8[ns]").astype(np.int64)))
    if not isinstance(point, int | np.integer) or point < 0:
        raise Invalid(f"a place in a recording is a sequence, a datetime or a datetime64, not {point!r}")
    return int(point), default


class Recording:
    """The recording in a folder, whose recorder may still be writing.

    `start` and `end` are sequences or times, and `end` is left out. A gap or a damaged place gives a warning,
    and the rest is read.
    """

    def __init__(self, folder: _Path) -> None:
        self._folder = os.path.abspath(folder)
        summary = self._open().summary()
        self.channel: str = summary["channel"]
        self.kind: str = summary["kind"]
        self.sequences = range(*summary["sequences"])
        """As it was when this was opened, like `times` and `types`."""
        self.times = tuple(np.datetime64(ns, "ns") for ns in summary["times_ns"])
        self.types: dict[str, str] = dict(summary["types"])
        """Each type's layout, by its name."""

    def _open(self, start: _Point = None, end: _Point = None) -> _native.Recording:
        return _native.Recording(self._folder, _point(start, 0), _point(end, _NEVER))

    def _warn(self, reader: _native.Recording) -> None:
        for fault in reader.take_faults():
            warnings.warn(f"in the recording of {self.channel!r}, {fault}", RuntimeWarning, stacklevel=4)

    def _tables(self, wanted: str | None, start: _Point, end: _Point) -> dict[str, NDArray[Any]]:
        reader, arrays = self._open(start, end), {}
        for name, columns, size, data in reader.tables(wanted):
            if name in arrays:
                raise Invalid(f"{name} has had several layouts: choose a part that has one")
            names, offsets, formats = zip(*columns, strict=True)
            arrays[name] = data.view(
                np.dtype({"names": names, "offsets": offsets, "formats": formats, "itemsize": size})
            )
        self._warn(reader)
        return arrays

    def arrays(self, start: _Point = None, end: _Point = None) -> dict[str, NDArray[Any]]:
        """A structured array for each type that has a fixed size, by its name, as pandas and Polars take it.

        Its first columns are `_time`, `_sequence`, `_sender` and `_stamped`. Nested fields are flattened, as
        in `bid.price` and `sizes[0]`, and a message that is a vector gives a row for each item.
        """
        return self._tables(None, start, end)

    def array(self, type: str | int | None = None, start: _Point = None, end: _Point = None) -> NDArray[Any]:
        """As `arrays`, for the type with this name or id, or the only one."""
        arrays = self._tables(None if type is None else str(type), start, end)
        if len(arrays) != 1:
            raise Invalid(
                f"this part has {len(arrays)} such types of a fixed size; the recording has "
                f"{list(self.types)}"
            )
        return arrays.popitem()[1]

    def messages(self, start: _Point = None, end: _Point = None) -> Iterator[Message]:
        """Each message in order, whatever its type."""
        reader = self._open(start, end)
        while True:
            fields = reader.next()
            self._warn(reader)
            if fields is None:
                return
            yield Message(*fields)

    def __iter__(self) -> Iterator[Message]:
        return self.messages()

    def __repr__(self) -> str:
        return f"<Recording of the {self.kind} {self.channel!r}, sequences {self.sequences}>"


class Recorder:
    """Records a channel into a folder, on a thread of its own, as `ringshard record` does.

    A `Queue` or a `Broadcast` is created if it is missing, and a name must exist. It ends when the senders
    have closed, unless `keep_open`, or after `count` messages. `max_age` and `sync_every` are in seconds.
    """

    def __init__(
        self,
        of: str | channel.Queue | channel.Broadcast,
        folder: _Path,
        *,
        lossy: bool = False,
        keep_open: bool = False,
        count: int | None = None,
        file_bytes: int | None = None,
        max_bytes: int | None = None,
        max_age: float | None = None,
        sync_every: float | None = None,
    ) -> None:
        name, kind, dir = (of, None, None) if isinstance(of, str) else (of.name, of._KIND, of.dir)
        limits = {"count": count, "file_bytes": file_bytes, "max_bytes": max_bytes, "max_age": max_age}
        place = {"name": name, "kind": kind, "dir": _native.segment_dir(dir), "folder": folder}
        self._native = _native.Recorder(
            place | limits | {"lossy": lossy, "keep_open": keep_open, "sync_every": sync_every}
        )
        self._stop, self._messages = weakref.finalize(self, self._native.stop), 0
        if self._native.why_lossy and not lossy:
            warnings.warn(
                f"{name!r} is recorded lossily, since {self._native.why_lossy}", RuntimeWarning, stacklevel=2
            )

    def wait(self, timeout: float | None = None) -> int:
        """Waits until it ends by itself. Returns the number of messages, or raises what ended it."""
        started = time.monotonic()
        while self._native.is_running():
            if timeout is not None and time.monotonic() - started >= timeout:
                raise TimedOut(f"the recorder is still running after {timeout} s")
            time.sleep(0.005)
        return self.close()

    def close(self) -> int:
        """Writes what has been sent so far, and ends. Returns as `wait` does."""
        self._messages = self._stop() or self._messages
        return self._messages

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()
