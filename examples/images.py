"""Trains a small image model with augmentations. Only the import of `DataLoader` differs from plain PyTorch.

Kill a worker while it runs: you get a warning, and the same accuracy.
"""

from typing import Any

import torch
from ringshard.torch import DataLoader
from torch import nn


class Stripes:
    """Noisy images of stripes, which run across, down or aslant."""

    def __len__(self) -> int:
        return 1536

    def __getitem__(self, index: int) -> tuple[Any, int]:
        label, steps = index % 3, torch.arange(32.0)
        phase = steps[:, None] * (label != 1) + steps * (label != 0) + 6 * torch.rand(())
        return phase.sin().expand(3, 32, 32) + torch.randn(3, 32, 32), label


def main() -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    model = nn.Sequential(
        nn.Conv2d(3, 8, 5, 2), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 3)
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    loader: DataLoader[Any] = DataLoader(Stripes(), batch_size=64, shuffle=True, num_workers=2)
    for epoch in range(3):
        right = 0
        for images, labels in loader:
            scores = model(images)
            optimizer.zero_grad()
            nn.functional.cross_entropy(scores, labels).backward()
            optimizer.step()
            right += int((scores.argmax(1) == labels).sum())
        print(f"epoch {epoch}: accuracy {right / len(loader.dataset):.3f}")


if __name__ == "__main__":
    main()
