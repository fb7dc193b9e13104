"""Importing this registers the `torch.distributed` backend `"ringshard"`, for CPU tensors.

    import ringshard.torch
    torch.distributed.init_process_group("ringshard")

`Embedding` and `EmbeddingBag` keep their rows in a served `ringshard.Table`.
"""

from torch.distributed import Backend

from ._backend import ProcessGroup
from ._embedding import Embedding, EmbeddingBag

__all__ = ["Embedding", "EmbeddingBag"]

Backend.register_backend("ringshard", ProcessGroup.join, extended_api=True, devices=["cpu"])
