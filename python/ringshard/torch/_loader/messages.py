"""What the trainer and its workers send each other: a pickle with its arrays out of band, and a note beside
it."""

import marshal
import os
import pickle
from multiprocessing import reduction
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ... import _native, _pickling

Array = np.ndarray[Any, Any]
# A note, a pickle and its arrays.
Message = tuple[bytes, bytes, list[Array]]
# The kinds of answer: a batch or an exception; the end of an iterable dataset; and a replay that went
# otherwise.
BATCH, END, DIVERGED = range(3)
# A pickler that has seen more objects has a large memo, which is slow to clear.
_REUSED_PICKLER_BYTES = 16 << 10


def _tensor(buffer: Array, kind: str, shape: tuple[int, ...]) -> Tensor:
    return torch.from_numpy(np.ndarray(shape, kind, buffer))


def _typed_storage(storage: Any, dtype: torch.dtype) -> Any:
    return torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


class _Pickler(_pickling.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is Tensor:
            # NumPy refuses all but the plainest tensors, for which this is ten times quicker than the general
            # way.
            try:
                array = obj.numpy()
            except (TypeError, RuntimeError):
                return super().reducer_override(obj)
            if array.size and array.ndim and array.flags.c_contiguous and not obj.__dict__:
                return _tensor, (pickle.PickleBuffer(array), array.dtype.char, array.shape)
        elif obj is _tensor:
            return NotImplemented
        elif type(obj) is torch.TypedStorage and obj._untyped_storage.device.type == "cpu":
            return _typed_storage, (obj._untyped_storage, obj.dtype)
        return super().reducer_override(obj)


class Packer:
    def __init__(self) -> None:
        self._chunks: list[Any] = []
        self._arrays: list[object] = []
        self._pickler = _Pickler(self._chunks, self._arrays)

    def dump(self, value: object) -> None:
        """Pickles `value`, for `digest` and `pack`."""
        self.clear()
        try:
            self._pickler.dump(value)
        finally:
            self._pickler.clear_memo()
        if len(self._chunks) > 1 or len(self._chunks[0]) > _REUSED_PICKLER_BYTES:
            self._pickler = _Pickler(self._chunks, self._arrays)

    def digest(self, seed: int) -> int:
        return _native.digest(seed, self._chunks + self._arrays)

    def pack(self, link: _native.Link, note: tuple[Any, ...]) -> _native.Parcel:
        parcel = link.pack(marshal.dumps(note), self._chunks, self._arrays)
        self.clear()
        return parcel

    def clear(self) -> None:
        self._chunks.clear()
        self._arrays.clear()


def note_of(message: Message) -> Any:
    return marshal.loads(message[0])


def value_of(message: Message) -> Any:
    return pickle.loads(message[1], buffers=message[2])


class Memory:
    """A file that is in no folder, and so is bound by no folder's size. It passes to a worker however that
    starts."""

    def __init__(self, descriptor: int | None = None) -> None:
        self.descriptor = _native.memory_file() if descriptor is None else descriptor

    def __reduce__(self) -> tuple[Any, ...]:
        return _inherit, (reduction.DupFd(self.descriptor),)

    def close(self) -> None:
        os.close(self.descriptor)


def _inherit(duplicate: Any) -> Memory:
    os.set_inheritable(descriptor := duplicate.detach(), False)
    return Memory(descriptor)
