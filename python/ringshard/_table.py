"""Served tables: a parameter server on one host."""

import os
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from . import _exit, _native  # noqa: F401
from ._errors import Invalid
from ._native import Optimizer

_Path = str | os.PathLike[str]


def _integers(values: ArrayLike) -> NDArray[np.int64]:
    array = np.asarray(values)
    if array.size and array.dtype.kind not in "iu":
        raise TypeError(f"ids and offsets are integers, not {array.dtype}")
    return array.astype(np.int64, copy=not array.flags.aligned)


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


class Table:
    """Rows of float32 in shared memory. Any process pulls them, and shards apply each push exactly once.

    `Table(name)` opens one that exists; see also `create` and `load`. It lasts while a process has it open.
    `timeout` bounds each wait for the shards, in seconds. In a child process it attaches again by name.
    """

    def __init__(self, name: str, *, timeout: float | None = None, dir: _Path | None = None) -> None:
        self._open(name, timeout, dir)

    def _open(self, name: str, timeout: float | None, dir: _Path | None, **recipe: object) -> Self:
        self._place = {"name": name, "timeout": timeout, "dir": _native.segment_dir(dir)}
        self._native = _native.Table(self._place | recipe)
        self._shards: list[Supervisor] = []
        return self

    @classmethod
    def create(
        cls,
        name: str,
        rows: int,
        columns: int,
        *,
        optimizer: Optimizer | None = None,
        init: float | tuple[Literal["normal", "uniform"], float, float] = 0.0,
        seed: int = 1,
        shards: int | None = None,
        max_workers: int | None = None,
        persistent: bool = False,
        timeout: float | None = None,
        dir: _Path | None = None,
    ) -> Self:
        """Creates a table, or opens one that agrees. The default is one shard, and SGD at a rate of 0.01.

        `init` is a number, `("normal", mean, deviation)` or `("uniform", low, high)`. A `persistent` table
        lasts until `ringshard gc --force NAME` or a reboot.
        """
        fill = init if isinstance(init, tuple) else ("constant", init, 0.0) if init else None
        recipe = {
            "optimizer": optimizer,
            "shards": shards,
            "max_workers": max_workers,
            "persistent": persistent,
        }
        return cls.__new__(cls)._open(
            name, timeout, dir, shape=(rows, columns), init=fill, seed=seed, **recipe
        )

    @classmethod
    def load(
        cls,
        name: str,
        path: _Path,
        *,
        tensor: str | None = None,
        optimizer: Optimizer | None = None,
        shards: int | None = None,
        max_workers: int | None = None,
        persistent: bool = False,
        timeout: float | None = None,
        dir: _Path | None = None,
    ) -> Self:
        """Creates a table from a checkpoint, a `.npy` file, or one `tensor` of a safetensors file."""
        recipe = {
            "optimizer": optimizer,
            "shards": shards,
            "max_workers": max_workers,
            "persistent": persistent,
        }
        return cls.__new__(cls)._open(name, timeout, dir, path=path, tensor=tensor, **recipe)

    @property
    def shape(self) -> tuple[int, int]:
        """The rows and the columns."""
        return self._native.shape

    @property
    def optimizer(self) -> Optimizer:
        """The optimizer, with the learning rate that is in force."""
        return self._native.optimizer()

    def serve(self) -> Supervisor:
        """Starts the shard processes. They run until they are stopped, or this table is closed."""
        supervisor = Supervisor()
        supervisor._native = self._native.serve()
        self._shards.append(supervisor)
        return supervisor

    def pull(self, ids: ArrayLike) -> NDArray[np.float32]:
        """Returns a copy of a row for each id. It needs no shard, and may miss pushes before a `flush`."""
        ids = _integers(ids)
        return self._native.pull(ids).reshape(*ids.shape, self.shape[1])

    def pull_bags(
        self, ids: ArrayLike, offsets: ArrayLike, mode: Literal["sum", "mean"] = "mean"
    ) -> NDArray[np.float32]:
        """Returns each bag's sum or mean. `offsets` says where in `ids` each bag starts."""
        return self._native.pull_bags(_integers(ids), _integers(offsets), mode)

    def push(
        self, ids: ArrayLike, values: ArrayLike, update: Literal["gradient", "add", "assign"] = "gradient"
    ) -> None:
        """Updates rows: `values` has one for each id. A repeated id's add up, or its last is assigned."""
        ids, values = _integers(ids), np.require(values, np.float32, "A")
        if values.shape != (wanted := (*ids.shape, self.shape[1])):
            raise Invalid(f"these ids need values of the shape {wanted}, not {values.shape}")
        self._native.push(ids, values, update)

    def flush(self) -> None:
        """Returns when all that was pushed through this object is applied."""
        self._native.flush()

    def end_step(self, max_lead: int | None = None) -> None:
        """Flushes, counts a step, and waits while over `max_lead` steps ahead of the slowest worker.

        A handle is a worker from its first `push`, `pull` or `flush`, and starts at the slowest one's count.
        """
        self._native.end_step(max_lead)

    def set_learning_rate(self, lr: float) -> None:
        """Changes the rate for all workers, from this one's next push on."""
        self._native.set_learning_rate(lr)

    def save(self, path: _Path) -> None:
        """Writes a safetensors checkpoint with the tensor `weight`, the optimizer, and every push so far."""
        self._native.save(path)

    def close(self) -> None:
        """Stops the shards that this object started, and lets go of the table."""
        try:
            while self._shards:
                self._shards.pop().stop()
        finally:
            self._native.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return self._place

    def __setstate__(self, place: dict[str, Any]) -> None:
        self._open(**place)

    def __repr__(self) -> str:
        return f"<Table {self._place['name']!r} of {self.shape[0]} by {self.shape[1]}>"


Table.__module__ = Supervisor.__module__ = "ringshard"
