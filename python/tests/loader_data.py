"""Datasets for `test_torch_loader.py`, in a module that a spawned worker can import."""

import collections
import dataclasses
import os
import random
import signal
import time
from pathlib import Path

import numpy as np
import torch
from torch.utils import data

Pair = collections.namedtuple("Pair", "left right")


def noise():
    info = data.get_worker_info()
    seed = (info.id, info.num_workers, info.seed % 1000) if info else (0, 0, 0)
    return torch.tensor([random.random(), random.gauss(0, 1), np.random.randn(), torch.rand(()), *seed])


def die_once(mark):
    try:
        Path(mark).touch(exist_ok=False)
    except FileExistsError:
        return
    os.kill(os.getpid(), signal.SIGKILL)


class Noisy(data.Dataset):
    """A worker dies the first time that it comes to each of the `fatal` indices."""

    def __init__(self, size=23, fatal=(), marks=None):
        self.size, self.fatal, self.marks = size, fatal, marks

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        drawn = noise()
        if index in self.fatal:
            die_once(f"{self.marks}/{index}")
        large = torch.full((3, 110, 110), float(drawn[0]))
        return {
            "index": index,
            "noise": drawn,
            "large": large,
            "array": np.full((200, 200), index, np.int32).T,
            "more": [
                Pair(large[:, :2].bfloat16(), f"name {index}"),
                0.5,
                np.float32(index),
                np.arange(3) > 1,
            ],
        }


class Batched(Noisy):
    def __getitems__(self, indices):
        return [self[index] for index in reversed(indices)]


class OwnGenerator(Noisy):
    def __getitem__(self, index):
        self.generator = getattr(self, "generator", None) or np.random.default_rng()
        return super().__getitem__(index) | {"noise": self.generator.random()}


class Stream(data.IterableDataset):
    """Workers get unequal shares."""

    def __init__(self, fatal=(), marks=None, is_repeatable=True):
        self.items, self.is_repeatable = Noisy(23, fatal, marks), is_repeatable

    def __iter__(self):
        info = data.get_worker_info()
        own = [index for index in range(23) if not info or index**2 % 5 % info.num_workers == info.id]
        random.shuffle(own)
        for index in own:
            yield self.items[index] | ({} if self.is_repeatable else {"time": time.time_ns()})


class Calling(data.Dataset):
    def __init__(self, size, function):
        self.size, self.function = size, function

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return self.function(index)


class Tagged(torch.Tensor):
    pass


@dataclasses.dataclass
class Custom:
    values: dict

    def pin_memory(self):
        return Custom(self.values | {"pinned": True})


class Mixing:
    """It keeps the last batch, and returns tensors of every sort."""

    last = None

    def __call__(self, samples):
        large = data.default_collate([sample["large"] for sample in samples])
        before, self.last = self.last, large
        image = large.to(memory_format=torch.channels_last)
        return Custom(
            {
                "mixed": [
                    large,
                    large,
                    large[1:],
                    large[:, 0],
                    before.mean() if before is not None else None,
                ],
                "layouts": [
                    image,
                    large.as_subclass(Tagged),
                    large[0, 0].to_sparse(),
                    large[0, 0] * 1j,
                ],
                "odd": [
                    torch.empty(0, 3),
                    torch.tensor(5),
                    torch.ones(2, requires_grad=True),
                    noise(),
                    {1, 2},
                ],
            }
        )


def reseed(worker):
    np.random.seed(worker + random.randrange(1000))
