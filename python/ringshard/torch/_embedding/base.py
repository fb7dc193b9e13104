"""What the served modules share: the lookup with its backward pass, and `nn.Module`'s conventions."""

import copy
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from ..._served import Lookup, Segment, Served
from ..._table import Table
from . import backward, rows
from .pending import Pending
from .ranks import active_ddp

_NO_WEIGHT = (
    "a served module has no `weight`, since its rows are in a table: use `table.pull`, or `state_dict()`"
)


class _Pull(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, _anchor: Tensor, pulled: list[Tensor], on_backward: Callable[[Tensor], None]
    ) -> Tensor:
        context.on_backward = on_backward
        return pulled[0]

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[None, None, None]:
        context.on_backward(gradients[0].detach())
        return None, None, None


class ServedModule(torch.nn.Module):
    # These defaults serve what the first release pickled too.
    _is_frozen = False
    # Once a `TableOptimizer` has taken the module.
    _pending: Pending | None = None
    # Once the module has been moved or cast: an empty tensor of the output's kind.
    _like: Tensor | None = None

    def __init__(self) -> None:
        super().__init__()
        _extend_modules()

    def _tables(self) -> dict[str, Table]:
        """By their prefixes in a state dict."""
        raise NotImplementedError

    @property
    def _segment(self) -> Segment:
        raise NotImplementedError

    def _lookup(self, *arguments: Any) -> Tensor:
        raise NotImplementedError

    def _run(self, *arguments: Any) -> Tensor:
        """Calls `_lookup` where no tracer can take its result for a constant."""
        if torch.jit.is_tracing():
            raise RuntimeError("a served module cannot be traced: load its state_dict() into PyTorch's own")
        lookup = torch.compiler.disable(self._lookup) if torch.compiler.is_compiling() else self._lookup
        result: Tensor = lookup(*arguments)
        return result

    def _pull(self, lookups: Sequence[Lookup], shape: Sequence[int]) -> Tensor:
        """The lookups own their arrays, since the caller may reuse its tensors before the backward pass."""
        segment, pulled = self._segment, torch.empty(shape, dtype=torch.float32, device="cpu")
        segment.native.pull(lookups, pulled.numpy(), torch.get_num_threads())
        if torch.is_grad_enabled() and not self._is_frozen:
            anchor = torch.empty(0, device="cpu", requires_grad=True)
            pulled = _Pull.apply(anchor, [pulled], self._on_backward(segment, lookups))
        return pulled if self._like is None else pulled.to(self._like)

    def _on_backward(self, segment: Segment, lookups: Sequence[Lookup]) -> Callable[[Tensor], None]:
        ddp, ranks = active_ddp(), self._pending and self._pending.ranks
        is_synchronised = ddp is not None and ddp.require_backward_grad_sync
        if ddp is not None and ranks:
            ranks.join(ddp)
        elif ddp is not None and not self._pending and ddp.process_group.size() > 1:
            backward.warn(segment.place["name"], "once for each rank of DDP, with no averaging")

        def on_backward(gradient: Tensor) -> None:
            if self._pending is None:
                return backward.push_at_end(segment, [(lookups, gradient.contiguous().numpy())])
            self._pending.add(lookups, gradient)
            if ranks and is_synchronised:
                ranks.agree_after_pass()

        return on_backward

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """The rows stay as they are, and the output takes the device and the dtype."""
        self._like = fn(
            torch.empty(0, dtype=torch.float32, device="cpu") if self._like is None else self._like
        )
        return self

    def __getattr__(self, name: str) -> Any:
        if name == "weight":
            raise AttributeError(_NO_WEIGHT)
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            raise AttributeError(_NO_WEIGHT)
        super().__setattr__(name, value)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for own, table in self._tables().items():
            destination.update({prefix + own + key: value for key, value in rows.save_rows(table).items()})

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Without rows, as the first release saved it, the table stays as it is."""
        errors, others = rest[-1], dict(state_dict)
        for own, table in self._tables().items():
            saved = {
                key: others.pop(name) for key in ("weight", "keys") if (name := prefix + own + key) in others
            }
            if saved and (fault := rows.misfit(table, saved)):
                errors.append(f"{prefix}{own}weight: {fault}")
            elif saved:
                self._load_rows(table, saved)
        super()._load_from_state_dict(others, prefix, *rest)

    def _load_rows(self, table: Table, saved: dict[str, Tensor]) -> None:
        rows.load_rows(table, saved)

    def _state_with_rows(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()
        return {
            key: rows.snapshot(value) if isinstance(value, Served) else value for key, value in state.items()
        }

    def __getstate__(self) -> dict[str, Any]:
        """`torch.save` stores the rows. Any other pickle is for another process, which shares them by
        name."""
        if sys._getframe(1).f_globals.get("__name__") == "torch.serialization":
            return self._state_with_rows()
        state: dict[str, Any] = super().__getstate__()
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        _extend_modules()

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        copied = memo[id(self)] = type(self).__new__(type(self))
        copied.__setstate__(copy.deepcopy(self._state_with_rows(), memo))
        return copied


def served_modules(model: torch.nn.Module) -> list[ServedModule]:
    return [module for module in model.modules() if isinstance(module, ServedModule)]


@functools.cache
def _extend_modules() -> None:
    """`requires_grad_` and `zero_grad` go through a model's parameters, and so would miss its served
    modules."""
    backward.watch()
    their_freeze, their_zero = torch.nn.Module.requires_grad_, torch.nn.Module.zero_grad

    @functools.wraps(their_freeze)
    def requires_grad_(self: torch.nn.Module, requires_grad: bool = True) -> Any:
        for module in served_modules(self):
            module._is_frozen = not requires_grad
        return their_freeze(self, requires_grad)

    @functools.wraps(their_zero)
    def zero_grad(self: torch.nn.Module, set_to_none: bool = True) -> None:
        for module in served_modules(self):
            if module._pending:
                module._pending.clear()
        their_zero(self, set_to_none)

    torch.nn.Module.requires_grad_, torch.nn.Module.zero_grad = requires_grad_, zero_grad
