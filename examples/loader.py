"""A data-loading pipeline: workers make batches, and the trainer takes them as they come.

It is the usual `multiprocessing` program, with `ringshard.Queue` for its queues.
"""

from multiprocessing import Process

import numpy as np
from numpy.typing import NDArray
from ringshard import Queue

Batch = dict[str, NDArray[np.generic]]
WORKERS, BATCHES = 3, 60


def load(tasks: Queue[int | None], batches: Queue[Batch]) -> None:
    for index in iter(tasks.get, None):
        random = np.random.default_rng(index)
        batches.put({"images": random.random((32, 3, 64, 64), np.float32), "labels": np.full(32, index)})


def main() -> None:
    tasks: Queue[int | None] = Queue()
    batches: Queue[Batch] = Queue(maxsize=8)
    for task in [*range(BATCHES), *[None] * WORKERS]:
        tasks.put(task)
    workers = [Process(target=load, args=(tasks, batches)) for _ in range(WORKERS)]
    for worker in workers:
        worker.start()
    seen = {int(batches.get()["labels"][0]) for _ in range(BATCHES)}
    for worker in workers:
        worker.join()
    print(f"{len(seen)} different batches")


if __name__ == "__main__":
    main()
