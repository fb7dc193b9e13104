"""PyTorch's default collation in a worker, with large batches stacked straight into the pool.

PyTorch's own stacks into a new shared file for each tensor, whenever it runs in a worker. So its table of
functions is changed there, which also reaches a `collate_fn` that calls `default_collate`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data._utils import collate

from ... import _native

_SHARED_BYTES = _native.SHARED_BYTES
# What gives a large batch its memory.
alloc: Callable[[Sequence[int], Any], Any] = np.empty


def _stack_tensors(batch: Sequence[Tensor], *, collate_fn_map: Any = None) -> Any:
    first = batch[0]
    if first.layout is not torch.strided or first.is_nested or first.is_quantized:
        return collate.collate_tensor_fn(batch, collate_fn_map=collate_fn_map)
    size, is_plain = first.nbytes * len(batch), type(first) is Tensor and first.is_cpu
    if is_plain and size >= _SHARED_BYTES:
        out = torch.from_numpy(alloc([size], np.uint8)).view(first.dtype).view(len(batch), *first.shape)
        return torch.stack(batch, out=out)
    # With an `out`, as in PyTorch, the first sample gives the dtype, and the order is always C's.
    if is_plain and (out := torch.stack(batch)).dtype is first.dtype and out.is_contiguous():
        return out
    return torch.stack(batch, out=first.new_empty((len(batch), *first.shape)))


def _stack_arrays(batch: Sequence[Any], *, collate_fn_map: Any = None) -> Any:
    first = batch[0]
    if first.dtype.kind in "biufc" and first.dtype.isnative and collate_fn_map.get(Tensor) is _stack_tensors:
        shape = len(batch), *first.shape
        out = (alloc if first.nbytes * len(batch) >= _SHARED_BYTES else np.empty)(shape, first.dtype)
        if _native.stack(batch, out):
            return torch.from_numpy(out)
    return collate.collate_numpy_array_fn(batch, collate_fn_map=collate_fn_map)


def install(link: _native.Link) -> None:
    """Leaves alone what the user has put in the table."""
    global alloc
    alloc, table = link.alloc, collate.default_collate_fn_map
    if table.get(Tensor) is collate.collate_tensor_fn:
        table[Tensor] = _stack_tensors
        if table.get(np.ndarray) is collate.collate_numpy_array_fn:
            table[np.ndarray] = _stack_arrays
