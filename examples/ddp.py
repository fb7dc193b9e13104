"""Data-parallel training. Only the backend's name differs from a program for Gloo.

Run it by itself, or under `torchrun --nproc-per-node 2` or `ringshard run -n 2 -- python`.
"""

import os
import tempfile

import ringshard.torch  # noqa: F401 (only PyTorch 2.4 needs this)
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel


def train() -> None:
    torch.manual_seed(dist.get_rank())
    layers = torch.nn.Sequential(torch.nn.Linear(8, 64), torch.nn.ReLU(), torch.nn.Linear(64, 1))
    model = DistributedDataParallel(layers)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02)
    for _ in range(200):
        inputs = torch.randn(32, 8)
        loss = torch.nn.functional.mse_loss(model(inputs), inputs.sum(1, keepdim=True))
        optimizer.zero_grad()
        torch.autograd.backward(loss)
        optimizer.step()
    if dist.get_rank() == 0:
        print(f"loss {loss.item():.4f}")
    dist.destroy_process_group()


def spawned(rank: int, store: str) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("ringshard", init_method=store, rank=rank, world_size=2)
    train()


if __name__ == "__main__":
    if "RANK" in os.environ:
        dist.init_process_group("ringshard")
        train()
    else:
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.spawn(spawned, (f"file://{folder}/store",), nprocs=2)
