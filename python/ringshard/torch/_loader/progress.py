"""How far an epoch has got. It outlives the epoch's iterator, and is what a `state_dict` holds."""

import sys
import zlib
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from ... import _native
from ..._errors import Invalid, Unsupported
from .randomness import States

VERSION = 1
# A digest is of pickles, and another version of any of these may pickle a batch otherwise.
_DIGEST_KIND = f"{_native.VERSION} {torch.__version__} {np.__version__} {sys.version_info[1]}"


class Mark(NamedTuple):
    """A place between two of one worker's batches, from which another process can go on."""

    # The random states there. Nothing means that they are as the worker's seed leaves them.
    states: States | None = None
    # The same at the start of the epoch. An iterable dataset is replayed from there.
    origin: States | None = None
    # The batches since, and for an iterable dataset their digest, if it is known.
    batches: int = 0
    digest: int | None = 0

    def in_next_epoch(self) -> "Mark":
        return Mark(self.states, self.states)


def index_check(index: object) -> int | None:
    """A checksum of a batch's indices, if they are whole numbers."""
    try:
        return zlib.crc32(np.asarray(index, "<i8").tobytes())
    except (TypeError, ValueError, OverflowError):
        return None


@dataclass
class Progress:
    num_workers: int
    is_running: bool = False
    # The global random states at the start of the epoch, and then those of the loader's own generators.
    origin: States = ()
    base_seed: int | None = None
    shared_seed: int | None = None
    # How many batches of indices the sampler has given, and the last of them.
    drawn: int = 0
    last_index: Any = None
    # Whether it has been asked for one more, and had none. It may have drawn random numbers then.
    is_exhausted: bool = False
    yielded: int = 0
    # The worker of each batch that has been drawn and not yielded, by its number.
    pending: dict[int, int] = field(default_factory=dict)
    # The worker whose turn is next.
    turn: int = 0
    # Each worker's mark after the last of its batches that was yielded.
    marks: list[Mark] = field(default_factory=list)
    # Only a loaded one has these: the states as in `origin` when it was saved, and the check of the last
    # indices.
    present: States = ()
    check: int | None = None

    def saved(self, present: States) -> dict[str, Any]:
        """As plain values, which both JSON and `torch.load` take."""
        marks = [[_hex(mark.states), _hex(mark.origin), mark.batches, mark.digest] for mark in self.marks]
        return {name: getattr(self, name) for name in _PLAIN} | {
            "version": VERSION,
            "origin": _hex(self.origin),
            "present": _hex(self.present or present),
            "check": self.check if self.last_index is None else index_check(self.last_index),
            "pending": [list(entry) for entry in self.pending.items()],
            "marks": marks,
            "digest_kind": _DIGEST_KIND,
        }

    @classmethod
    def loaded(cls, state: dict[str, Any]) -> Self:
        try:
            if state["version"] != VERSION:
                raise Unsupported(
                    f"this loader's state has format version {state['version']!r}, and this program reads "
                    f"version {VERSION}\n  upgrade ringshard"
                )
            has_digests = state["digest_kind"] == _DIGEST_KIND
            marks = [
                Mark(_bytes(states), _bytes(origin), batches, digest if has_digests else None)
                for states, origin, batches, digest in state["marks"]
            ]
            return cls(
                **{name: state[name] for name in _PLAIN},
                origin=_bytes(state["origin"]) or (),
                present=_bytes(state["present"]) or (),
                check=state["check"],
                pending=dict(state["pending"]),
                marks=marks,
            )
        except (KeyError, TypeError, ValueError) as error:
            if isinstance(error, Unsupported):
                raise
            raise Invalid(f"this is not the state of a ringshard DataLoader: {error!r}") from None


_PLAIN = "num_workers", "is_running", "base_seed", "shared_seed", "drawn", "is_exhausted", "yielded", "turn"


def _hex(states: States | None) -> list[str] | None:
    return None if states is None else [state.hex() for state in states]


def _bytes(texts: list[str] | None) -> States | None:
    return None if texts is None else tuple(bytes.fromhex(text) for text in texts)
