"""What the three examples train, and their arguments: the backend, and a file for the weights."""

import sys
from typing import Any

import torch
import torch.distributed as dist

BACKEND = sys.argv[1] if sys.argv[1:] else "ringshard"


def samples() -> list[dict[str, Any]]:
    inputs = torch.randn(256, 8, generator=torch.Generator().manual_seed(0))
    return [{"inputs": row, "labels": row.sum(0, keepdim=True)} for row in inputs]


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
