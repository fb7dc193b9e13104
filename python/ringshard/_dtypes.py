"""NumPy's dtypes as text on a channel, and as the fields of Rust messages."""

import ast
import re
from collections.abc import Hashable, Sequence
from contextlib import suppress
from functools import cache, lru_cache
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from . import _native
from ._dlpack import as_array, bfloat16, is_tensor
from ._errors import Corrupt, Invalid

Dtype = np.dtype[Any]


class Headed:
    """A header and then any number of items: `Headed([("time_ns", "u8")], pixels="u1")`.

    The keyword is the tail's name in Rust. Such a message is sent and received as `(header, items)`.
    """

    def __init__(self, header: DTypeLike, /, **tail: DTypeLike) -> None:
        self._header = np.dtype(header)
        if len(tail) != 1 or self._header.names is None:
            raise Invalid('a Headed type has a structured header and one tail, such as pixels="u1"')
        ((self._name, items),) = tail.items()
        self._items = np.dtype(items)
        if self._items.subdtype:
            raise Invalid(f"the items of a tail are numbers or records, not {self._items}")

    def __repr__(self) -> str:
        return f"Headed({self._header}, {self._name}={self._items!r})"


class Opaque(bytes):
    """A message of a type that is not known here. Sending it forwards it as it is, with its layout."""

    type_id: int
    layout: str
    """Such as `Tick{id:u64,price:f64}`. It is empty if the sender recorded none."""
    _record: tuple[int, int, int] | None


Headed.__module__ = Opaque.__module__ = "ringshard.channel"


def opaque(payload: bytes, type_id: int, layout: str, record: tuple[int, int, int] | None) -> Opaque:
    message = Opaque(payload)
    message.type_id, message.layout, message._record = type_id, layout, record
    return message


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
    if isinstance(message, np.ndarray | np.generic) or is_tensor(message):
        return as_array(message)
    try:
        view = memoryview(message)  # type: ignore[arg-type]
    except TypeError:
        kind = type(message).__name__
        raise TypeError(
            f"a channel takes bytes, arrays and tensors, not {kind}; ringshard.Queue takes any object"
        ) from None
    # Fields' names stand between colons.
    if "O" in "".join(view.format.split(":")[::2]):
        raise TypeError("this buffer holds Python objects, which stay in their process")
    return view if view.c_contiguous else view.tobytes()


def as_items(items: object) -> np.ndarray[Any, Any]:
    plain = as_message(items)
    return as_array(plain) if isinstance(plain, np.ndarray) else np.frombuffer(plain, np.uint8)  # type: ignore[call-overload]


def find_headed(
    types: Sequence[_native.MessageType], header: Any, items: Dtype, shape: Sequence[int]
) -> tuple[_native.MessageType, bytes]:
    """The one type for this header and these items, and the header's bytes. A header may be a plain tuple."""
    found = [
        (given, dtype)
        for given in types
        if (dtype := given.dtypes[1]) is not None
        and given.dtypes[0] == items
        and (isinstance(header, tuple) or getattr(header, "dtype", None) == dtype)
    ]
    if len(found) != 1 or not shape:
        raise TypeError(
            f"a pair is a header and a vector of items, and {len(found)} of the channel's Headed types "
            f"fit this one, whose items are {items}; ringshard.Queue takes any object"
        )
    return found[0][0], np.array(header, found[0][1]).reshape(()).tobytes()


def _layout(dtype: Dtype) -> tuple[str, int]:
    """The text that Rust's `message!` gives the same fields, and their alignment."""
    if dtype == bfloat16:
        return "bf16", 2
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
        return f"[char;{dtype.itemsize}]", 1
    if dtype.kind == "b":
        return "bool", 1
    if dtype.kind not in "uif" or dtype.itemsize > 8 or not dtype.isnative:
        raise Invalid(
            f"a Rust message has no field like {dtype}; use numbers, bools, bytes and arrays of them"
        )
    return f"{dtype.kind}{8 * dtype.itemsize}", dtype.itemsize


@cache
def _message_type(
    type_id: int, items: Hashable, header: Hashable, tail: str, align: int
) -> _native.MessageType:
    assert isinstance(items, np.dtype)
    text, least = _layout(items)
    if not isinstance(header, np.dtype):
        return _native.MessageType(type_id, text, max(align, least), (items, None))
    if header.itemsize % least:
        raise Invalid(f"{header} needs padding before items of {items}; add a field to fill it")
    fields, header_align = _layout(header) if header.names else ("{}", 1)
    text = f"{fields[:-1]}{',' * bool(header.names)}{tail}:[{text}]}}"
    return _native.MessageType(type_id, text, max(align, least, header_align), (items, header))


def message_type(type_id: int, given: DTypeLike | Headed, align: int) -> _native.MessageType:
    if isinstance(given, Headed):
        return _message_type(type_id, given._items, given._header, given._name, align)
    return _message_type(type_id, np.dtype(given), None, "", align)


_NUMBERS = [np.dtype(name) for name in "u1 u2 u4 u8 i1 i2 i4 i8 f2 f4 f8".split()]  # noqa: SIM905
_WORDS: dict[str, Dtype] = {_layout(dtype)[0]: dtype for dtype in [*_NUMBERS, np.dtype("?"), bfloat16]}
_WORDS |= {"usize": _WORDS["u64"], "isize": _WORDS["i64"]}


def _parse(tokens: list[str]) -> Dtype:
    """Consumes one field's type from the end of `tokens`."""
    token = tokens.pop()
    if token == "[":
        if tokens[-1] == "char":
            _, _, length, _ = (tokens.pop() for _ in range(4))
            return np.dtype(f"S{length}")
        element = _parse(tokens)
        _, length, _ = (tokens.pop() for _ in range(3))
        return np.dtype((element.base, (int(length), *element.shape)))
    if token != "{":
        return _WORDS[token]
    fields = []
    while (name := tokens.pop()) != "}":
        if name != ",":
            tokens.pop()
            fields.append((name.removeprefix("r#"), _parse(tokens)))
    return np.dtype(fields)


def learn(layout: str, size: int) -> tuple[Dtype, Dtype | None] | None:
    """The dtypes of the items and the header of a layout, if NumPy has any. `size` leaves out a tail."""

    def parse_all(text: str) -> Dtype:
        return _parse(re.findall(r"[\w#]+|.", text)[::-1])

    with suppress(LookupError, TypeError, ValueError, RecursionError):
        if not layout.endswith("]}") or not (start := _tail_start(layout)):
            items = parse_all(layout)
            return (items, None) if items.itemsize == size > 0 and not items.subdtype else None
        header = parse_all(re.sub(r",?[\w#]+:$", "}", layout[:start]))
        items = parse_all(layout[start + 1 : -2])
        items = np.dtype([("value", items)]) if items.subdtype else items
        return (items, header) if header.itemsize == size and items.itemsize else None
    return None


def _tail_start(layout: str) -> int:
    """Where the last field's `[` is, if that field is a slice, and otherwise 0."""
    if re.search(r";\d+]}$", layout):
        return 0
    depth = 0
    for index in reversed(range(len(layout) - 1)):
        depth += (layout[index] == "]") - (layout[index] == "[")
        if not depth:
            return index
    return 0
