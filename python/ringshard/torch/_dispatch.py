"""Taking a call through PyTorch's dispatcher, for those who listen there: dispatch modes, tensor subclasses
and hooks.

A process group that is written in Python bypasses the dispatcher. So the call is made on a plain one with no
backend, and a mode of ours, beneath all others, takes the operator where a backend would.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode, _push_mode

from ._signatures import Signature
from ._work import Done

_PLAIN = Tensor.__torch_dispatch__


def has_subclass(value: Any) -> bool:
    """Whether a tensor in here handles operators itself, and so may have no memory of its own."""
    if type(value) is list:
        return any(map(has_subclass, value))
    return type(value) is not Tensor and getattr(value, "__torch_dispatch__", _PLAIN) is not _PLAIN


class _Backend(TorchDispatchMode):
    def __init__(self, call: Callable[[Sequence[Any]], Done]) -> None:
        super().__init__()
        self._call = call
        self.work: Done | None = None

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # To skip it, PyTorch would import it, which takes seconds.
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if has_subclass(list(args)):
            return NotImplemented
        if func.namespace != "c10d":
            return func(*args, **kwargs or {})
        self.work = self._call(args)
        return self.work.boxed() if len(func._schema.returns) == 1 else (args[0], self.work.boxed())


def dispatch(
    plain: Any, signature: Signature, method: Callable[..., Done], arguments: tuple[Any, ...]
) -> Any:
    """Makes the call on the `plain` group, and runs `method` on the tensors that come out beneath."""
    count = len(signature.depths)
    backend = _Backend(lambda unwrapped: method(*unwrapped[:count], *arguments[count:]))
    above = [_pop_mode() for _ in range(torch._C._len_torch_dispatch_stack())]
    for mode in [backend, *reversed(above)]:
        _push_mode(mode)
    try:
        work = getattr(plain, next(name for name in signature.names if hasattr(plain, name)))(*arguments)
    finally:
        for _ in range(1 + len(above)):
            _pop_mode()
        for mode in reversed(above):
            _push_mode(mode)
    return backend.work or work
