"""The process group that has this backend alone. Its calls come straight from Python, which saves most of
their time."""

import weakref
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from types import SimpleNamespace
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor

from .._errors import Invalid
from ._collectives import NUMBERS, OPS, Collectives
from ._dispatch import dispatch, has_subclass
from ._hosts import Host, Hosts
from ._signatures import SIGNATURES, Signature, in_full
from ._tensors import element, is_flat
from ._work import Done

_is_profiling, _count_modes = torch._C._autograd._profiler_enabled, torch._C._len_torch_dispatch_stack
_OP_NAMES = {op.value: name for op, name in OPS.items()}
_NO_TIMEOUT = dist.AllreduceOptions().timeout


def _method(signature: Signature) -> Callable[..., Any]:
    method, count = getattr(Collectives, signature.names[0]), len(signature.depths) + signature.splits + 1

    def call(self: "ProcessGroup", *arguments: Any, **named: Any) -> Any:
        if named or len(arguments) != count or type(arguments[-1]) is not signature.options:
            arguments = in_full(signature, arguments, named)
        if _is_profiling():
            with torch.profiler.record_function(f"ringshard:{signature.title}"):
                return run(self, arguments)
        return run(self, arguments)

    def run(self: "ProcessGroup", arguments: tuple[Any, ...]) -> Any:
        if _count_modes() or self._is_hooked or any(map(has_subclass, arguments[: len(signature.depths)])):
            return dispatch(self._plain, signature, method.__get__(self._collectives), arguments)
        return method(self._collectives, *arguments)

    return call


class ProcessGroup(dist.ProcessGroup):
    supports_coalescing = supports_splitting = supports_time_estimate = supports_shrinking = False
    use_pg_for_symm_mem_rendezvous = False

    def __init__(self, store: Any, rank: int, size: int, collectives: Collectives) -> None:
        super().__init__(rank, size)
        self._store, self._collectives, self._name, self._description = store, collectives, "", ""
        self._plain, self._is_hooked = dist.ProcessGroup(rank, size), False
        # Older versions destroy a group by dropping it.
        weakref.finalize(self, collectives.shutdown).atexit = False  # type: ignore[misc]

    @property
    def _all(self) -> Host | Hosts:
        return self._collectives.all

    def getBackendName(self) -> str:
        return "ringshard"

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    # In older versions these do not reach the methods above.
    name = _get_backend_name = getBackendName
    group_name, group_desc = property(getGroupName), property(getGroupDesc)
    _set_group_name, _set_group_desc = setGroupName, setGroupDesc

    @property
    def _device_types(self) -> list[torch.device]:
        # While it sets a group up, PyTorch takes a device for a sign of a backend in C++.
        return [torch.device("cpu")] if self in dist.distributed_c10d._world.pg_map else []

    def _get_backend(self, device: torch.device) -> Self:
        if torch.device(device).type != "cpu":
            raise RuntimeError(f'the backend "ringshard" takes CPU tensors, and none on {device}')
        return self

    get_backend = _get_backend

    @property
    def options(self) -> Any:
        return SimpleNamespace(backend="ringshard", _timeout=self._collectives.timeout, group_name=self._name)

    def get_group_store(self) -> Any:
        return self._store

    def _get_sequence_number_for_group(self) -> int:
        return self._collectives.runner.calls

    def _set_sequence_number_for_group(self) -> None:
        """Every rank counts from zero."""

    def _enable_collectives_timing(self) -> None:
        """As with Gloo, there is nothing to time on a device."""

    def _has_hooks(self) -> bool:
        return False

    def register_pre_hook(self, *arguments: Any, **named: Any) -> None:
        self._plain.register_pre_hook(*arguments, **named)
        self._is_hooked = True

    def register_post_hook(self, *arguments: Any, **named: Any) -> None:
        self._plain.register_post_hook(*arguments, **named)
        self._is_hooked = True

    def unregister_pre_hook(self, *arguments: Any, **named: Any) -> None:
        self._plain.unregister_pre_hook(*arguments, **named)

    def unregister_post_hook(self, *arguments: Any, **named: Any) -> None:
        self._plain.unregister_post_hook(*arguments, **named)

    def split_group(
        self,
        ranks: list[int],
        timeout: timedelta | None = None,
        opts: object = None,
        group_name: str | None = None,
        group_desc: str | None = None,
        device_types: object = None,
    ) -> "ProcessGroup | None":
        if not ranks or len(set(ranks)) != len(ranks) or not set(ranks) <= set(range(self.size())):
            raise Invalid(f"{ranks} are not distinct ranks of a group of {self.size()}")
        if self.rank() not in ranks:
            return None
        name, rank = group_name or f"{self._name}:split:{ranks}", ranks.index(self.rank())
        store = dist.PrefixStore(f"split/{name}/{ranks}", self._store)
        global_rank = self._collectives.here.members[self.rank()].global_rank
        collectives = Collectives(store, rank, len(ranks), global_rank, timeout or self._collectives.timeout)
        group = ProcessGroup(store, rank, len(ranks), collectives)
        group._name, group._description = name, group_desc or f"{self._description}:split"
        return group

    def set_timeout(self, timeout: timedelta) -> None:
        self._collectives.set_timeout(timeout)

    _set_default_timeout = set_timeout

    def shutdown(self) -> None:
        self._collectives.shutdown()

    def abort(self) -> None:
        self._collectives.abort()

    def monitored_barrier(self, timeout: timedelta | None = None, wait_all_ranks: bool = False) -> None:
        self._collectives.monitored_barrier(timeout)

    def allreduce(self, *arguments: Any, **named: Any) -> Any:
        # The usual call takes a short cut, since closures and checks are much of a small one's time.
        if len(arguments) == 2 and type(opts := arguments[1]) is dist.AllreduceOptions:
            tensors, collectives = arguments[0], self._collectives
            if (
                len(tensors) == 1
                and type(tensor := tensors[0]) is Tensor
                and (dtype := tensor.dtype) in NUMBERS
                and (op := _OP_NAMES.get(opts.reduceOp.op.value))
                and opts.timeout == _NO_TIMEOUT
                and is_flat(tensor)
                and collectives.all is collectives.here
                and not (_is_profiling() or _count_modes() or self._is_hooked)
            ):
                call = partial(collectives.here.group.reduce, None, tensor, element(dtype), op)
                return collectives.runner.run(
                    getattr(opts, "asyncOp", True), tensors, call, tensor.nbytes, True
                )
        return self._allreduce(*arguments, **named)

    _allreduce: Callable[..., Done]


for _signature in SIGNATURES:
    for _name in _signature.names:
        setattr(ProcessGroup, "_allreduce" if _name == "allreduce" else _name, _method(_signature))
