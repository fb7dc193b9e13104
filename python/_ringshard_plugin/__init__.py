"""The entry points by which PyTorch finds the backend "ringshard".

They are apart from the package, so that a program that does not use the backend loads nothing but this.
"""

import importlib
import sys
from typing import Any


def register() -> None:
    """For `torch.distributed.backends`: from 2.14 on, PyTorch calls this when a group names the backend."""
    importlib.import_module("ringshard.torch")


def _create(options: Any, backend_options: object) -> object:
    return importlib.import_module("ringshard.torch._backend").create(options, backend_options)


class _Plugins(dict[str, object]):
    """PyTorch chooses a group's default backend by whether there are `keys`. We must not change that
    choice."""

    def keys(self) -> Any:
        return [name for name in self if name != "RINGSHARD"]


def autoload() -> None:
    """For `torch.backends`: from 2.5 on, every `import torch` ends by calling this."""
    backend = getattr(sys.modules.get("torch.distributed"), "Backend", None)
    if backend is None or hasattr(backend, "_ensure_backend_registered") or "RINGSHARD" in backend._plugins:
        return
    backend._plugins = _Plugins(backend._plugins)
    backend.register_backend("ringshard", _create, extended_api=True, devices=["cpu"])
