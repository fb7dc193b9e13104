"""Tensors as the flat memory that the engine takes."""

from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch import Tensor

from .._errors import Invalid

NOTHING = torch.empty(0, dtype=torch.uint8)


@cache
def element(dtype: torch.dtype) -> str:
    """What the engine takes the values for. Any name but a number's means bytes."""
    return str(dtype).removeprefix("torch.")


def check(tensor: Tensor) -> None:
    if not tensor.is_cpu or tensor.layout is not torch.strided:
        raise Invalid(
            f"this call takes dense CPU tensors, not one that is {tensor.layout} on {tensor.device}"
        )


def is_flat(tensor: Tensor) -> bool:
    return (
        tensor.layout is torch.strided
        and tensor.is_contiguous()
        and not (tensor.is_conj() or tensor.is_neg())
    )


def flat(tensor: Tensor) -> Tensor:
    """The tensor itself if its values lie in order in its memory, and otherwise such a copy."""
    if is_flat(tensor):
        return tensor
    check(tensor)
    return tensor.detach().resolve_conj().resolve_neg().contiguous()


def in_place(tensor: Tensor, call: Callable[[Tensor], object]) -> None:
    values = flat(tensor)
    call(values)
    if values is not tensor:
        tensor.detach().copy_(values)


def as_bytes(tensor: Tensor) -> Tensor:
    check(tensor)
    return flat(tensor).detach().as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def from_bytes(data: Tensor, dtype: torch.dtype) -> Tensor:
    if not len(data):
        return torch.empty(0, dtype=dtype)
    return (data.clone() if data.storage_offset() % dtype.itemsize else data).view(dtype)


def fill(tensor: Tensor, data: Tensor, source: int) -> None:
    """Copies the bytes that a rank has sent."""
    if len(data) != tensor.nbytes:
        raise Invalid(f"rank {source} sent {len(data)} bytes, and the tensor for them holds {tensor.nbytes}")
    tensor.detach().copy_(from_bytes(data, tensor.dtype).view(tensor.shape))


def join(parts: Sequence[Tensor]) -> Tensor:
    return torch.cat([as_bytes(part) for part in parts])
