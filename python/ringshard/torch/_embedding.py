"""Embedding modules whose rows are in a served table."""

from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from .._errors import Invalid
from .._table import Table


class _Served(torch.nn.Module):
    def __init__(self, table: Table, padding_idx: int | None) -> None:
        super().__init__()
        self.table = table
        self.num_embeddings, self.embedding_dim = table.shape
        self.padding_idx = None if padding_idx is None else range(self.num_embeddings)[padding_idx]

    def _tracked(self, rows: Tensor, on_backward: Callable[[Tensor], None]) -> Tensor:
        """`rows` as the result of an operation whose backward pass is `on_backward`."""
        if not torch.is_grad_enabled():
            return rows
        result: Tensor = _Pull.apply(torch.empty(0, requires_grad=True), [rows], on_backward)
        return result

    def _push(self, ids: Tensor, gradients: Tensor) -> None:
        if self.padding_idx is not None:
            kept = ids != self.padding_idx
            ids, gradients = ids[kept], gradients[kept]
        self.table.push(ids.numpy(), gradients.detach().numpy())

    def _rows(self, ids: Tensor) -> Tensor:
        # The caller may reuse its tensor before the backward pass.
        ids = ids.clone()
        rows = torch.from_numpy(self.table.pull(ids.numpy()))
        if self.padding_idx is not None:
            rows[ids == self.padding_idx] = 0
        return self._tracked(rows, lambda gradients: self._push(ids, gradients))

    def extra_repr(self) -> str:
        return repr(self.table)


class _Pull(torch.autograd.Function):
    @staticmethod
    def forward(
        context: torch.autograd.function.FunctionCtx,
        _anchor: Tensor,
        rows: list[Tensor],
        on_backward: Callable[[Tensor], None],
    ) -> Tensor:
        vars(context)["on_backward"] = on_backward
        return rows[0]

    @staticmethod
    def backward(context: torch.autograd.function.FunctionCtx, *gradients: Tensor) -> tuple[None, None, None]:
        vars(context)["on_backward"](gradients[0])
        return None, None, None


class Embedding(_Served):
    """As `torch.nn.Embedding`: forward pulls the rows from `table`, and backward pushes their gradients.

    The table's own optimizer takes a step with each push, so the module has no parameters, and
    `table.save` keeps its rows. Call `table.flush()` if the next forward pass must see the step. The id
    `padding_idx` gives zeros, and gets no gradient.
    """

    def __init__(self, table: Table, *, padding_idx: int | None = None) -> None:
        super().__init__(table, padding_idx)

    def forward(self, input: Tensor) -> Tensor:
        return self._rows(input)


class EmbeddingBag(_Served):
    """As `torch.nn.EmbeddingBag`, on a table. See `Embedding`."""

    def __init__(
        self,
        table: Table,
        *,
        mode: Literal["sum", "mean", "max"] = "mean",
        include_last_offset: bool = False,
        padding_idx: int | None = None,
    ) -> None:
        super().__init__(table, padding_idx)
        if mode not in ("sum", "mean", "max"):
            raise Invalid(f'mode is "sum", "mean" or "max", not {mode!r}')
        self.mode, self.include_last_offset = mode, include_last_offset

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        if input.dim() != (2 if offsets is None else 1):
            raise Invalid("the input has a row for each bag, or one dimension and offsets")
        ids = input.flatten().clone()
        weights = None if per_sample_weights is None else per_sample_weights.flatten()
        if offsets is None:
            offsets = torch.arange(len(input)) * input.shape[1]
        elif self.include_last_offset:
            end = int(offsets[-1])
            ids, offsets, weights = ids[:end], offsets[:-1], None if weights is None else weights[:end]
        offsets = offsets.long()
        if self.mode == "max" or weights is not None or self.padding_idx is not None:
            return self._pool_here(ids, offsets, weights)
        sizes = offsets.diff(append=torch.tensor([len(ids)]))

        def push(gradients: Tensor) -> None:
            shares = gradients / sizes.clamp(min=1)[:, None] if self.mode == "mean" else gradients
            self._push(ids, shares.repeat_interleave(sizes, dim=0))

        return self._tracked(
            torch.from_numpy(self.table.pull_bags(ids.numpy(), offsets.numpy(), self.mode)), push
        )

    def _pool_here(self, ids: Tensor, offsets: Tensor, weights: Tensor | None) -> Tensor:
        """Pulls every row, for the options that the table cannot pool."""
        places, padding = torch.arange(len(ids)), None
        if self.padding_idx is not None and (is_padding := ids == self.padding_idx).any():
            places[is_padding] = padding = int(is_padding.nonzero()[0])
        return functional.embedding_bag(
            places, self._rows(ids), offsets, mode=self.mode, per_sample_weights=weights, padding_idx=padding
        )
