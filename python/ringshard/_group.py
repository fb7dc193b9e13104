"""Collectives on NumPy arrays, and on tensors and other DLPack objects."""

import ast
import math
import operator
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal, Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from . import _dtypes, _exit, _native  # noqa: F401
from ._dlpack import as_array, bfloat16, is_tensor
from ._errors import Invalid, Mismatch

Array = np.ndarray[Any, Any]
Op = Literal["sum", "mean", "min", "max", "product"]
Wait = Literal["adaptive", "spin"]
# An array, or an object with `__dlpack__`.
_InPlace = Any
_T = TypeVar("_T")
_NOTHING = np.empty(0, np.uint8)


@lru_cache
def _element(dtype: np.dtype[Any]) -> str:
    """What the engine takes an array's values for. Any name but a number's means bytes."""
    if dtype == bfloat16:
        return "bfloat16"
    return dtype.name if dtype.isnative and dtype.kind in "uif" and dtype.itemsize <= 8 else "bytes"


@lru_cache
def _reduction(dtype: np.dtype[Any], op: str) -> tuple[str, str]:
    """The element and the operation that reduce such an array."""
    if _element(dtype) != "bytes":
        return _element(dtype), op
    if dtype.kind == "b" and op != "mean":
        return "uint8", {"sum": "max", "product": "min"}.get(op, op)
    if dtype in (np.complex64, np.complex128) and op in ("sum", "mean"):
        return f"float{4 * dtype.itemsize}", op
    raise TypeError(f"an array of {dtype} cannot be reduced by {op!r}")


def _input(array: ArrayLike) -> Array:
    array = as_array(array)
    return array if array.flags.aligned else array.copy()


def _rows(array: ArrayLike) -> Array:
    array = _input(array)
    if not array.ndim:
        raise Invalid("this collective cuts an array along its first axis, and this one has none")
    return array


def _output(array: _InPlace) -> Array:
    if not isinstance(array, np.ndarray) and not is_tensor(array):
        raise TypeError(
            f"this collective changes a NumPy array or a tensor in place, and got a {type(array).__name__}"
        )
    return as_array(array, in_place=True)


def _in_place(given: _InPlace, call: Callable[[Array], _T]) -> _T:
    array = given if type(given) is np.ndarray and given.dtype.kind != "V" else _output(given)
    if array.flags.carray:
        return call(array)
    if not array.flags.writeable:
        raise Invalid("this collective changes its array in place, and the array is read-only")
    copy = array.copy()
    result = call(copy)
    array[...] = copy
    return result


