"""The forms in which PyTorch's `ProcessGroup` takes each call, and their conversion to the full one."""

from datetime import timedelta
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d


class Signature(NamedTuple):
    # The method of `Collectives`, and then its other names in any version of PyTorch.
    names: tuple[str, ...]
    # What the profiler shows, after Gloo's.
    title: str
    # How deep in lists each argument of tensors is.
    depths: tuple[int, ...]
    # Nothing for messages, whose last arguments are ranks and tags.
    options: Any = None
    # The lists of split sizes that follow the tensors.
    splits: int = 0


_Gather, _Scatter = c10d.AllgatherOptions, dist.ReduceScatterOptions
SIGNATURES = [
    Signature(("barrier",), "barrier", (), dist.BarrierOptions),
    Signature(("broadcast",), "broadcast", (1,), dist.BroadcastOptions),
    Signature(("allreduce",), "all_reduce", (1,), dist.AllreduceOptions),
    Signature(("allreduce_coalesced",), "all_reduce", (1,), dist.AllreduceCoalescedOptions),
    Signature(("reduce",), "reduce", (1,), dist.ReduceOptions),
    Signature(("allgather",), "all_gather", (2, 1), _Gather),
    Signature(("allgather_coalesced",), "all_gather", (2, 1), _Gather),
    Signature(("all_gather_single", "_allgather_base"), "all_gather", (0, 0), _Gather),
    Signature(
        ("all_gather_single_coalesced", "allgather_into_tensor_coalesced"), "all_gather", (1, 1), _Gather
    ),
    Signature(("gather",), "gather", (2, 1), dist.GatherOptions),
    Signature(("gather_single", "gather_into_tensor"), "gather", (0, 0), dist.GatherOptions),
    Signature(("scatter",), "scatter", (1, 2), dist.ScatterOptions),
    Signature(("reduce_scatter",), "reduce_scatter", (1, 2), _Scatter),
    Signature(("reduce_scatter_single", "_reduce_scatter_base"), "reduce_scatter", (0, 0), _Scatter),
    Signature(
        ("reduce_scatter_single_coalesced", "reduce_scatter_tensor_coalesced"),
        "reduce_scatter",
        (1, 1),
        _Scatter,
    ),
    Signature(("alltoall",), "all_to_all", (1, 1), dist.AllToAllOptions),
    Signature(("all_to_all_single", "alltoall_base"), "all_to_all", (0, 0), dist.AllToAllOptions, splits=2),
    Signature(("send",), "send", (1,)),
    Signature(("recv",), "recv", (1,)),
    Signature(("recv_anysource", "recvAnysource"), "recvAnySource", (1,)),
]


def _nested(value: Any, depth: int) -> Any:
    if depth == 0:
        return value
    if isinstance(value, Tensor):
        return [_nested(value, depth - 1)]
    return [list(value)] if depth == 2 and value and isinstance(value[0], Tensor) else list(value)


def _place(keyword: str) -> tuple[bool, bool, bool]:
    """Sorts keywords as their arguments come: tensors first, outputs before inputs, and a tag last."""
    return keyword == "tag", "sizes" in keyword or "Rank" in keyword, "input" in keyword


def in_full(signature: Signature, given: tuple[Any, ...], named: dict[str, Any]) -> tuple[Any, ...]:
    """The arguments with tensors in their lists, and with options in place of a root, an op and a timeout."""
    settings = [named.pop(name) for name in ("opts", "root", "op", "timeout") if name in named]
    values = [*given, *(named[name] for name in sorted(named, key=_place))]
    count = len(signature.depths) + signature.splits
    if len(values) < count:
        raise TypeError(f"{signature.names[0]} takes {count} arguments before its options, not {len(values)}")
    values[: len(signature.depths)] = map(_nested, values, signature.depths)
    if signature.options is None:
        return tuple(values)
    opts = signature.options()
    for setting in values[count:] + settings:
        if hasattr(setting, "timeout"):
            opts = setting
        elif isinstance(setting, dist.ReduceOp | dist.ReduceOp.RedOpType):
            opts.reduceOp = setting
        elif isinstance(setting, timedelta):
            opts.timeout = setting
        elif setting is not None:
            opts.rootRank = setting
    return (*values[:count], opts)
