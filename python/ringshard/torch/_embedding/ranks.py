"""A `TableOptimizer` under DDP. Each rank keeps its own gradients until the step, when one gathers them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_leaves

from ..._served import Part, Segment
from .backward import at_end_of_pass, this_pass


def active_ddp() -> DistributedDataParallel | None:
    """The one whose forward pass is running."""
    return getattr(DistributedDataParallel, "_active_ddp_module", None)


class Ranks:
    """Until it joins a DDP model, there is one rank."""

    def __init__(self, flags: Callable[[], list[tuple[Tensor, Tensor]]] = list) -> None:
        # For each module: its flag, and its whole gradient.
        self._flags = flags
        self._group: Any = None
        self._device = torch.device("cpu")
        self._last_pass = -1
        # For each segment's id on this rank, the first rank that has each copy of it.
        self._leaders: dict[int, list[int]] = {}

    @property
    def size(self) -> int:
        return 1 if self._group is None else int(dist.get_world_size(self._group))

    def join(self, ddp: DistributedDataParallel) -> None:
        if self._group is None:
            self._group, self._device = ddp.process_group, ddp.device
            ddp.register_forward_hook(self._after_forward)

    def _after_forward(self, ddp: DistributedDataParallel, _inputs: object, outputs: object) -> None:
        """A rank must take part even if its own pass never reaches a table."""
        if ddp.require_backward_grad_sync and self._group is not None:
            for output in tree_leaves(outputs):
                if isinstance(output, Tensor) and output.requires_grad:
                    output.register_hook(lambda _: self.agree_after_pass())

    def agree_after_pass(self) -> None:
        if self._last_pass != this_pass():
            self._last_pass = this_pass()
            # Twice, so that it comes after DDP's own collectives on every rank.
            at_end_of_pass(lambda: at_end_of_pass(self._agree))

    def _agree(self) -> None:
        """Makes every rank's gradient not finite if any is, so that `GradScaler` skips the step on all."""
        flags = self._flags()
        # Times zero, a sum of any finite values is finite.
        found = torch.stack([gradient.mul(0).sum() for _, gradient in flags]).to(self._device)
        dist.all_reduce(found, group=self._group)
        for (flag, _), value in zip(flags, found, strict=True):
            flag.copy_(value)

    def gather(self, segment: Segment, parts: Sequence[Part]) -> list[Part] | None:
        """Gives one of the ranks that share a segment the parts of all, averaged. The others get None."""
        if self.size == 1:
            return list(parts)
        own, gathered = [(lookups, values / self.size) for lookups, values in parts], None
        for leader in self._leaders_of(segment):
            into: list[Any] | None = [None] * self.size if leader == dist.get_rank() else None
            dist.gather_object(own, into, dst=leader, group=self._group)
            gathered = gathered if into is None else [part for rank in into for part in rank]
        return gathered

    def _leaders_of(self, segment: Segment) -> list[int]:
        """Ranks on different hosts have different segments, which all take the same steps."""
        if segment.native.id not in self._leaders:
            pairs = self.exchange((segment.native.id, dist.get_rank()))
            self._leaders[segment.native.id] = sorted(dict(reversed(pairs)).values())
        return self._leaders[segment.native.id]

    def exchange(self, value: Any) -> list[Any]:
        """Every rank's value. No rank has them before all have called this."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self._group)
        return values

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of a DDP model has a hook that does nothing."""
        return Ranks, ()
