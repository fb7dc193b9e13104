"""Pickles whose arrays and CPU tensors travel out of band.

Pickles name the functions here that rebuild objects, so those keep their names and their arguments.
"""

import copyreg
import pickle
import sys
from collections import ChainMap
from multiprocessing.reduction import ForkingPickler
from types import SimpleNamespace
from typing import Any

import numpy as np

Array = np.ndarray[Any, Any]


def _owned(buffer: Array | memoryview) -> Any:
    """The receiver's own bytes. Pickle wraps them in a read-only view if the sender's were read-only."""
    return buffer.obj if isinstance(buffer, memoryview) else buffer


def _array(buffer: Array | memoryview, dtype: Any, shape: tuple[int, ...], order: Any) -> Array:
    return np.ndarray(shape, dtype, _owned(buffer), order=order)


def _tensor(
    buffer: Array, dtype: Any, shape: Any, strides: Any, requires_grad: bool, is_parameter: bool
) -> Any:
    import torch

    flat = torch.from_numpy(buffer).view(dtype) if len(buffer) else torch.empty(0, dtype=dtype)
    tensor = flat.as_strided(shape, strides).detach().requires_grad_(requires_grad)
    return torch.nn.Parameter(tensor, requires_grad) if is_parameter else tensor


def _set_attributes(tensor: Any, attributes: dict[str, Any]) -> None:
    vars(tensor).update(attributes)


def _storage(tensor: Any) -> Any:
    return tensor.untyped_storage()


def _reduce_array(array: Array) -> Any:
    dtype = array.dtype
    if dtype.hasobject or not dtype.itemsize:
        return NotImplemented
    order: Any = "F" if array.flags.fnc else "C"
    flat: Any = array.ravel(order).view(np.uint8)
    return _array, (
        pickle.PickleBuffer(flat),
        dtype.str if dtype.isbuiltin == 1 else dtype,
        array.shape,
        order,
    )


def _reduce_tensor(torch: Any, tensor: Any) -> Any:
    is_dense = tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_nested)
    if not (tensor.is_cpu and is_dense and type(tensor) in (torch.Tensor, torch.nn.Parameter)):
        return tensor.__reduce_ex__(5)
    values = tensor.detach().resolve_conj().resolve_neg()
    # An order such as `channels_last` is kept, if it has no gaps.
    if not values.permute(sorted(range(values.dim()), key=values.stride, reverse=True)).is_contiguous():
        values = values.contiguous()
    flat = values.as_strided((values.numel(),), (1,)).view(torch.uint8).numpy()
    facts = tensor.dtype, tuple(tensor.shape), values.stride(), tensor.requires_grad
    arguments = pickle.PickleBuffer(flat), *facts, type(tensor) is not torch.Tensor
    return _tensor, arguments, vars(tensor) or None, None, None, _set_attributes


class Pickler(pickle.Pickler):
    """Appends each pickle's pieces to `chunks`, and its arrays to `buffers`."""

    # `multiprocessing` also knows how to send connections and sockets.
    dispatch_table = ChainMap(ForkingPickler._extra_reducers, copyreg.dispatch_table)  # type: ignore[attr-defined, arg-type]

    def __init__(self, chunks: list[object], buffers: list[object]) -> None:
        super().__init__(SimpleNamespace(write=chunks.append), 5, buffer_callback=buffers.append)

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is np.ndarray:
            return _reduce_array(obj)
        # PyTorch's own reducers would share a tensor with the receiver, through a descriptor each.
        # Another thread may be half way through importing it.
        torch: Any = sys.modules.get("torch")
        if isinstance(obj, getattr(torch, "Tensor", ())):
            return _reduce_tensor(torch, obj)
        if isinstance(obj, getattr(torch, "UntypedStorage", ())) and obj.device.type == "cpu":
            return _storage, (torch.empty(0, dtype=torch.uint8).set_(obj),)
        if isinstance(obj, getattr(torch, "TypedStorage", ())):
            return obj.__reduce__()
        return NotImplemented
