"""A table's rows as tensors, for state dicts; and private copies of tables, for `deepcopy` and
`torch.save`."""

import operator
import secrets
import tempfile
from pathlib import Path
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..._served import Served
from ..._table import Table

_S = TypeVar("_S", bound=Served)


def all_ids(table: Table) -> NDArray[np.int64]:
    table._segment.settle()
    return np.sort(table.keys()) if table.keyed else np.arange(table.shape[0])


def _ids_of(table: Table, saved: dict[str, Any]) -> NDArray[np.int64]:
    return (
        np.require(saved["keys"].cpu().numpy(), np.int64, "C") if table.keyed else np.arange(table.shape[0])
    )


def save_rows(table: Table) -> dict[str, Tensor]:
    ids = all_ids(table)
    return {"weight": torch.from_numpy(table.pull(ids))} | (
        {"keys": torch.from_numpy(ids)} if table.keyed else {}
    )


def misfit(table: Table, saved: dict[str, Tensor]) -> str | None:
    """Why `load_rows` cannot take these."""
    if set(saved) != ({"weight", "keys"} if table.keyed else {"weight"}):
        return f"a table {'with' if table.keyed else 'without'} keys cannot load {sorted(saved)}"
    wanted = (len(saved["keys"]) if table.keyed else table.shape[0], table.shape[1])
    if tuple(saved["weight"].shape) != wanted:
        return f"size mismatch: the rows are {tuple(saved['weight'].shape)}, and the table takes {wanted}"
    return None


def load_rows(table: Table, saved: dict[str, Tensor]) -> None:
    """As for `nn.Embedding`, the optimizer's state stays."""
    ids, native = _ids_of(table, saved), table._segment.native
    with table._segment.served():
        native.flush()
        state = native.state(table._index, ids) if table.keyed else None
        # Another rank may be loading the same, and have cleared it already.
        if state and not np.isin(table.keys(), ids).all():
            native.clear(table._index)
            native.restore_state(table._index, ids, *state)
        table.push(ids, saved["weight"].detach().cpu().float().numpy(), "assign")


def save_state(table: Table) -> dict[str, Any]:
    ids = all_ids(table)
    state, step = table._segment.native.state(table._index, ids)
    saved = {"state": torch.from_numpy(state.view(np.float32)), "step": step}
    return saved | ({"keys": torch.from_numpy(ids)} if table.keyed else {})


def load_state(table: Table, saved: dict[str, Any]) -> None:
    with table._segment.served():
        state = saved["state"].cpu().float().numpy()
        table._segment.native.restore_state(table._index, _ids_of(table, saved), state, saved["step"])


def private_name() -> str:
    return f"embedding.{secrets.token_hex(8)}"


def _load_private(kind: type[_S], path: Path, **options: Any) -> _S:
    copy = kind.load(private_name(), path, **options)
    copy._segment.serves_itself = True
    return copy


def restore(kind: type[_S], checkpoint: Tensor) -> _S:
    with tempfile.TemporaryDirectory() as folder:
        checkpoint.cpu().numpy().tofile(path := Path(folder, "table"))
        return _load_private(kind, path)


class _Snapshot:
    """What is copied or unpickled from this is a new table or collection, with the same contents."""

    def __init__(self, served: Served) -> None:
        self._served = served

    def __deepcopy__(self, _memo: object) -> Served:
        place = self._served._segment.place
        with tempfile.TemporaryDirectory() as folder:
            self._served.save(path := Path(folder, "table"))
            return _load_private(type(self._served), path, dir=place["dir"], timeout=place["timeout"])

    def __reduce__(self) -> tuple[Any, ...]:
        with tempfile.TemporaryDirectory() as folder:
            self._served.save(path := Path(folder, "table"))
            return restore, (type(self._served), torch.from_numpy(np.fromfile(path, np.uint8)))


class _Member:
    def __init__(self, collection: object, name: str) -> None:
        self._arguments = collection, name

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, self._arguments


# While one copy or pickle is being made, its modules that share a segment get the same snapshot.
_snapshots: WeakValueDictionary[tuple[int, type], _Snapshot] = WeakValueDictionary()


def snapshot(served: Served) -> object:
    if isinstance(served, Table) and served._collection is not None:
        return _Member(snapshot(served._collection), served._spec["name"])
    return _snapshots.setdefault((served._segment.native.id, type(served)), _Snapshot(served))
