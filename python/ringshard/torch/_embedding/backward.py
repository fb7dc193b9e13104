"""Without a `TableOptimizer`: one push at the end of each backward pass, and warnings where that is wrong."""

import functools
import warnings
from collections import defaultdict
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from ..._served import Part, Segment

# By the autograd engine's number for a pass. The engine's callback keeps each alive.
_passes: WeakValueDictionary[int, "_Pass"] = WeakValueDictionary()
_scaled_pass: int | None = None
# For each segment, the passes that have pushed to it since any optimizer's step.
_passes_since_step: WeakKeyDictionary[Segment, int] = WeakKeyDictionary()


def this_pass() -> int:
    number: int = torch._C._current_graph_task_id()
    return number


def at_end_of_pass(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def warn(name: str, fault: str) -> None:
    warnings.warn(
        f"the table {name!r} takes a step in each backward pass, {fault}: add a "
        "ringshard.torch.TableOptimizer",
        RuntimeWarning,
        stacklevel=2,
    )


def push_at_end(segment: Segment, parts: list[Part]) -> None:
    if (found := _passes.get(this_pass())) is None:
        found = _passes[this_pass()] = _Pass()
        at_end_of_pass(found.finish)
    found.parts[segment] += parts


class _Pass:
    def __init__(self) -> None:
        self.parts: defaultdict[Segment, list[Part]] = defaultdict(list)
        self._number = this_pass()
        self._hooks: list[Any] = []

    def finish(self) -> None:
        # Reentrant checkpointing runs a pass inside a node of another.
        outer = torch._C._current_autograd_node()
        following = [node for node, _ in outer.next_functions if node] if outer else []
        if following:
            self._hooks = [node.register_prehook(self._join_outer) for node in following]
            return
        for segment, parts in self.parts.items():
            name = segment.place["name"]
            if self._number == _scaled_pass:
                warn(name, "with gradients that GradScaler has scaled")
            _passes_since_step[segment] = _passes_since_step.get(segment, 0) + 1
            segment.push(parts, "gradient")

    def _join_outer(self, _gradients: object) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        while self.parts:
            push_at_end(*self.parts.popitem())


def _after_step(*_arguments: object) -> None:
    several = [
        one.place["name"] for one, count in _passes_since_step.items() if count > 1 and not one.is_closed
    ]
    _passes_since_step.clear()
    for name in several:
        warn(name, "so its gradients are not accumulated like the others")


def _mark_scaled(_gradient: torch.Tensor) -> None:
    global _scaled_pass
    _scaled_pass = this_pass()


@functools.cache
def watch() -> None:
    """Makes accumulation and `GradScaler` visible. Neither changes what it does."""
    register_optimizer_step_post_hook(_after_step)
    theirs = torch.amp.GradScaler.scale

    @functools.wraps(theirs)
    def scale(self: Any, outputs: Any) -> Any:
        scaled = theirs(self, outputs)
        if self.is_enabled() and isinstance(scaled, torch.Tensor) and scaled.requires_grad:
            scaled.register_hook(_mark_scaled)
        return scaled

    torch.amp.GradScaler.scale = scale
