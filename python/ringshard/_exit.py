"""Closes this process's handles when it exits, so that its peers do not take that for a death.

A child of `multiprocessing` may end without running `atexit`, so this uses that module's finalizers.
Importing it is enough, in children too.
"""

import os
import sys
import threading
from multiprocessing import util

from . import _native


def _others() -> list[threading.Thread]:
    return [one for one in threading.enumerate() if not one.daemon and one is not threading.current_thread()]


def _close_after_threads() -> None:
    while others := [one for one in _others() if one.is_alive()]:
        others[0].join()
    _native.close_all()


def _close() -> None:
    # A child's finalizers run before its threads are joined.
    if _others():
        threading.Thread(target=_close_after_threads, name="ringshard-exit").start()
    else:
        _native.close_all()


def _arrange(_module: object = None) -> None:
    # Below zero, it runs after this process's own children have been joined.
    util.Finalize(None, _close, exitpriority=-1000)


_arrange()
os.register_at_fork(after_in_child=_arrange)
# A child of `multiprocessing` starts by forgetting its finalizers.
util.register_after_fork(sys.modules[__name__], _arrange)
