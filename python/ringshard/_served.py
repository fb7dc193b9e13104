"""What a table and a collection share: one segment, with its shards, its optimizer and its checkpoints."""

import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from . import _exit, _native, _program  # noqa: F401
from ._errors import Busy
from ._native import Optimizer

Path = str | os.PathLike[str]


def integers(values: ArrayLike) -> NDArray[np.int64]:
    """A key of 2**63 or more becomes the negative number with the same bits."""
    array = np.asarray(values)
    if array.size and array.dtype.kind not in "iu" and not isinstance(values, np.ndarray):
        # No type of NumPy's holds both small and huge keys, unless it is told to.
        mixed = np.asarray(values, object)
        if all(
            isinstance(key, int | np.integer) and not isinstance(key, bool) and -(2**63) <= key < 2**64
            for key in mixed.flat
        ):
            array = np.array([int(key) % 2**64 for key in mixed.flat], np.uint64).reshape(mixed.shape)
    if array.size and array.dtype.kind not in "iu":
        raise TypeError(f"ids and offsets are integers of up to 64 bits, not {array.dtype}")
    return array.astype(np.int64, copy=not array.flags.aligned)


class Lookup(NamedTuple):
    """Ids of one table, in bags. Without offsets each id is a bag."""

    table: int
    ids: NDArray[np.int64]
    offsets: NDArray[np.int64] | None = None
    weights: NDArray[np.float32] | None = None
    is_mean: bool = False
    padding: int | None = None

    @property
    def bags(self) -> int:
        return self.ids.size if self.offsets is None else self.offsets.size


# Lookups, and a matrix with a row for each bag and the columns of each lookup in turn.
Part = tuple[Sequence[Lookup], NDArray[np.float32]]


class Supervisor:
    """The shard processes from `Table.serve`. Any that dies is restarted. They end with this process."""

    _native: _native.Supervisor

    def stop(self) -> None:
        """Lets the shards apply all that has been pushed, and waits until they have ended."""
        self._native.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.stop()


class Segment:
    """One process's hold on a segment of tables, and its worker."""

    def __init__(self, name: str, timeout: float | None, dir: Path | None, **recipe: object) -> None:
        self.place: dict[str, Any] = {"name": name, "timeout": timeout, "dir": _native.segment_dir(dir)}
        self.native = _native.Table(self.place | recipe)
        self.specs = self.native.tables()
        self.supervisors: list[Supervisor] = []
        # For a table that was made on the user's behalf. Its shards start when they are needed.
        self.serves_itself = False
        self.is_closed = False
        self._has_pushed = self._has_warned = False

    def serve(self) -> Supervisor:
        _program.choose()
        supervisor = Supervisor()
        supervisor._native = self.native.serve()
        self.supervisors.append(supervisor)
        return supervisor

    def push(self, parts: Sequence[Part], update: str) -> None:
        if not self.native.is_served():
            self._meet_no_shards()
        self._has_pushed = True
        self.native.push(parts, update)

    def _meet_no_shards(self) -> None:
        if self.serves_itself:
            with suppress(Busy):
                self.serve()
        elif not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"nobody serves {self.place['name']!r}, so it learns nothing: pushes wait until some "
                "process calls serve(), or `ringshard shard` runs",
                RuntimeWarning,
                stacklevel=4,
            )

    def settle(self) -> None:
        """Flushes, unless that could wait for ever or there is nothing to wait for."""
        if self._has_pushed and self.native.is_served():
            self.native.flush()

    @contextmanager
    def served(self) -> Iterator[None]:
        """Has shards running for a block, and flushes after it."""
        supervisor = None
        if not self.native.is_served():
            with suppress(Busy):
                supervisor = self.serve()
        try:
            yield
            self.native.flush()
        finally:
            if supervisor and not self.serves_itself:
                self.supervisors.remove(supervisor)
                supervisor.stop()

    def close(self) -> None:
        self.is_closed = True
        try:
            while self.supervisors:
                self.supervisors.pop().stop()
        finally:
            self.native.close()


class Served:
    """The calls that are about a whole segment."""

    _segment: Segment

    def _attach(self, segment: Segment) -> Self:
        self._segment = segment
        return self

    @classmethod
    def load(
        cls,
        name: str,
        path: Path,
        *,
        tensor: str | None = None,
        optimizer: Optimizer | None = None,
        shards: int | None = None,
        max_workers: int | None = None,
        persistent: bool = False,
        timeout: float | None = None,
        dir: Path | None = None,
        dtype: str | None = None,
    ) -> Self:
        """Creates it from a checkpoint. A table also loads a `.npy` file, or one `tensor` of a safetensors
        file.

        `dtype` is how to store the rows, in place of the checkpoint's way or float32.
        """
        segment = Segment(
            name,
            timeout,
            dir,
            path=path,
            tensor=tensor,
            dtype=dtype,
            optimizer=optimizer,
            shards=shards,
            max_workers=max_workers,
            persistent=persistent,
        )
        return cls.__new__(cls)._attach(segment)

    @property
    def optimizer(self) -> Optimizer:
        """The optimizer, with the learning rate that is in force."""
        return self._segment.native.optimizer()

    def serve(self) -> Supervisor:
        """Starts the shard processes. They run until they are stopped, or this is closed."""
        return self._segment.serve()

    def flush(self) -> None:
        """Returns when all that was pushed through this object is applied."""
        self._segment.native.flush()

    def end_step(self, max_lead: int | None = None) -> None:
        """Flushes, counts a step, and waits while over `max_lead` steps ahead of the slowest worker.

        A handle is a worker from its first `push` or `flush`, and starts at the slowest one's count.
        """
        self._segment.native.end_step(max_lead)

    def set_learning_rate(self, lr: float) -> None:
        """Changes the rate for all workers, from this one's next push on."""
        self._segment.native.set_learning_rate(lr)

    def save(self, path: Path) -> None:
        """Writes a safetensors checkpoint with the rows, the optimizer, and every push so far."""
        self._segment.native.save(path)

    def close(self) -> None:
        """Stops the shards that this object started, and lets go of the segment."""
        self._segment.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return self._segment.place

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._attach(Segment(**state))


Supervisor.__module__ = "ringshard"
