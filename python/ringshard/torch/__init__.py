"""The `torch.distributed` backend `"ringshard"`, for CPU tensors.

    torch.distributed.init_process_group("ringshard")

PyTorch finds it by itself from version 2.5 on. Before that, importing this registers it.

`DataLoader` stands in for PyTorch's, and `install` makes PyTorch's own work the same way.

`Embedding`, `EmbeddingBag` and `EmbeddingBagCollection` keep their rows in served tables, which a
`TableOptimizer` steps.
"""

from ._backend import register
from ._embedding import Embedding, EmbeddingBag, EmbeddingBagCollection, TableOptimizer, clip_grad_norm_
from ._loader import DataLoader, install

__all__ = [
    "DataLoader",
    "Embedding",
    "EmbeddingBag",
    "EmbeddingBagCollection",
    "TableOptimizer",
    "clip_grad_norm_",
    "install",
]

register()
