"""Zero-copy shared-memory IPC between processes on one Linux host.

- `Queue` and `JoinableQueue` stand in for those of `multiprocessing`.
- `channel` has queues, broadcasts, work queues and services for bytes and arrays, also to Rust programs.
- `recording` records a channel, and reads that as arrays.
- `Pool` has buffers that are sent with no copy, and `SharedList` records that are stored once.
- `Group` has collectives. `ringshard.torch` makes them a PyTorch backend, and has a `DataLoader`.
- `Table` and `Collection` are a parameter server, and `word2vec` trains word vectors.
"""

import importlib
import os
from typing import TYPE_CHECKING

from . import _native
from ._errors import (
    Busy,
    Closed,
    Corrupt,
    Empty,
    Error,
    Full,
    Invalid,
    Mismatch,
    Peer,
    PeerDied,
    PeerLeft,
    TimedOut,
    Unsupported,
    WrongType,
)
from ._native import Optimizer

__version__ = _native.VERSION
__all__ = [
    "BufferHandle",
    "Busy",
    "Closed",
    "Collection",
    "Corrupt",
    "Empty",
    "Error",
    "Full",
    "Group",
    "Invalid",
    "JoinableQueue",
    "Mailbox",
    "Mismatch",
    "Optimizer",
    "Peer",
    "PeerDied",
    "PeerLeft",
    "Pool",
    "Queue",
    "Regrouped",
    "SharedList",
    "Supervisor",
    "Table",
    "TableSpec",
    "TimedOut",
    "Unsupported",
    "WrongType",
    "bfloat16",
    "channel",
    "recording",
    "word2vec",
]

os.register_at_fork(
    before=_native.before_fork,
    after_in_parent=lambda: _native.after_fork(False),
    after_in_child=lambda: _native.after_fork(True),
)

# These are loaded on first use, so that the command starts without NumPy.
_HOMES = {
    "Group": "_group",
    "Mailbox": "_group",
    "Regrouped": "_group",
    "BufferHandle": "_pool",
    "Pool": "_pool",
    "SharedList": "_list",
    "Queue": "_queue",
    "JoinableQueue": "_queue",
    "Supervisor": "_served",
    "Collection": "_table",
    "TableSpec": "_table",
    "Table": "_table",
    "bfloat16": "_dlpack",
}

if TYPE_CHECKING:
    from . import channel, recording, word2vec
    from ._dlpack import bfloat16
    from ._group import Group, Mailbox, Regrouped
    from ._list import SharedList
    from ._pool import BufferHandle, Pool
    from ._queue import JoinableQueue, Queue
    from ._served import Supervisor
    from ._table import Collection, Table, TableSpec
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = importlib.import_module(f".{_HOMES.get(name, name)}", __name__)
        return globals().setdefault(name, getattr(module, name) if name in _HOMES else module)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
