"""Served tables, alone or in a collection: a parameter server on one host."""

from collections.abc import Iterator, Mapping
from dataclasses import KW_ONLY, asdict, dataclass, replace
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ._errors import Invalid
from ._native import Optimizer
from ._served import Lookup, Path, Segment, Served, integers

_Init = float | tuple[Literal["normal", "uniform"], float, float]
_Dtype = Literal["float32", "bfloat16", "float16"]


@dataclass(frozen=True)
class TableSpec:
    """One table of a `Collection`. The fields are as in `Table.create`. One left at None is the
    collection's."""

    rows: int
    columns: int
    _: KW_ONLY
    keyed: bool = False
    admit_after: int = 1
    evict: bool = False
    dtype: _Dtype | None = None
    init: _Init | None = None
    seed: int | None = None


def _recipe(name: str, spec: TableSpec, **defaults: Any) -> dict[str, object]:
    spec = replace(spec, **{key: value for key, value in defaults.items() if getattr(spec, key) is None})
    if not 1 <= spec.admit_after <= 255:
        raise Invalid(f"admit_after is from 1 to 255, not {spec.admit_after}")
    init = spec.init if isinstance(spec.init, tuple) else ("constant", spec.init or 0.0, 0.0)
    return asdict(spec) | {"name": name, "init": init, "dtype": str(spec.dtype).removeprefix("torch.")}


class Table(Served):
    """Rows of numbers in shared memory. Any process pulls them, and shards apply each push exactly once.

    `Table(name)` opens one that exists; see also `create` and `load`. It lasts while a process has it open.
    `timeout` bounds each wait for the shards, in seconds. In a child process it attaches again by name.
    """

    _index = 0
    _collection: "Collection | None" = None

    def __init__(self, name: str, *, timeout: float | None = None, dir: Path | None = None) -> None:
        self._attach(Segment(name, timeout, dir))

    def _attach(self, segment: Segment) -> Self:
        if len(segment.specs) > 1:
            segment.close()
            name, count = segment.place["name"], len(segment.specs)
            raise Invalid(f"{name!r} is a collection of {count} tables: use ringshard.Collection")
        return super()._attach(segment)

    @classmethod
    def create(
        cls,
        name: str,
        rows: int,
        columns: int,
        *,
        optimizer: Optimizer | None = None,
        init: _Init = 0.0,
        seed: int = 1,
        shards: int | None = None,
        max_workers: int | None = None,
        persistent: bool = False,
        timeout: float | None = None,
        dir: Path | None = None,
        dtype: _Dtype = "float32",
        keyed: bool = False,
        admit_after: int = 1,
        evict: bool = False,
    ) -> Self:
        """Creates a table, or opens one that agrees. The default is one shard, and SGD at a rate of 0.01.

        `init` is a number, `("normal", mean, deviation)` or `("uniform", low, high)`. A `persistent` table
        lasts until `ringshard gc --force NAME` or a reboot. With a 16-bit `dtype` the rows take half the
        memory, and steps are rounded stochastically; pulls and pushes are float32 all the same.

        A `keyed` table takes any 64-bit ids, and holds `rows` of them. A key gets its row at its first
        update, or once it has come in `admit_after` pushes. When the table is full, a new key takes a cold
        row's place if `evict`; otherwise its update is dropped, and a later push or flush raises `OSError`.
        """
        spec = TableSpec(rows, columns, keyed=keyed, admit_after=admit_after, evict=evict)
        segment = Segment(
            name,
            timeout,
            dir,
            tables=[_recipe("", spec, dtype=dtype, init=init, seed=seed)],
            optimizer=optimizer,
            shards=shards,
            max_workers=max_workers,
            persistent=persistent,
        )
        return cls.__new__(cls)._attach(segment)

    @property
    def _spec(self) -> dict[str, Any]:
        return self._segment.specs[self._index]

    @property
    def shape(self) -> tuple[int, int]:
        """The rows, or the capacity, and the columns."""
        return self._spec["rows"], self._spec["columns"]

    @property
    def dtype(self) -> str:
        """How the rows are stored."""
        return str(self._spec["dtype"])

    @property
    def keyed(self) -> bool:
        """Whether its ids are any 64-bit keys."""
        return bool(self._spec["keyed"])

    def keys(self) -> NDArray[np.int64]:
        """The keys that have rows, in no order. `.view(np.uint64)` shows them unsigned."""
        return self._segment.native.keys(self._index).view(np.int64)

    def _pull(self, lookup: Lookup) -> NDArray[np.float32]:
        rows = np.empty((lookup.bags, self.shape[1]), np.float32)
        self._segment.native.pull([lookup], rows, 1)
        return rows

    def pull(self, ids: ArrayLike) -> NDArray[np.float32]:
        """Returns a copy of a row for each id. It needs no shard, and may miss pushes before a `flush`."""
        ids = integers(ids)
        return self._pull(Lookup(self._index, ids)).reshape(*ids.shape, self.shape[1])

    def pull_bags(
        self, ids: ArrayLike, offsets: ArrayLike, mode: Literal["sum", "mean"] = "mean"
    ) -> NDArray[np.float32]:
        """Returns each bag's sum or mean. `offsets` says where in `ids` each bag starts."""
        if mode not in ("sum", "mean"):
            raise Invalid(f'mode is "sum" or "mean", not {mode!r}')
        return self._pull(Lookup(self._index, integers(ids), integers(offsets), None, mode == "mean"))

    def push(
        self, ids: ArrayLike, values: ArrayLike, update: Literal["gradient", "add", "assign"] = "gradient"
    ) -> None:
        """Updates rows: `values` has one for each id. A repeated id's add up, or its last is assigned."""
        ids, values = integers(ids), np.require(values, np.float32, "A")
        if values.shape != (wanted := (*ids.shape, self.shape[1])):
            raise Invalid(f"these ids need values of the shape {wanted}, not {values.shape}")
        self._segment.push([([Lookup(self._index, ids)], values)], update)

    def close(self) -> None:
        """Stops the shards that this object started, and lets go of the table. In a collection it does
        nothing."""
        if self._collection is None:
            super().close()

    def __getstate__(self) -> dict[str, Any]:
        if self._collection is None:
            return super().__getstate__()
        return {"collection": self._collection, "index": self._index}

    def __setstate__(self, place: dict[str, Any]) -> None:
        if "collection" not in place:
            return super().__setstate__(place)
        self._collection, self._index = place["collection"], place["index"]
        self._segment = place["collection"]._segment

    def __repr__(self) -> str:
        name = "/".join(filter(None, [self._segment.place["name"], self._spec["name"]]))
        return f"<Table {name!r} of {self.shape[0]} by {self.shape[1]}>"


