"""An epoch. Samplers are asked, and workers take turns, exactly as in PyTorch, since the batches depend on
both."""

import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from multiprocessing import util
from typing import Any

import torch
from torch._utils import ExceptionWrapper
from torch.utils.data import IterDataPipe, MapDataPipe, _utils, dataloader

from ..._errors import Invalid
from . import randomness
from .messages import Message, value_of
from .progress import Mark, Progress, index_check
from .randomness import States
from .supervisor import Supervisor, Task

# What PyTorch's iterator passes to its workers' loop, under the same names.
_LOOP_ARGUMENTS = (
    "dataset_kind",
    "dataset",
    "auto_collation",
    "collate_fn",
    "drop_last",
    "base_seed",
    "num_workers",
    "persistent_workers",
    "shared_seed",
)


def _generators(loader: Any) -> list[Any]:
    """The loader's own, and those of its samplers."""
    owners = loader, loader.sampler, loader.batch_sampler, getattr(loader.batch_sampler, "sampler", None)
    found = [getattr(owner, "generator", None) for owner in owners]
    return [generator for generator in found if isinstance(generator, torch.Generator)]


def capture(loader: Any) -> States:
    return (*randomness.capture(), *map(randomness.of_generator, _generators(loader)))


def restore_generators(loader: Any, states: States) -> None:
    if len(states[3:]) != len(generators := _generators(loader)):
        raise Invalid(
            "this state is of a loader with other generators\n  make this one with the same arguments"
        )
    for generator, state in zip(generators, states[3:], strict=True):
        randomness.set_generator(generator, state)


@contextmanager
def _rewound(loader: Any, saved: Progress) -> Iterator[None]:
    """Inside, all random states start as they did in the saved epoch. Afterwards the loader's own are as when
    it was saved."""
    with randomness.preserved():
        randomness.restore(saved.origin)
        restore_generators(loader, saved.origin)
        yield
    restore_generators(loader, saved.present)


def _draw_again(iterator: Any, saved: Progress) -> Iterator[tuple[int, Any]]:
    """The batches of indices that had been drawn, with their numbers."""
    drawn = index = None
    for drawn, index in zip(range(saved.drawn), iterator._sampler_iter, strict=False):
        yield drawn, index
    if saved.drawn and (drawn != saved.drawn - 1 or saved.check not in (None, index_check(index))):
        raise Invalid(
            "the sampler does not give the indices that it gave before this state was saved\n"
            "  make the loader with the same arguments, and call the sampler's set_epoch first if it has one"
        )
    saved.last_index = index
    if saved.is_exhausted:
        next(iterator._sampler_iter, None)


class InProcess(dataloader._SingleProcessDataLoaderIter):
    """PyTorch's own, which also keeps count. Here augmentations draw from the global generators, so resuming
    sets those."""

    def __init__(self, loader: Any, saved: Progress | None) -> None:
        if saved is None or not saved.is_running:
            if saved:
                randomness.restore(saved.present)
                restore_generators(loader, saved.present)
            self.progress = Progress(0, is_running=True, origin=capture(loader))
            super().__init__(loader)
            return
        with _rewound(loader, saved):
            super().__init__(loader)
            for _, index in _draw_again(self, saved):
                if self._dataset_kind == dataloader._DatasetKind.Iterable:
                    # The first time, the exception went to the user.
                    with suppress(Exception):
                        self._dataset_fetcher.fetch(index)
        randomness.restore(saved.present)
        self.progress, self._num_yielded, saved.present = saved, saved.yielded, ()

    def _next_index(self) -> Any:
        self.progress.last_index = index = super()._next_index()
        self.progress.drawn += 1
        return index

    def _next_data(self) -> Any:
        try:
            data = super()._next_data()
        except StopIteration:
            self.progress.is_running = False
            raise
        self.progress.yielded += 1
        return data


def _pin(message: Message, device: Any) -> Any:
    data = value_of(message)
    return data if isinstance(data, ExceptionWrapper) else _utils.pin_memory.pin_memory(data, device)


