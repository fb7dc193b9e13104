"""The exceptions. A refusal by the operating system is a plain `OSError`."""

import queue
from dataclasses import dataclass


@dataclass(frozen=True)
class Peer:
    """A process at the other end. `state` is `running`, `sleeping`, `stopped`, `dead` or the like."""

    role: str
    pid: int
    name: str
    state: str
    rank: int | None


class Error(RuntimeError):
    """The base of ringshard's own exceptions. `peer` is the process to blame, if one is known."""

    peer: Peer | None = None
    may_be_served: bool | None = None
    """From a service's `call`: whether a server had taken the request. If not, it is safe to ask again."""


class Empty(Error, queue.Empty):
    """No message is waiting."""


class Full(Error, queue.Full):
    """There is no room."""


class TimedOut(Error, TimeoutError):
    """A wait outlasted its timeout. The message names whoever held it up."""


class Closed(Error, EOFError):
    """Nobody is left at the other end, and all that was sent has been received."""


class PeerDied(Error, ConnectionError):
    """A peer ended without closing. A channel stays usable, and a group can regroup."""


class PeerLeft(Error, ConnectionError):
    """A rank that the call needs has closed, or has given up after a failed call."""


class Invalid(Error, ValueError):
    """An argument is not acceptable, a message cannot fit in its ring, or the handle is closed."""


class WrongType(Error, TypeError):
    """The next message is not of a type that was expected. It stays where it is."""


class Mismatch(Error, ValueError):
    """The name exists with other options or message fields, or a group's ranks disagree."""


class Unsupported(Error):
    """A file has a format version that this release does not know."""


class Busy(Error):
    """Every place for this role is taken."""


class Corrupt(Error):
    """A file or a message is damaged, or is not ringshard's."""


for _class in (Peer, Error, *Error.__subclasses__()):
    _class.__module__ = "ringshard"