class Collection(Served):
    """Tables of any widths that share one set of shards, one optimizer, one flush and one checkpoint.

    `Collection(name)` opens one that exists; see also `create` and `load`. `collection["users"]` is a
    `Table`, whose `flush`, `save`, `serve` and `set_learning_rate` are those of the whole collection.
    """

    def __init__(self, name: str, *, timeout: float | None = None, dir: Path | None = None) -> None:
        self._attach(Segment(name, timeout, dir))

    def _attach(self, segment: Segment) -> Self:
        self._indices: dict[str, int] = {spec["name"]: index for index, spec in enumerate(segment.specs)}
        return super()._attach(segment)

    @classmethod
    def create(
        cls,
        name: str,
        tables: Mapping[str, TableSpec | tuple[int, int]],
        *,
        optimizer: Optimizer | None = None,
        init: _Init = 0.0,
        seed: int = 1,
        shards: int | None = None,
        max_workers: int | None = None,
        persistent: bool = False,
        timeout: float | None = None,
        dir: Path | None = None,
        dtype: _Dtype = "float32",
    ) -> Self:
        """As `Table.create`. Each table is a `TableSpec`, or its rows and columns. The seeds count up from
        `seed`."""
        specs = {
            key: spec if isinstance(spec, TableSpec) else TableSpec(*spec) for key, spec in tables.items()
        }
        recipes = [
            _recipe(key, spec, dtype=dtype, init=init, seed=(seed + index) % 2**64)
            for index, (key, spec) in enumerate(specs.items())
        ]
        segment = Segment(
            name,
            timeout,
            dir,
            tables=recipes,
            optimizer=optimizer,
            shards=shards,
            max_workers=max_workers,
            persistent=persistent,
        )
        return cls.__new__(cls)._attach(segment)

    def __getitem__(self, name: str) -> Table:
        table = Table.__new__(Table)
        table.__setstate__({"collection": self, "index": self._indices[name]})
        return table

    def __iter__(self) -> Iterator[str]:
        return iter(self._indices)

    def __len__(self) -> int:
        return len(self._indices)

    def __repr__(self) -> str:
        return f"<Collection {self._segment.place['name']!r} of {len(self)} tables>"


Table.__module__ = TableSpec.__module__ = Collection.__module__ = "ringshard"
