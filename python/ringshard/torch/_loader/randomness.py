"""The global random states of Python, NumPy and PyTorch, as bytes that hold no code."""

import ctypes
import gc
import itertools
import json
import random
import struct
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

States = tuple[bytes, ...]
# A Mersenne Twister's words and position, whether a normal deviate is cached, and that.
_TWISTER = struct.Struct("<625I?d")
_TWISTER_BYTES = 625 * 4
_GENERATORS = (
    random.Random,
    np.random.RandomState,
    np.random.Generator,
    np.random.BitGenerator,
    torch.Generator,
)
_MOST_OBJECTS = 5000


def _pack_python(state: tuple[Any, ...]) -> bytes:
    return _TWISTER.pack(*state[1], state[2] is not None, state[2] or 0.0)


def _numpy() -> bytes:
    state: Any = np.random.get_state(legacy=False)
    if state["bit_generator"] != "MT19937":
        return b"json" + json.dumps(state, default=np.ndarray.tolist).encode()
    rest = struct.pack("<I?d", state["state"]["pos"], state["has_gauss"], state["gauss"])
    return b"twis" + bytes(state["state"]["key"].tobytes()) + rest


def of_generator(generator: Any) -> bytes:
    return bytes(generator.get_state().numpy().tobytes())


def set_generator(generator: Any, state: bytes) -> None:
    generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))


def capture() -> States:
    return _pack_python(random.getstate()), _numpy(), of_generator(torch.default_generator)


def restore(states: States) -> None:
    *words, has_normal, normal = _TWISTER.unpack(states[0])
    random.setstate((3, tuple(words), normal if has_normal else None))
    if states[1].startswith(b"json"):
        np.random.set_state(json.loads(states[1][4:]))
    else:
        *key, position, has_normal, normal = _TWISTER.unpack(states[1][4:])
        np.random.set_state(("MT19937", np.array(key, np.uint32), position, has_normal, normal))
    set_generator(torch.default_generator, states[2])


@contextmanager
def preserved() -> Iterator[None]:
    states = capture()
    try:
        yield
    finally:
        restore(states)


class Watcher:
    """Says which states have changed, in a fraction of the time that it takes to capture them."""

    def __init__(self) -> None:
        self._python: object = None
        self._numpy: bytes | None = None
        self._torch = b""

    def changes(self) -> tuple[bytes | None, ...]:
        python, of_torch = random.getstate(), of_generator(torch.default_generator)
        changes = (
            None if python == self._python else _pack_python(python),
            self._numpy_change(),
            None if of_torch == self._torch else of_torch,
        )
        self._python, self._torch = python, of_torch
        return changes

    def _numpy_change(self) -> bytes | None:
        bits, words = np.random.get_bit_generator(), None  # type: ignore[attr-defined, unused-ignore]
        if type(bits) is np.random.MT19937:
            words = ctypes.string_at(bits.ctypes.state_address, _TWISTER_BYTES)
            if words == self._numpy:
                return None
        state = _numpy()
        # A cached deviate is used up with no change to the words.
        self._numpy = None if state[-9] else words
        return state


def _parts(value: object) -> list[Any]:
    if isinstance(value, FunctionType):
        names = value.__code__.co_names
        return [*(value.__closure__ or ()), *(value.__globals__.get(name) for name in names)]
    if isinstance(value, type):
        return [*vars(value).values(), *value.__bases__]
    if isinstance(value, list | tuple | set | dict):
        return list(itertools.islice(value.values() if isinstance(value, dict) else value, 64))
    return [] if isinstance(value, ModuleType) else gc.get_referents(value)


def has_own_generator(*roots: object) -> bool:
    """Whether a generator other than the global ones is near these objects, or in a global that their code
    names."""
    shared = vars(random)["_inst"], np.random.mtrand._rand, torch.default_generator
    seen, waiting = {id(one): one for one in shared}, deque(roots)
    while waiting and len(seen) < _MOST_OBJECTS:
        if id(value := waiting.popleft()) not in seen:
            seen[id(value)] = value
            if issubclass(type(value), _GENERATORS):
                return True
            waiting.extend(_parts(value))
    return False
