"""With a `TableOptimizer`: a module's gradients as they wait for the step."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._served import Lookup, Part
from .ranks import Ranks

# The floats before the first gradient. The very first is not finite if any rank's gradient is not.
_HEADER = 16


class Pending:
    """The gradients of bags, one after another in the `.grad` of a proxy parameter. So `GradScaler`, or
    whatever else scales every element alike, works on them."""

    def __init__(self) -> None:
        self.proxy = torch.nn.Parameter(torch.empty(0, dtype=torch.float32, device="cpu"))
        self.ranks: Ranks | None = None
        self._buffer = self.proxy.detach()
        self._lookups: list[tuple[Sequence[Lookup], int]] = []

    def clear(self) -> None:
        self.proxy.grad = None
        self._lookups = []

    def _extend(self, floats: int) -> Tensor:
        """Makes the gradient longer, and returns its new part."""
        if (old := self.proxy.grad) is None:
            old, self._lookups = self._buffer.new_zeros(_HEADER), []
        if (end := len(old) + floats) > len(self._buffer):
            self._buffer = self._buffer.new_empty(max(end, 2 * len(old)))
        if old.data_ptr() != self._buffer.data_ptr():
            self._buffer[: len(old)] = old
        self.proxy.grad = None
        self.proxy.data = self._buffer.new_zeros(1).expand(end)
        self.proxy.grad = self._buffer[:end]
        return self._buffer[len(old) : end]

    def add(self, lookups: Sequence[Lookup], gradient: Tensor) -> None:
        self._extend(gradient.numel()).view(gradient.shape).copy_(gradient)
        self._lookups.append((lookups, gradient.numel()))

    def flag(self) -> Tensor:
        """The element that tells of other ranks' gradients."""
        self._extend(0)
        return self._buffer[:1]

    def parts(self) -> list[Part]:
        if self.proxy.grad is None:
            return []
        gradients = self.proxy.grad.detach()[_HEADER:].split([floats for _, floats in self._lookups])
        return [(lookups, one.numpy()) for (lookups, _), one in zip(self._lookups, gradients, strict=True)]

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of a module waits for a step too, and has no gradients yet."""
        return Pending, ()
