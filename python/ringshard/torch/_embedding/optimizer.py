"""The optimizer that makes served modules wait for `step()`."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from ..._errors import Invalid
from ..._served import Part
from ..._table import Table
from . import rows
from .base import ServedModule, served_modules
from .pending import Pending
from .ranks import Ranks


def by_segment(modules: list[ServedModule]) -> list[list[ServedModule]]:
    groups = defaultdict(list)
    for module in modules:
        groups[module._segment.native.id].append(module)
    return list(groups.values())


def gather(modules: list[ServedModule], ranks: Ranks) -> list[Part] | None:
    """The gradients that wait for the segment of these modules, on the rank that is to push them."""
    parts = [part for module in modules if module._pending for part in module._pending.parts()]
    return ranks.gather(modules[0]._segment, parts)


class TableOptimizer(torch.optim.Optimizer):
    """Steps all the served modules of `model`, each by its table's own optimizer. Use it beside the optimizer
    of the model's parameters.

    From now on their gradients wait for `step()`, and add up until `zero_grad()`. There is a parameter group
    for each table or collection, whose `lr` a scheduler may change. Under DDP every rank makes one and steps
    it: the gradients are averaged, and each table steps once.
    """

    def __init__(self, model: torch.nn.Module) -> None:
        if not isinstance(model, torch.nn.Module) or not (modules := served_modules(model)):
            raise Invalid("a TableOptimizer takes a model that has a served module")
        self._groups = by_segment(modules)
        self._pendings = pendings = [module._pending or Pending() for module in modules]
        self._ranks = Ranks(lambda: [(pending.flag(), pending.proxy.grad) for pending in pendings])
        for module, pending in zip(modules, pendings, strict=True):
            module._pending, pending.ranks = pending, self._ranks
        for module in model.modules():
            if isinstance(module, DistributedDataParallel):
                self._ranks.join(module)
        for group in self._groups:
            group[0]._segment.settle()
        # The rates that the tables are known to have.
        self._rates: list[float | None] = [group[0]._segment.native.learning_rate() for group in self._groups]
        proxies = [[module._pending.proxy for module in group if module._pending] for group in self._groups]
        groups = [{"params": own, "lr": rate} for own, rate in zip(proxies, self._rates, strict=True)]
        super().__init__(groups, {"lr": self._rates[0]})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if len(self.param_groups) == len(self._groups):
            raise Invalid("a TableOptimizer has only its tables: give other parameters another optimizer")
        super().add_param_group(param_group)

    def zero_grad(self, set_to_none: bool = True) -> None:
        for pending in self._pendings:
            pending.clear()

    def step(self, closure: Callable[[], Tensor] | None = None) -> Tensor | None:
        """Returns once the tables have taken the step, so that every rank's next forward pass sees it."""
        with torch.enable_grad():
            loss = closure() if closure else None
        gathered, failure = [gather(group, self._ranks) for group in self._groups], None
        try:
            self._push(gathered)
        except Exception as error:
            failure = error
        others = self._ranks.exchange(failure and repr(failure))
        if failure or any(others):
            raise failure or RuntimeError(
                f"another rank could not step a table: {next(filter(None, others))}"
            )
        return loss

    def _push(self, gathered: list[list[Part] | None]) -> None:
        pushed = []
        for index, (group, parts) in enumerate(zip(self._groups, gathered, strict=True)):
            if parts:
                segment, rate = group[0]._segment, float(self.param_groups[index]["lr"])
                if rate != self._rates[index]:
                    segment.native.set_learning_rate(rate)
                    self._rates[index] = rate
                segment.push(parts, "gradient")
                pushed.append(segment)
        for segment in pushed:
            segment.settle()

    def _tables(self) -> list[Table]:
        each = ([table for module in group for table in module._tables().values()] for group in self._groups)
        return [table for tables in each for table in {one._index: one for one in tables}.values()]

    def state_dict(self) -> dict[str, Any]:
        """With a copy of each table's optimizer state."""
        return {**super().state_dict(), "tables": [rows.save_state(table) for table in self._tables()]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        tables = self._tables()
        if len(saved := state_dict.get("tables", [])) != len(tables):
            raise Invalid(f"the state is that of {len(saved)} table(s), and this optimizer has {len(tables)}")
        super().load_state_dict(state_dict)
        self._rates = [None] * len(self._groups)
        for table, state in zip(tables, saved, strict=True):
            rows.load_state(table, state)

    def __getstate__(self) -> dict[str, Any]:
        raise TypeError("a TableOptimizer cannot be copied or pickled: save its state_dict()")
