"""NumPy's dtypes as text on a channel, and as the fields of Rust messages."""

import ast
from collections.abc import Hashable
from contextlib import suppress
from functools import cache, lru_cache
from typing import Any

import numpy as np

from . import _native
from ._errors import Corrupt, Invalid

Dtype = np.dtype[Any]


def _read(text: str) -> Dtype:
    return np.lib.format.descr_to_dtype(ast.literal_eval(text))


@lru_cache
def describe(dtype: Dtype) -> bytes:
    """The dtype as in the header of a `.npy` file."""
    with suppress(ValueError, SyntaxError):
        # This warns that it drops any metadata.
        if _read(text := repr(np.lib.format.dtype_to_descr(dtype))) == dtype:
            return text.encode()
    raise TypeError(f"the dtype {dtype} cannot travel; convert the array to one that a .npy file could hold")


@lru_cache
def parse(text: bytes) -> Dtype:
    try:
        return _read(text.decode())
    except Exception as cause:
        raise Corrupt(f"a message has no dtype that NumPy knows: {text[:100]!r}") from cause


def as_message(message: object) -> object:
    """A plain array or a buffer, for whatever is neither bytes nor a plain array."""
    if isinstance(message, np.ma.MaskedArray):
        raise TypeError("a masked array would lose its mask; send it on a ringshard.Queue")
    if isinstance(message, np.ndarray | np.generic):
        return np.asarray(message)
    try:
        view = memoryview(message)  # type: ignore[arg-type]
    except TypeError:
        kind = type(message).__name__
        raise TypeError(
            f"a channel takes bytes and arrays, not {kind}; ringshard.Queue takes any object"
        ) from None
    # Fields' names stand between colons.
    if "O" in "".join(view.format.split(":")[::2]):
        raise TypeError("this buffer holds Python objects, which stay in their process")
    return view if view.c_contiguous else view.tobytes()


def _layout(dtype: Dtype) -> tuple[str, int]:
    """The text that Rust's `message!` gives the same fields, and their alignment."""
    if dtype.subdtype:
        text, align = _layout(dtype.subdtype[0])
        for length in reversed(dtype.subdtype[1]):
            text = f"[{text};{length}]"
        return text, align
    if dtype.names and dtype.fields:
        parts, end, align = [], 0, 1
        for name in dtype.names:
            field, offset = dtype.fields[name][:2]
            text, field_align = _layout(field)
            if offset != end or offset % field_align:
                break
            parts.append(f"{name}:{text}")
            end, align = end + field.itemsize, max(align, field_align)
        if end != dtype.itemsize or end % align:
            raise Invalid(f"{dtype} has or needs padding, and a Rust message has none; add fields to fill it")
        return "{" + ",".join(parts) + "}", align
    if dtype.kind == "S":
        return f"[u8;{dtype.itemsize}]", 1
    if dtype.kind not in "uif" or dtype.itemsize > 8 or not dtype.isnative:
        raise Invalid(f"a Rust message has no field like {dtype}; use integers, floats and arrays of them")
    return f"{dtype.kind}{8 * dtype.itemsize}", dtype.itemsize


@cache
def message_type(type_id: int, dtype: Hashable, align: int) -> _native.MessageType:
    assert isinstance(dtype, np.dtype)
    fields, least = _layout(dtype)
    return _native.MessageType(type_id, fields, max(align, least), dtype)
