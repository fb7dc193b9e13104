"""Arrays in shared memory, which are sent with no copy and freed in any order."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from . import _exit, _native  # noqa: F401

Array = np.ndarray[Any, Any]


@dataclass(frozen=True)
class BufferHandle:
    """An array on its way to another process, from `Pool.give`. It can be pickled, and taken once."""

    _raw: bytes
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


class Pool:
    """Shared buffers of any size, by name. A buffer goes back to the pool when its last array or view has
    gone.

    The buffers of a process that dies come back. One that has been given or sent belongs to its handle, and
    outlives its sender. `limit` bounds the bytes of all buffers; the default is the existing pool's, or none.
    It pickles as its name.
    """

    def __init__(
        self,
        name: str,
        *,
        limit: int | None = None,
        group_access: bool = False,
        dir: str | os.PathLike[str] | None = None,
    ) -> None:
        self.__setstate__((name, _native.segment_dir(dir), limit, group_access))

    def __getstate__(self) -> Any:
        return self._options

    def __setstate__(self, options: Any) -> None:
        self._options, self._native = options, _native.Pool(*options)

    def alloc(self, shape: int | Sequence[int], dtype: DTypeLike = np.uint8) -> Array:
        """A writable array, with whatever its buffer's last user left in it.

        It never waits: past the limit, or on a full filesystem, it raises `OSError` with `ENOSPC`.
        """
        return self._native.alloc(shape, dtype)

    def give(self, array: Array) -> BufferHandle:
        """Gives up a whole array of this pool's for a handle, to put on a `ringshard.Queue`.

        The array becomes read-only, and neither it nor its views may be used any more.
        """
        return BufferHandle(self._native.give(array), array.shape, array.dtype)

    def take(self, handle: BufferHandle) -> Array:
        """The array that a handle stands for, writable. Raises `Invalid` if it has been taken already."""
        return np.ndarray(handle.shape, handle.dtype, self._native.take(handle._raw))

    def send(self, sender: _native.Sender, array: Array, timeout: float | None = None) -> None:
        """As `give`, and sends the buffer on a `channel.Queue`, whose receiver may be a Rust program."""
        self._native.send(sender, array, timeout)

    def recv(self, receiver: _native.Receiver, timeout: float | None = None) -> Array:
        """Waits for the next buffer on a `channel.Queue`, and returns its bytes, writable."""
        return self._native.recv(receiver, timeout)

    def trim(self) -> None:
        """Gives the pages of all free buffers back to the system."""
        self._native.trim()

    def close(self) -> None:
        """Leaves the pool. Its arrays stay valid."""
        self._native.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Pool {self._options[0]!r}>"


Pool.__module__ = BufferHandle.__module__ = "ringshard"
