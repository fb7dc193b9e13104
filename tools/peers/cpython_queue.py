"""Runs the queue tests of CPython's `multiprocessing` against `ringshard.Queue`, under each start method."""

import importlib
import multiprocessing
import sys
import unittest
from typing import Any

import ringshard

# Some distributions put this in a package of its own, such as Debian's libpython3-testsuite.
suite: Any = importlib.import_module("test._test_multiprocessing")
OTHER_REASONS = {
    "test_queue_feeder_donot_stop_onexc": "there is no feeder thread: put itself raises the pickling error",
    "test_queue_feeder_on_queue_feeder_error": "it subclasses the standard queue to hook its feeder thread",
}


class Ours(suite._TestQueue, suite.ProcessesMixin, unittest.TestCase):  # type: ignore[misc]
    Queue: Any = staticmethod(ringshard.Queue)
    JoinableQueue: Any = staticmethod(ringshard.JoinableQueue)


def main() -> int:
    # Some of the tests name the standard queue directly.
    vars(multiprocessing).update(Queue=ringshard.Queue, JoinableQueue=ringshard.JoinableQueue)
    vars(importlib.import_module("multiprocessing.queues"))["Queue"] = ringshard.Queue
    surprises = 0
    for method in multiprocessing.get_all_start_methods():
        multiprocessing.set_start_method(method, force=True)
        for name in unittest.TestLoader().getTestCaseNames(Ours):
            Ours(name).run(result := unittest.TestResult())
            faults = [text.splitlines()[-1] for _, text in result.errors + result.failures]
            skips = [f"skipped: {reason}" for _, reason in result.skipped]
            verdict = (
                f"fails: {OTHER_REASONS.get(name, faults[0])}" if faults else next(iter(skips), "passes")
            )
            surprises += bool(faults) and name not in OTHER_REASONS
            print(f"{method:11}{name:42}{verdict}", flush=True)
    return bool(surprises)


if __name__ == "__main__":
    sys.exit(main())
