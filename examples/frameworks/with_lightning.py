"""Lightning takes the backend's name. Run: torchrun --nproc-per-node 2 with_lightning.py"""

from typing import Any

import lightning
import task
import torch
from lightning.pytorch.strategies import DDPStrategy


class Module(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = task.Model()

    def training_step(self, batch: dict[str, Any]) -> Any:
        return self.model(**batch)

    def configure_optimizers(self) -> Any:
        return torch.optim.SGD(self.parameters(), lr=0.02)


strategy = DDPStrategy(process_group_backend=task.BACKEND)  # the one new line
module = Module()
trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy=strategy, max_epochs=1, barebones=True)
trainer.fit(module, torch.utils.data.DataLoader(task.Samples(), batch_size=16, num_workers=1))
task.finish(module.model)
