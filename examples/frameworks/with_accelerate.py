"""accelerate takes a group that exists already. Run: torchrun --nproc-per-node 2 with_accelerate.py"""

import task
import torch
import torch.distributed as dist
from accelerate import Accelerator

dist.init_process_group(task.BACKEND)  # the one new line
accelerator = Accelerator(cpu=True)

model = task.Model()
loader = torch.utils.data.DataLoader(task.Samples(), batch_size=16, num_workers=1)
parallel, optimizer, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.02), loader)
for batch in loader:
    optimizer.zero_grad()
    accelerator.backward(parallel(**batch)["loss"])
    optimizer.step()
task.finish(model)
