"""The Trainer takes a group that exists already. Run: torchrun --nproc-per-node 2 with_trainer.py"""

import tempfile

import task
import torch.distributed as dist
from transformers import Trainer, TrainingArguments

dist.init_process_group(task.BACKEND)  # the one new line; leave `ddp_backend` out

model = task.Model()
with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(
        folder, use_cpu=True, num_train_epochs=1, dataloader_num_workers=1, save_strategy="no", report_to=[]
    )
    Trainer(model, arguments, train_dataset=task.Samples()).train()
task.finish(model)
