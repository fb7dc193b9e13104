"""Tensors and other DLPack objects as NumPy arrays over the same memory."""

from typing import Any

import numpy as np

from . import _native
from ._errors import Invalid

bfloat16 = np.dtype([("bfloat16", "<u2")])
"""NumPy has no such number, so this dtype stands for it."""

_KINDS = {0: "i", 1: "u", 2: "f", 5: "c", 6: "b"}
_BFLOAT16 = (4, 16)


class _Memory:
    def __init__(self, capsule: object) -> None:
        address, (code, bits), shape, strides = _native.read_dlpack(capsule)
        if (code, bits) != _BFLOAT16 and (code not in _KINDS or bits % 8):
            raise TypeError(f"NumPy has no dtype for DLPack's type {code} of {bits} bits")
        if not address and all(shape):
            raise Invalid("this tensor has a shape and no memory")
        self.capsule, self.is_bfloat16 = capsule, (code, bits) == _BFLOAT16
        self.__array_interface__ = {
            "version": 3,
            # An empty tensor may have no address, and NumPy wants one.
            "data": (address or 64, False),
            "typestr": f"<{_KINDS.get(code, 'u')}{bits // 8}",
            "shape": tuple(shape),
            "strides": tuple(stride * bits // 8 for stride in strides) if strides else None,
        }


def is_tensor(value: object) -> bool:
    return hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray)


def as_array(value: Any, *, in_place: bool = False) -> np.ndarray[Any, Any]:
    """As `np.asarray`, also for tensors and for bfloat16. `in_place` refuses what would take a copy."""
    if not is_tensor(value):
        array = np.asarray(value)
        # That of ml_dtypes, which JAX uses.
        return array.view(bfloat16) if array.dtype.kind == "V" and array.dtype.name == "bfloat16" else array
    if hasattr(value, "resolve_neg"):
        if in_place and (value.is_conj() or value.is_neg()):
            raise Invalid("a conjugate or negative view cannot be changed in place")
        value = value.detach().resolve_conj().resolve_neg()
    if value.__dlpack_device__()[0] != 1:
        raise Invalid("a tensor must be in the CPU's memory")
    try:
        memory = _Memory(value.__dlpack__())
    except BufferError:
        # One that is read-only is exported only by a later version of the protocol.
        return np.from_dlpack(value)
    return np.asarray(memory).view(bfloat16) if memory.is_bfloat16 else np.asarray(memory)
