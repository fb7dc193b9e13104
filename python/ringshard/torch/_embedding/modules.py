"""The modules, and how their arguments become bags."""

from collections.abc import Mapping
from typing import Any, Literal, Self, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from ..._errors import Invalid
from ..._native import Optimizer
from ..._served import Lookup, Segment, integers
from ..._table import Collection, Table
from . import rows
from .base import ServedModule

_Mode = Literal["sum", "mean", "max"]
# A row of ids for each bag; or ids, offsets and perhaps weights.
_Bags: TypeAlias = Tensor | tuple[Tensor, Tensor | None] | tuple[Tensor, Tensor | None, Tensor | None]


def _copied(ids: Tensor) -> NDArray[np.int64]:
    return integers(ids.cpu().numpy()).flatten()


def _bags(table: int, ids: Tensor, offsets: Tensor | None = None, weights: Tensor | None = None) -> Lookup:
    if ids.dim() != (2 if offsets is None else 1) or (offsets is not None and offsets.dim() != 1):
        raise Invalid("the input has a row for each bag, or one dimension and offsets")
    if weights is not None and weights.shape != ids.shape:
        raise Invalid(f"ids of the shape {tuple(ids.shape)} need such weights, not {tuple(weights.shape)}")
    starts = np.arange(len(ids)) * ids.shape[1] if offsets is None else _copied(offsets)
    factors = None if weights is None else weights.detach().cpu().float().numpy().flatten()
    return Lookup(table, _copied(ids), starts, factors)


def _pool_here(module: ServedModule, lookup: Lookup, weights: Tensor | None, mode: str) -> Tensor:
    """Pulls every row, for a maximum and for weights that are trained."""
    width = module._segment.specs[lookup.table]["columns"]
    pulled = module._pull(
        [Lookup(lookup.table, lookup.ids, padding=lookup.padding)], (len(lookup.ids), width)
    )
    places, padding = np.arange(len(lookup.ids)), None
    if lookup.padding is not None and (is_padding := lookup.ids == lookup.padding).any():
        places[is_padding] = padding = int(is_padding.argmax())
    return functional.embedding_bag(
        torch.from_numpy(places).to(pulled.device),
        pulled,
        torch.from_numpy(lookup.offsets).to(pulled.device),
        mode=mode,
        per_sample_weights=None if weights is None else weights.flatten()[: len(places)],
        padding_idx=padding,
    )


def _can_pool(weights: Tensor | None, mode: str) -> bool:
    if weights is None:
        return mode != "max"
    return mode == "sum" and not (weights.requires_grad and torch.is_grad_enabled())


def _check_mode(mode: str) -> str:
    if mode not in ("sum", "mean", "max"):
        raise Invalid(f'mode is "sum", "mean" or "max", not {mode!r}')
    return mode


class _OfTable(ServedModule):
    # What `padding_idx` gives, if a loaded row has replaced the zeros.
    _padding_row: Tensor | None = None

    def __init__(self, table: Table, padding_idx: int | None) -> None:
        super().__init__()
        self.table = table
        self.num_embeddings, self.embedding_dim = table.shape
        if padding_idx is not None:
            padding_idx = (
                int(integers(padding_idx)) if table.keyed else range(self.num_embeddings)[padding_idx]
            )
        self.padding_idx = padding_idx

    @classmethod
    def from_pretrained(
        cls, embeddings: Tensor, freeze: bool = True, *, optimizer: Optimizer | None = None, **options: Any
    ) -> Self:
        """A module on a new table of its own, which it serves. The `options` are the constructor's."""
        if embeddings.dim() != 2:
            raise Invalid(f"the embeddings are a matrix, not of the shape {tuple(embeddings.shape)}")
        table = Table.create(rows.private_name(), *embeddings.shape, optimizer=optimizer)
        module = cls(table, **options)
        module._load_rows(table, {"weight": embeddings})
        table._segment.serves_itself, module._is_frozen = True, freeze
        return module

    def _tables(self) -> dict[str, Table]:
        return {"": self.table}

    @property
    def _segment(self) -> Segment:
        return self.table._segment

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.padding_idx is not None and not self.table.keyed:
            destination[prefix + "weight"][self.padding_idx] = (
                0 if self._padding_row is None else self._padding_row
            )

    def _load_rows(self, table: Table, saved: dict[str, Tensor]) -> None:
        super()._load_rows(table, saved)
        if self.padding_idx is not None and not table.keyed:
            row = torch.from_numpy(table.pull(self.padding_idx))
            self._padding_row = row if row.any() else None

    def extra_repr(self) -> str:
        return repr(self.table)


