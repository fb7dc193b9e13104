"""A small click-through model with hashed ids, trained by two ranks. It prints its held-out AUC.

The embeddings are keyed tables in one collection, which both ranks share. Give `bfloat16` to halve them.
"""

import os
import sys
import tempfile
from typing import Any

import torch
import torch.distributed as dist
from ringshard import Collection, Optimizer, TableSpec
from ringshard.torch import EmbeddingBagCollection, TableOptimizer
from torch import Tensor, nn

# For each feature: how many values it has, and how many of them one impression has.
FEATURES = {"user": (2000, 1), "ad": (500, 1), "tags": (100, 3)}
RANKS, STEPS, BATCH = 2, 150, 256


def impressions(count: int, seed: int) -> tuple[dict[str, Tensor], Tensor]:
    """Made-up impressions, and their clicks. Each value has a hidden appeal, and is known only by a 64-bit
    hash."""
    world, random = torch.Generator().manual_seed(0), torch.Generator().manual_seed(seed)
    features, logits = {}, torch.full((count,), -1.0)
    for name, (values, each) in FEATURES.items():
        hashes = torch.randint(-(2**63), 2**63 - 1, (values,), generator=world)
        appeal = torch.randn(values, generator=world)
        drawn = (values * torch.rand(count, each, generator=random) ** 2).long()
        features[name] = hashes[drawn]
        logits += appeal[drawn].sum(1) / each**0.5
    return features, torch.bernoulli(logits.sigmoid(), generator=random)


def auc(scores: Tensor, clicks: Tensor) -> float:
    """The chance that a click scores above an impression without one."""
    clicks = clicks[scores.argsort()]
    return float(((1 - clicks).cumsum(0) * clicks).sum() / (clicks.sum() * (1 - clicks).sum()))


def train(rank: int, store: str, tables: Collection) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(1)
    dist.init_process_group("ringshard", init_method=store, rank=rank, world_size=RANKS)
    bags = EmbeddingBagCollection(tables)
    layers = nn.Sequential(
        bags, nn.Linear(bags.embedding_dim, 32), nn.ReLU(), nn.Linear(32, 1), nn.Flatten(0)
    )
    model = nn.parallel.DistributedDataParallel(layers)
    optimizers = [torch.optim.Adam(model.parameters(), 0.003), TableOptimizer(model)]
    for step in range(STEPS):
        features, clicks = impressions(BATCH, seed=2 + RANKS * step + rank)
        nn.functional.binary_cross_entropy_with_logits(model(features), clicks).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    if rank == 0:
        features, clicks = impressions(20_000, seed=1)
        with torch.no_grad():
            print(f"AUC {auc(layers(features), clicks):.4f}")
    dist.destroy_process_group()


def main(dtype: Any = "float32") -> None:
    specs = {name: TableSpec(4096, 16, keyed=True) for name in FEATURES}
    name, optimizer = f"clicks.{os.getpid()}", Optimizer.row_adagrad(0.05)
    with (
        Collection.create(name, specs, optimizer=optimizer, init=("normal", 0, 0.01), dtype=dtype) as tables,
        tempfile.TemporaryDirectory() as folder,
    ):
        tables.serve()
        torch.multiprocessing.spawn(train, (f"file://{folder}/store", tables), nprocs=RANKS)


if __name__ == "__main__":
    main(*sys.argv[1:])
