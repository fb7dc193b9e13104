"""A read-only list that is stored once for all processes."""

import operator
import os
import pickle
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self, TypeVar, overload

from . import _exit, _native  # noqa: F401

T = TypeVar("T")


def _pickles(records: Iterable[object]) -> Iterator[bytes]:
    for record in records:
        yield pickle.dumps(record, 5)


class SharedList(Sequence[T]):
    """A read-only list of any picklable records, in shared memory. Each access unpickles a fresh copy of one.

    A worker that reads all of it grows by nothing, where a forked worker ends up copying a Python list. It
    pickles as its name, and lasts while a process has it open. If a list of this `name` exists, that is
    opened, and `records` is not looked at.
    """

    name: str
    """By default it is random."""

    def __init__(
        self, records: Iterable[T], *, name: str | None = None, dir: str | os.PathLike[str] | None = None
    ) -> None:
        self._attach(name or f"list.{os.getpid()}.{os.urandom(6).hex()}", dir, _pickles(records), None)

    @classmethod
    def open(
        cls, name: str, *, timeout: float | None = 0, dir: str | os.PathLike[str] | None = None
    ) -> "SharedList[Any]":
        """The list that another process makes. After `timeout` seconds it raises `FileNotFoundError`."""
        shared = cls.__new__(cls)
        shared._attach(name, dir, None, timeout)
        return shared

    def _attach(self, name: str, dir: Any, records: Iterator[bytes] | None, timeout: float | None) -> None:
        self.name, self._dir = name, _native.segment_dir(dir)
        self._records = _native.Records(self._dir, name, records, timeout)

    def __getstate__(self) -> tuple[str, str]:
        return self.name, str(self._dir)

    def __setstate__(self, state: tuple[str, str]) -> None:
        self._attach(*state, None, 0)

    def __len__(self) -> int:
        return len(self._records)

    @overload
    def __getitem__(self, index: int) -> T: ...
    @overload
    def __getitem__(self, index: slice) -> list[T]: ...
    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return [self[one] for one in range(len(self))[index]]
        return pickle.loads(self._records.get(operator.index(index)))

    def close(self) -> None:
        """Lets go of the list in this process."""
        self._records.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<SharedList {self.name!r}>"


SharedList.__module__ = "ringshard"