class Embedding(_OfTable):
    """As `torch.nn.Embedding`, with its rows in `table`, and so with no parameters.

    The table's own optimizer takes the steps: when a `TableOptimizer` says so, or without one at the end of
    each backward pass. In that case call `table.flush()` if the next forward pass must see the step. The id
    `padding_idx` gives zeros, and gets no gradient.
    """

    def __init__(self, table: Table, *, padding_idx: int | None = None) -> None:
        super().__init__(table, padding_idx)

    def forward(self, input: Tensor) -> Tensor:
        return self._run(input)

    def _lookup(self, *arguments: Any) -> Tensor:
        (ids,) = arguments
        lookup = Lookup(self.table._index, _copied(ids), padding=self.padding_idx)
        pulled = self._pull([lookup], (*ids.shape, self.embedding_dim))
        if self._padding_row is None:
            return pulled
        return torch.where(
            (ids == self.padding_idx).to(pulled.device)[..., None], self._padding_row.to(pulled), pulled
        )


class EmbeddingBag(_OfTable):
    """As `torch.nn.EmbeddingBag`, on a table. See `Embedding`."""

    def __init__(
        self,
        table: Table,
        *,
        mode: _Mode = "mean",
        include_last_offset: bool = False,
        padding_idx: int | None = None,
    ) -> None:
        super().__init__(table, padding_idx)
        self.mode, self.include_last_offset = _check_mode(mode), include_last_offset

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        return self._run(input, offsets, per_sample_weights)

    def _lookup(self, *arguments: Any) -> Tensor:
        ids, offsets, weights = arguments
        if self.include_last_offset and offsets is not None and ids.dim() == 1:
            end = int(offsets[-1])
            ids, offsets, weights = ids[:end], offsets[:-1], None if weights is None else weights[:end]
        lookup = _bags(self.table._index, ids, offsets, weights)
        lookup = lookup._replace(is_mean=self.mode == "mean", padding=self.padding_idx)
        if not _can_pool(weights, self.mode):
            return _pool_here(self, lookup, weights, self.mode)
        return self._pull([lookup], (lookup.bags, self.embedding_dim))


class EmbeddingBagCollection(ServedModule):
    """Looks up bags in many tables of a `ringshard.Collection`, in one call. See `Embedding`.

    `features` says which table each feature of the input is in; the default is one for each table, by its
    name. The input maps each feature to a tensor with a row of ids for each bag, or to `(ids, offsets)` or
    `(ids, offsets, weights)` as `nn.EmbeddingBag` takes them. The output has a row for each bag, with the
    features' columns side by side in their order here.
    """

    def __init__(
        self, collection: Collection, features: Mapping[str, str] | None = None, *, mode: _Mode = "sum"
    ) -> None:
        super().__init__()
        self.collection, self.mode = collection, _check_mode(mode)
        self.features = dict(features) if features is not None else {name: name for name in collection}
        if not self.features or not set(self.features.values()) <= set(collection):
            raise Invalid(
                f"the features must be in the tables {list(collection)}, not {list(self.features.values())}"
            )
        self._indices = [collection[name]._index for name in self.features.values()]
        self._widths = [collection[name].shape[1] for name in self.features.values()]
        self.embedding_dim = sum(self._widths)

    def forward(self, input: Mapping[str, _Bags]) -> Tensor:
        return self._run(input)

    def split(self, output: Tensor) -> dict[str, Tensor]:
        """Each feature's columns of an output."""
        return dict(zip(self.features, output.split(self._widths, dim=1), strict=True))

    def _lookup(self, *arguments: Any) -> Tensor:
        (features,) = arguments
        if missing := [name for name in self.features if name not in features]:
            raise Invalid(f"the input lacks the features {missing}")
        each = [
            bags if isinstance(bags := features[name], tuple | list) else (bags,) for name in self.features
        ]
        lookups = [_bags(index, *bags) for index, bags in zip(self._indices, each, strict=True)]
        if len(counts := {lookup.bags for lookup in lookups}) > 1:
            raise Invalid(f"every feature needs the same number of bags, and they have {sorted(counts)}")
        if self.mode == "mean":
            lookups = [lookup._replace(is_mean=True) for lookup in lookups]
        weights = [bags[2] if len(bags) > 2 else None for bags in each]
        if all(_can_pool(one, self.mode) for one in weights):
            return self._pull(lookups, (lookups[0].bags, self.embedding_dim))
        return torch.cat(
            [_pool_here(self, *pair, self.mode) for pair in zip(lookups, weights, strict=True)], dim=1
        )

    def _tables(self) -> dict[str, Table]:
        """The names are TorchRec's."""
        return {f"embedding_bags.{name}.": self.collection[name] for name in self.features.values()}

    @property
    def _segment(self) -> Segment:
        return self.collection._segment

    def extra_repr(self) -> str:
        return repr(self.collection)
