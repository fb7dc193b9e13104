"""The `torch.distributed` backend `"ringshard"`, for CPU tensors.

    torch.distributed.init_process_group("ringshard")

PyTorch finds it by itself from version 2.5 on. Before that, importing this registers it.

`DataLoader` stands in for PyTorch's, and `install` makes PyTorch's own work the same way.

`Embedding` and `EmbeddingBag` keep their rows in a served `ringshard.Table`.
"""

from ._backend import register
from ._embedding import Embedding, EmbeddingBag
from ._loader import DataLoader, install

__all__ = ["DataLoader", "Embedding", "EmbeddingBag", "install"]

register()
