"""Registering the backend, and making each group in the way that its version of PyTorch allows."""

import sys
import weakref
from collections.abc import Iterator
from datetime import timedelta
from functools import cache
from types import CodeType, FrameType, FunctionType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from .._errors import Invalid
from . import _collectives, _dispatch, _hosts, _mail, _process_group, _runner, _signatures, _tensors, _work
from ._collectives import Collectives
from ._process_group import ProcessGroup
from ._signatures import SIGNATURES
from ._tensors import element

_HAS_PYTHON_BACKENDS = torch.__version__ >= (2, 14)
# C++ holds only its own half of each.
_backends: set["Backend"] = set()


class Backend(c10d.Backend):
    """The CPU's backend in one of PyTorch's own groups, beside those of other devices."""

    # PyTorch's own properties ask these again, without end.
    supports_coalescing = supports_splitting = supports_time_estimate = supports_shrinking = False
    supports_reconfigure = supports_window = False

    def __init__(self, rank: int, size: int, collectives: Collectives) -> None:
        super().__init__(rank, size)
        self._collectives = collectives
        for name in [*(signature.names[0] for signature in SIGNATURES), "allreduce_sparse"]:
            if name != "recv_anysource":
                setattr(self, name, getattr(collectives, name))
        _backends.add(self)

    def getBackendName(self) -> str:
        return "ringshard"

    name = getBackendName

    @property
    def options(self) -> Any:
        return c10d.Backend.Options("ringshard", self._collectives.timeout)

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> None:
        raise Invalid(
            "in a group with other backends, PyTorch cannot learn from this one who sent a message\n"
            '  give recv its src, or use new_group(backend="ringshard")'
        )

    def _get_sequence_number_for_group(self) -> int:
        return self._collectives.runner.calls

    def monitored_barrier(self, opts: Any, wait_all_ranks: bool = False) -> None:
        self._collectives.monitored_barrier(getattr(opts, "timeout", opts))

    def set_timeout(self, timeout: timedelta) -> None:
        self._collectives.set_timeout(timeout)

    _set_default_timeout = set_timeout

    def shutdown(self) -> None:
        self._collectives.shutdown()
        _backends.discard(self)

    def abort(self) -> None:
        self._collectives.abort()


def _other_devices() -> dict[str, str]:
    """The other devices of the group that is being made, with their backends. Only PyTorch's own frame has
    them."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_name != "_new_process_group_helper":
        frame = frame.f_back
    devices = frame.f_locals["backend_config"].get_device_backend_map() if frame else {}
    return {device: str(backend) for device, backend in devices.items() if device != "cpu"}


def create(options: Any, _backend_options: object) -> ProcessGroup | Backend:
    others = _other_devices()
    for device, backend in others.items():
        if backend == "ringshard":
            raise Invalid(f'the backend "ringshard" takes CPU tensors, and none on {device}')
        if not _HAS_PYTHON_BACKENDS:
            raise Invalid(
                f'PyTorch {torch.__version__} would drop "{device}:{backend}" from a group with "ringshard"\n'
                f'  upgrade to 2.14; or call init_process_group("{backend}"), and give CPU tensors and '
                'objects the group from new_group(backend="ringshard")'
            )
    _prepare()
    store, rank, size = options.store, options.group_rank, options.group_size
    global_rank = (options.global_ranks_in_group or range(size))[rank]
    collectives = Collectives(store, rank, size, global_rank, options.timeout)
    if others:
        return Backend(rank, size, collectives)
    group = ProcessGroup(store, rank, size, collectives)
    if _HAS_PYTHON_BACKENDS:
        # For those who call the operators of `torch.ops.c10d` themselves.
        backend, kind = Backend(rank, size, collectives), dist.ProcessGroup.BackendType.CUSTOM
        group._register_backend(torch.device("cpu"), kind, backend)
        group._set_default_backend(kind)
        weakref.finalize(group, _backends.discard, backend).atexit = False  # type: ignore[misc]
    return group


def _gather_into(input: Tensor, group_size: int, group: Any, *, out: Tensor) -> Tensor:
    group = c10d._resolve_process_group(group) if isinstance(group, str) else group
    work = group._allgather_base(out, input.contiguous())
    if hasattr(c10d, "_register_work"):
        c10d._register_work(out, work)
    else:
        work.wait()
    return out


def _codes(value: object) -> Iterator[CodeType]:
    """The code of a function or a class of this package, and of all that is defined within it."""
    if isinstance(value, CodeType):
        yield value
        inner = value.co_consts
    elif isinstance(value, FunctionType) and value.__module__.startswith(__package__ or ""):
        inner = (value.__code__,)
    elif isinstance(value, type) and value.__module__.startswith(__package__ or ""):
        inner = tuple(vars(value).values())
    elif isinstance(value, property):
        inner = (value.fget,)
    else:
        inner = (element.__wrapped__,) if value is element else ()
    for one in inner:
        yield from _codes(one)


def _hide_from_dynamo() -> None:
    """`torch.compile` would trace the calls that DDP makes. Its public way to stop that takes seconds to
    import."""
    frames = torch._C._dynamo.eval_frame
    modules = _collectives, _dispatch, _hosts, _mail, _process_group, _runner, _signatures, _tensors, _work
    for value in [Backend] + [value for module in modules for value in vars(module).values()]:
        for code in _codes(value):
            if hasattr(frames, "set_code_exec_strategy"):
                skip = frames._FrameAction.SKIP
                frames.set_code_exec_strategy(code, frames._FrameExecStrategy(skip, skip))
            else:
                frames.skip_code(code)


@cache
def _prepare() -> object:
    """Changes to PyTorch itself wait for the first group. The result keeps them in force."""
    _hide_from_dynamo()
    library = torch.library.Library("_c10d_functional", "IMPL")
    if not _HAS_PYTHON_BACKENDS:
        # PyTorch's own kernel does not reach a group's Python methods.
        library.impl("all_gather_into_tensor_out", _gather_into, "CPU")
    return library


def register() -> None:
    if "RINGSHARD" not in dist.Backend._plugins:
        dist.Backend.register_backend("ringshard", create, extended_api=True, devices=["cpu"])
