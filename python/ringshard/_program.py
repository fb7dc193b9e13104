"""Finds the interpreter that runs shards and workers. `sys.executable` may be an application or a server."""

import os
import sys
from multiprocessing import spawn

from . import _native
from ._errors import Error

_ARGUMENTS = ["-I", "-S", os.path.join(os.path.dirname(__file__), "_command.py")]


def choose() -> None:
    """Call it before anything that starts such a process."""
    chosen = os.fsdecode(spawn.get_executable() or "")
    installed = os.path.join(sys.base_exec_prefix, "bin", "python{}.{}".format(*sys.version_info))
    is_python = os.path.basename(chosen).lower().startswith("python") or chosen != sys.executable
    if getattr(sys, "frozen", False):
        candidates = [chosen] if chosen != sys.executable else []
    else:
        candidates = [chosen, installed] if is_python else [installed]
    for path in candidates:
        if os.access(path, os.X_OK) and os.path.exists(_ARGUMENTS[-1]):
            return _native.set_program(path, _ARGUMENTS)
    raise Error(
        f"shards and workers need a Python interpreter, and {sys.executable!r} is an application\n"
        "  name one with multiprocessing.set_executable, or use the ringshard command"
    )