def _even(total: int, parts: int) -> list[int]:
    return [total // parts + (part < total % parts) for part in range(parts)]


def _counts(counts: Sequence[int], receivers: int, array: Array) -> list[int]:
    counts = [operator.index(count) for count in counts]
    if len(counts) != receivers or sum(counts) != len(array) or min(counts, default=0) < 0:
        raise Invalid(f"the counts {counts} do not deal {len(array)} rows to {receivers} receivers")
    return counts


def _row_elements(array: Array) -> int:
    """The engine's elements in one row."""
    return int(math.prod(array.shape[1:])) * (array.itemsize if _element(array.dtype) == "bytes" else 1)


def _split(received: tuple[Array, list[int]], like: Array) -> list[Array]:
    """Each rank's rows, which have the dtype and the width of `like`."""
    (flat, counts), width = received, _row_elements(like) or 1
    if any(count % width for count in counts):
        raise Mismatch(f"the ranks disagree on the shape of a row, which here is {like.shape[1:]}")
    rows = np.ndarray((sum(counts) // width, *like.shape[1:]), like.dtype, flat)
    return np.split(rows, np.cumsum(counts[:-1], dtype=int) // width)


@dataclass(frozen=True, kw_only=True)
class Regrouped:
    """What the survivors agreed on in `Group.regroup`."""

    lost: list[str]
    """The ids of the members that are gone."""
    previous_ranks: list[int]
    """The rank that each survivor had before, by its new rank."""
    completed: int
    """How many of the engine's collectives all have completed. A call here may be several."""


class Mailbox:
    """A member's tagged messages, from `Group.mailbox`. A send never waits for its receive.

    Messages are received by tag in any order. Those of one sender with one tag keep theirs. Its ranks stay as
    they joined, even after a regroup. Threads may share it.
    """

    def __init__(self, native: _native.Mailbox) -> None:
        self._native = native

    def send(self, array: ArrayLike, to: int, tag: int = 0) -> None:
        """Sends a copy. What the pair's lane cannot hold waits in a file in `$TMPDIR`."""
        array = _input(array)
        self._native.send(to, tag, array, _element(array.dtype))

    def probe(
        self, source: int | None = None, tag: int = 0, *, timeout: float | None = None
    ) -> tuple[int, int]:
        """Waits for a message from one rank or from any, and returns its sender and its size in bytes.

        Raises `TimedOut` after `timeout` seconds, or `Empty` if that is 0.
        """
        return self._native.probe(source, tag, timeout)

    def recv(
        self, array: _InPlace, source: int | None = None, tag: int = 0, *, timeout: float | None = None
    ) -> tuple[int, int]:
        """As `probe`, and copies the message to the start of the array, which must have its dtype."""
        return _in_place(
            array, lambda flat: self._native.recv(source, tag, flat, _element(flat.dtype), timeout)
        )


class Group:
    """This process's membership of a group of `size` ranks on one host. It returns when all have joined.

    Every rank calls the same collectives in the same order, or each gets `Mismatch`. If a rank dies, the
    others get `PeerDied`, and can `regroup`. After Ctrl-C or a timeout, only `regroup` goes on too.

    `rank` is by default the lowest that is free, and `id` the rank as text. `timeout` bounds each wait, in
    seconds. `wait="spin"` never gives up the core.
    """

    rank: int
    """This member's rank, from 0."""
    size: int
    """The number of ranks."""
    ids: list[str]
    """Every rank's id, by rank."""
    _mailbox: Mailbox | None = None

    def __init__(
        self,
        name: str,
        size: int,
        *,
        rank: int | None = None,
        id: str | None = None,
        timeout: float | None = None,
        wait: Wait = "adaptive",
        dir: str | os.PathLike[str] | None = None,
    ) -> None:
        self._native = _native.Group((name, size), rank, id, dir, timeout, wait)
        self._call_roll()

    @classmethod
    def from_env(
        cls, *, id: str | None = None, timeout: float | None = None, wait: Wait = "adaptive"
    ) -> Self:
        """Joins the group `$RINGSHARD_GROUP` as rank `$RANK` of `$WORLD_SIZE`, as `ringshard run` sets them.

        Under `torchrun`, the job gives the name.
        """
        group = cls.__new__(cls)
        group._native = _native.Group(None, None, id, None, timeout, wait)
        group._call_roll()
        return group

    def _call_roll(self) -> None:
        self.rank, self.ids = self._native.membership()
        self.size = len(self.ids)

    def barrier(self) -> None:
        """Returns when every rank has called it."""
        self._native.barrier()

    def all_reduce(self, array: _InPlace, op: Op = "sum") -> None:
        """Replaces every rank's array with the combination of them all. All get the same bits."""
        _in_place(array, lambda flat: self._native.reduce(None, flat, *_reduction(flat.dtype, op)))

    def reduce(self, array: _InPlace, op: Op = "sum", root: int = 0) -> None:
        """Replaces the root's array with the combination of every rank's."""
        flat = array if self.rank == root else np.require(as_array(array), requirements="W")
        _in_place(flat, lambda flat: self._native.reduce(root, flat, *_reduction(flat.dtype, op)))

    def broadcast(self, array: _InPlace, root: int = 0) -> None:
        """Copies the root's array over every other rank's."""
        flat = np.require(as_array(array), requirements="W") if self.rank == root else array
        _in_place(flat, lambda flat: self._native.broadcast(root, flat, _element(flat.dtype)))

    def reduce_scatter(self, array: ArrayLike, op: Op = "sum") -> Array:
        """Combines every rank's array, and returns this rank's rows of the result, by an even split."""
        array = _rows(array)
        counts = _even(len(array), self.size)
        if len(array) % self.size:
            parts = np.split(array, np.cumsum(counts[:-1]))
            array = np.zeros((self.size, counts[0], *array.shape[1:]), array.dtype)
            for padded, part in zip(array, parts, strict=True):
                padded[: len(part)] = part
            array = array.reshape(-1, *array.shape[2:])
        output = np.empty((counts[0], *array.shape[1:]), array.dtype)
        self._native.reduce_scatter(array, output, *_reduction(array.dtype, op))
        return output[: counts[self.rank]]

    def _gather(self, root: int | None, array: ArrayLike) -> Array:
        array = _input(array)
        output = np.empty((self.size if root in (None, self.rank) else 0, *array.shape), array.dtype)
        self._native.gather(root, array, output, _element(array.dtype))
        return output

    def all_gather(self, array: ArrayLike) -> Array:
        """Returns every rank's array, all of one shape, stacked by rank."""
        return self._gather(None, array)

    def gather(self, array: ArrayLike, root: int = 0) -> Array | None:
        """As `all_gather` for the root. The others get `None`."""
        output = self._gather(root, array)
        return output if self.rank == root else None

    def all_to_all(self, array: ArrayLike) -> Array:
        """Cuts the rows into equal parts, one for each rank, and returns the parts for this rank in order."""
        array = _rows(array)
        if len(array) % self.size:
            raise Invalid(f"{len(array)} rows cannot be cut into {self.size} equal parts")
        output = np.empty(array.shape, array.dtype)
        self._native.all_to_all(array, output, _element(array.dtype))
        return output

    def all_gather_uneven(self, array: ArrayLike) -> list[Array]:
        """Returns every rank's array. They may have any number of rows."""
        array = _rows(array)
        return _split(self._native.gather_uneven(None, array, _element(array.dtype)), array)

    def gather_uneven(self, array: ArrayLike, root: int = 0) -> list[Array] | None:
        """As `all_gather_uneven` for the root. The others get `None`."""
        array = _rows(array)
        received = self._native.gather_uneven(root, array, _element(array.dtype))
        return _split(received, array) if self.rank == root else None

    def all_to_all_uneven(self, array: ArrayLike, counts: Sequence[int]) -> list[Array]:
        """Gives each rank its count of the rows, and returns the rows that came from each."""
        array = _rows(array)
        elements = [count * _row_elements(array) for count in _counts(counts, self.size, array)]
        return _split(self._native.all_to_all_uneven(array, elements, _element(array.dtype)), array)

    def scatter(
        self,
        array: ArrayLike | None = None,
        root: int = 0,
        *,
        counts: Sequence[int] | None = None,
        order: Sequence[str] | Literal["rank"] | None = None,
    ) -> Array:
        """Deals out the rows of the root's array, and returns this rank's. Only the root's arguments count.

        The receivers are all but the root, by their ids as text; or the ids in `order`; or with
        `order="rank"` every rank in turn, as in MPI. Without `counts` the split is even, and the first
        receivers get the remainder. If the root's arguments do not fit, it gets `ValueError`, and the others
        go on waiting for its next scatter. Every rank must be in Python,
        since the dtype and the shape travel too.
        """
        if self.rank != root:
            flat, heading = (self._native.scatter(root, _NOTHING, [], None, False) for _ in range(2))
            text, shape = ast.literal_eval(heading.tobytes().decode())
            dtype = _dtypes.parse(text)
            return np.frombuffer(flat, dtype).reshape(shape)
        if isinstance(order, str) and order != "rank":
            raise Invalid(f'order is a list of ids or "rank", not {order!r}')
        array, by_rank = _rows(array if array is not None else 0), isinstance(order, str)
        ids, receivers = None if by_rank or order is None else list(order), self.size - (not by_rank)
        counts = _counts(_even(len(array), receivers) if counts is None else counts, receivers, array)
        row_bytes, text = array.itemsize * math.prod(array.shape[1:]), _dtypes.describe(array.dtype)
        headings = [repr((text, (count, *array.shape[1:]))).encode() for count in counts]
        flat = self._native.scatter(root, array, [count * row_bytes for count in counts], ids, by_rank)
        joined = np.frombuffer(b"".join(headings), np.uint8)
        self._native.scatter(root, joined, [len(heading) for heading in headings], ids, by_rank)
        return np.ndarray((counts[root] if by_rank else 0, *array.shape[1:]), array.dtype, flat)

    def send(self, array: ArrayLike, to: int) -> None:
        """Sends to one rank, in order, and apart from the collectives. It waits once 256 KiB are unread."""
        array = _input(array)
        self._native.send_recv(to, array, None, _NOTHING, _element(array.dtype))

    def recv(self, array: _InPlace, source: int) -> None:
        """Fills the array with the next message from one rank, which must have its dtype and size."""
        _in_place(
            array, lambda flat: self._native.send_recv(None, _NOTHING, source, flat, _element(flat.dtype))
        )

    def send_recv(self, array: ArrayLike, to: int, into: _InPlace, source: int) -> None:
        """Sends and receives at once, so that ranks in a ring cannot block each other."""
        sent, into = _input(array), _output(into)
        if sent.dtype != into.dtype:
            raise TypeError(f"both arrays need one dtype, and these have {sent.dtype} and {into.dtype}")
        _in_place(into, lambda flat: self._native.send_recv(to, sent, source, flat, _element(sent.dtype)))

    def mailbox(self) -> Mailbox:
        """This member's tagged messages, which are apart from those of `send`."""
        if self._mailbox is None:
            self._mailbox = Mailbox(self._native.mailbox())
        return self._mailbox

    def alloc(self, shape: int | Sequence[int], dtype: DTypeLike = np.float32) -> Array:
        """Gives every rank an array of zeros in the group's memory. This is a collective.

        When every rank passes the whole of such an array, the others use it where it lies, which is faster.
        """
        return self._native.alloc(shape, dtype)

    def regroup(self) -> Regrouped:
        """Forms a new group of the ranks that are alive, in their old order. Each of them must call it."""
        lost, previous_ranks, completed = self._native.regroup()
        self._call_roll()
        return Regrouped(lost=lost, previous_ranks=previous_ranks, completed=completed)

    def set_timeout(self, timeout: float | None) -> None:
        """Bounds each later wait, in seconds."""
        self._native.set_timeout(timeout)

    def close(self) -> None:
        """Leaves the group."""
        if self._mailbox is not None:
            self._mailbox._native.close()
        self._native.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<rank {self.rank} of a Group of {self.size}>"


Group.__module__ = Mailbox.__module__ = Regrouped.__module__ = "ringshard"
