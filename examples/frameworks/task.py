"""What the three examples train, and their arguments: the backend, and a file for the weights."""

import sys
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

BACKEND = sys.argv[1] if sys.argv[1:] else "ringshard"
if BACKEND == "ringshard":
    import ringshard.torch

    # From here on every DataLoader is ours, also those that a framework makes.
    ringshard.torch.install()


class Samples:
    """They are drawn in the loader's worker, as augmentations are."""

    def __len__(self) -> int:
        return 256

    def __getitem__(self, _index: int) -> dict[str, Any]:
        assert ("ringshard-loader" in Path("/proc/self/maps").read_text()) == (BACKEND == "ringshard")
        inputs = torch.randn(8)
        return {"inputs": inputs, "labels": inputs.sum(0, keepdim=True)}


class Model(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.layers = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.ReLU(), torch.nn.Linear(32, 1))

    def forward(self, inputs: Any, labels: Any) -> dict[str, Any]:
        return {"loss": torch.nn.functional.mse_loss(self.layers(inputs), labels)}


def finish(model: Model) -> None:
    assert dist.get_backend() == BACKEND and dist.get_world_size() > 1
    if dist.get_rank() == 0 and sys.argv[2:]:
        torch.save(model.state_dict(), sys.argv[2])
    dist.destroy_process_group()