def _pinning_thread() -> ThreadPoolExecutor:
    """It works for the device that is current now."""
    if hasattr(torch, "accelerator") and hasattr(torch.accelerator, "current_device_index"):
        choose = partial(torch.accelerator.set_device_index, torch.accelerator.current_device_index())
    else:
        choose = partial(torch.cuda.set_device, torch.cuda.current_device())
    return ThreadPoolExecutor(1, "ringshard-pin", lambda: (torch.set_num_threads(1), choose()))


class WithWorkers(dataloader._BaseDataLoaderIter):
    def __init__(self, loader: Any, saved: Progress | None) -> None:
        if saved and not saved.is_running:
            restore_generators(loader, saved.present)
        # Persistent workers go on from epoch to epoch, and PyTorch draws their seed only once.
        saved = saved if saved and (saved.is_running or (saved.marks and loader.persistent_workers)) else None
        with randomness.preserved() if saved else nullcontext():
            super().__init__(loader)
        if loader.prefetch_factor <= 0:
            raise Invalid("prefetch_factor must be greater than 0")
        self._window, self._in_order = (
            loader.prefetch_factor * self._num_workers,
            getattr(loader, "in_order", True),
        )
        if saved:
            self._base_seed, self._shared_seed = saved.base_seed, saved.shared_seed
            marks = saved.marks if saved.is_running else [mark.in_next_epoch() for mark in saved.marks]
        self._start_workers(loader, marks if saved else [Mark()] * self._num_workers)
        if saved and saved.is_running:
            self._resume(loader, saved)
            return
        if saved:
            restore_generators(loader, saved.present)
        self._reset(loader, first_iter=not saved)

    def _start_workers(self, loader: Any, marks: list[Mark]) -> None:
        init_fn = loader.worker_init_fn
        if isinstance(self._dataset, IterDataPipe | MapDataPipe):
            init_fn = partial(dataloader._sharding_worker_init_fn, init_fn, self._world_size, self._rank)
        arguments = {name: getattr(self, f"_{name}") for name in _LOOP_ARGUMENTS} | {"init_fn": init_fn}
        context = loader.multiprocessing_context or torch.multiprocessing
        is_iterable = self._dataset_kind == dataloader._DatasetKind.Iterable
        self._supervisor = Supervisor(context, arguments, marks, self._window, is_iterable)
        # It also runs at exit, before `multiprocessing` ends the workers by a signal.
        self._close = util.Finalize(self, self._supervisor.close, exitpriority=10)
        self._pinner = _pinning_thread() if self._pin_memory else None
        self._tasks: dict[int, Task] = {}
        self._supervisor.start()

    @property
    def _workers(self) -> list[Any]:
        """The processes, under the name that PyTorch's iterator has for them."""
        return list(filter(None, (one.process or one.ended for one in self._supervisor.workers)))

    @property
    def is_closed(self) -> bool:
        return self._supervisor.is_closed

    def _begin(self, progress: Progress) -> None:
        self.progress, self._tasks = progress, {}
        # The tasks that have their answer, in the order of that.
        self._ready: deque[Task] = deque()
        self._is_active, self._loads = [True] * self._num_workers, [0] * self._num_workers

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        # As in PyTorch, the tasks of an abandoned epoch are still done, and so draw their random numbers.
        self._is_active = [False] * self._num_workers
        while busy := [one.index for one in self._supervisor.workers if one.unanswered]:
            self._await(busy[0], lambda _: None)
        origin, shared_seed = capture(loader), self._shared_seed
        super()._reset(loader, first_iter)
        if not first_iter:
            self._supervisor.begin_epoch(shared_seed := self._shared_seed)
        marks = [one.mark for one in self._supervisor.workers]
        self._begin(Progress(self._num_workers, True, origin, self._base_seed, shared_seed, marks=marks))
        for _ in range(self._window):
            self._draw()

    def _resume(self, loader: Any, saved: Progress) -> None:
        self._begin(saved)
        with _rewound(loader, saved):
            super()._reset(loader, True)
            indices = {number: index for number, index in _draw_again(self, saved) if number in saved.pending}
        self._num_yielded, saved.present = saved.yielded, ()
        for number, worker in saved.pending.items():
            self._ask(Task(number, worker, indices[number]))
        # A worker whose iterable dataset had ended finds that out again.
        for _ in range(self._window - len(self._tasks)):
            self._draw()

    def _draw(self) -> None:
        progress, count = self.progress, self._num_workers
        try:
            progress.last_index = index = self._next_index()
        except StopIteration:
            progress.is_exhausted = True
            return
        progress.drawn += 1
        for _ in range(count):
            worker, progress.turn = progress.turn, (progress.turn + 1) % count
            if self._is_active[worker] and (
                self._in_order or self._loads[worker] < self._window // sum(self._is_active)
            ):
                progress.pending[progress.drawn - 1] = worker
                return self._ask(Task(progress.drawn - 1, worker, index))

    def _ask(self, task: Task) -> None:
        self._tasks[task.number] = task
        self._loads[task.worker] += 1
        self._supervisor.ask(task)

    def _settle(self, task: Task) -> None:
        if self._pinner and task.message:
            task.pinning = self._pinner.submit(_pin, task.message, getattr(self, "_pin_memory_device", None))
        if not self._in_order:
            self._ready.append(task)

    def _retire(self, worker: int) -> None:
        """Takes a worker whose dataset has ended out of the rotation.

        PyTorch does so whenever the news arrives. Doing so in the task's turn keeps timing out of how many
        batches the others are asked for, and so out of their random states after an abandoned epoch.
        """
        self._is_active[worker] = False
        for task in [one for one in self._tasks.values() if one.worker == worker and one.is_past_the_end]:
            self._forget(task)
        self._draw()

    def _forget(self, task: Task) -> None:
        del self._tasks[task.number], self.progress.pending[task.number]
        self._loads[task.worker] -= 1

    def _await(self, worker: int, settle: Any) -> None:
        deadline = time.monotonic() + self._timeout
        try:
            while not self._supervisor.collect(worker, settle):
                if self._timeout and time.monotonic() > deadline:
                    doing = self._supervisor.describe(worker)
                    raise RuntimeError(f"DataLoader timed out after {self._timeout} seconds; {doing}")
        except KeyboardInterrupt:
            # The terminal has interrupted the workers too, and an answer may have been lost on its way.
            self._supervisor.suspend()
            raise

    def __next__(self) -> Any:
        # Even when nothing listens, the profiler's mark costs a tenth of a small batch.
        if torch._C._autograd._profiler_enabled() or self._IterableDataset_len_called is not None:
            return super().__next__()
        data = self._next_data()
        self._num_yielded += 1
        return data

    def _next_task(self) -> Task | None:
        while self._tasks and not self._supervisor.is_closed:
            task = self._ready.popleft() if self._ready else next(iter(self._tasks.values()))
            if task.message:
                return task
            if task.is_past_the_end:
                self._retire(task.worker)
            else:
                self._await(task.worker, self._settle)
        return None

    def _next_data(self) -> Any:
        task = self._next_task()
        if task is None:
            self._end_epoch()
            raise StopIteration
        assert task.message and task.mark
        self._forget(task)
        self.progress.marks[task.worker] = task.mark
        self.progress.yielded += 1
        self._draw()
        # The next batches are pinned while the trainer works on this one.
        while self._pinner and self._supervisor.collect(None, self._settle):
            pass
        data = task.pinning.result() if task.pinning else value_of(task.message)
        if isinstance(data, ExceptionWrapper):
            data.reraise()
        return data

    def _end_epoch(self) -> None:
        if not self._supervisor.is_closed:
            self.progress.is_running = False
            self.progress.marks = [one.mark for one in self._supervisor.workers]
        if not self._persistent_workers:
            self._shutdown_workers()

    def _shutdown_workers(self) -> None:
        self._tasks.clear()
        self._ready.clear()
        if self._pinner:
            self._pinner.shutdown(cancel_futures=True)
        self._close()
