"""Channels of bytes and arrays, opened by name. Their other end may be a Rust program.

    with Queue("frames").sender() as sender:
        sender.send(np.zeros((480, 640), np.uint8))

    with Queue("frames").receiver() as receiver:
        frame = receiver.recv()

Every `timeout` is in seconds. `None` waits without end, and 0 raises `Empty` or `Full` instead of waiting.
Threads may share an end, and take turns. In a child process it attaches again by name.
"""

import asyncio
import os
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, ClassVar, Literal, Self, TypeVar

from numpy.typing import DTypeLike

from . import _dtypes, _exit, _native  # noqa: F401
from ._asyncio import Watch, retry
from ._dtypes import Headed, Opaque
from ._errors import Closed, Full, TimedOut
from ._native import Caller, Claim, Task

__all__ = [
    "Broadcast",
    "Caller",
    "Claim",
    "Client",
    "Headed",
    "Opaque",
    "Queue",
    "Receiver",
    "Sender",
    "Server",
    "Service",
    "Task",
    "WorkQueue",
    "WorkReceiver",
]

_T = TypeVar("_T")
# Bytes, any other buffer, an array, an object with `__dlpack__`, or a header and its items.
_Message = Any


@dataclass(frozen=True)
class _Channel:
    name: str
    """1 to 200 bytes, with no slash and no dot at its start."""
    _: KW_ONLY
    capacity: int | None = None
    """The bytes in each ring, which bound a message. The default is the first sender's choice, or 1 MiB."""
    types: Mapping[int, DTypeLike | Headed] = field(default_factory=dict, hash=False)
    """A structured dtype for each `type_id` of a Rust message. Such messages are vectors of that dtype."""
    unknown: Literal["raise", "skip", "bytes", "learn"] = "raise"
    """For a message of any other type: raise `WrongType` and leave it, drop it, give it as `Opaque` bytes,
    or read its dtype from the channel. A work queue's receiver leaves what it skips to the others."""
    type_aligns: Mapping[int, int] = field(default_factory=dict, hash=False)
    """For those of `types` that Rust declares with `#[repr(align(N))]`, that `N`."""
    align: int | None = None
    """Aligns each message that is sent to a power of two up to 64. The default is 8."""
    wait: Literal["adaptive", "spin"] = "adaptive"
    """`"spin"` never gives up the core while it waits."""
    stamps: Literal["off", "sampled", "all"] = "sampled"
    """Which messages a sender stamps with their time, for latencies and recordings."""
    keep_open: bool = False
    """When nobody is left at the other end, wait for a newcomer instead of raising `Closed`."""
    attach_timeout: float | None = None
    """If every place for a role is taken, wait this long for one, and then raise `TimedOut`."""
    group_access: bool = False
    """Let the file's group use a new channel too."""
    dir: str | os.PathLike[str] | None = None
    """The default is `$RINGSHARD_DIR`, or else the user's own folder in `/dev/shm`."""

    _KIND: ClassVar[str]

    def _options(self, **more: object) -> _native.Options:
        types = [
            _dtypes.message_type(type_id, dtype, self.type_aligns.get(type_id, 1))
            for type_id, dtype in self.types.items()
        ]
        defaults = dict.fromkeys(["max_senders", "max_receivers"]) | dict.fromkeys(
            ["lossy", "lossy_only", "from_latest", "at_most_once"], False
        )
        own = {"kind": self._KIND, "dir": _native.segment_dir(self.dir), "types": types, "learned": {}}
        return _native.Options(defaults | vars(self) | own | more)


class _End:
    _channel: _Channel
    _more: dict[str, object]
    close: Callable[[], None]

    @classmethod
    def _open(cls, channel: _Channel, more: dict[str, object] | None = None) -> Self:
        # A process that unpickles it may have another environment, as a fork server's children do.
        more = {"dir": _native.segment_dir(channel.dir)} | (more or {})
        end = cls(channel._options(**more))  # type: ignore[call-arg]
        end._channel, end._more = channel, more
        return end

    def __reduce__(self) -> tuple[Any, ...]:
        return self._open, (self._channel, self._more)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {type(self._channel).__name__} {self._channel.name!r}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()


class _Inbound(_End):
    recv: Callable[..., Any]
    fileno: Callable[[], int]
    _watch: Watch

    async def recv_async(self, *, copy: bool = True) -> Any:
        """As `recv`, under asyncio. If it is cancelled, nothing has been received."""
        return await retry(lambda: self.recv(0, copy=copy), self._watch, id(self))

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        try:
            return self.recv()
        except Closed:
            raise StopIteration from None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        try:
            return await self.recv_async()
        except Closed:
            raise StopAsyncIteration from None


class Sender(_native.Sender, _End):
    """Sends on a `Queue`, a `Broadcast` or a `WorkQueue`."""

    async def send_async(self, message: _Message) -> None:
        """As `send`, under asyncio. If it is cancelled, nothing has been sent."""
        await retry(lambda: self.send(message, 0), self._watch_room, id(self))


class Receiver(_native.Receiver, _Inbound):
    """Receives from a `Queue` or a `Broadcast`. `for` and `async for` end when no sender is left."""

    async def recv_batch_async(self, max: int = 65536) -> Any:
        """As `recv_batch`, under asyncio."""
        return await retry(lambda: self.recv_batch(max, 0), self._watch, id(self))


class WorkReceiver(_native.WorkReceiver, _Inbound):
    """Takes each `Task` of a `WorkQueue`. A `for` or `async for` over it ends when no work is left."""


class Client(_native.Client, _Inbound):
    """Sends requests to a `Service`, and receives the replies."""

    _calling: asyncio.Lock | None = None

    async def _send_async(self, send: Callable[[], _T]) -> _T:
        # No object has this id, and the replies have the client's own.
        return await retry(send, self._watch_room, id(self) + 1)

    async def send_async(self, request: _Message, *, expires_in: float | None = None) -> int:
        """As `send`, under asyncio."""
        async with _expiring(expires_in) as left:
            return await self._send_async(lambda: self.send(request, 0, expires_in=left()))

    async def call_async(
        self, request: _Message, *, copy: bool = True, expires_in: float | None = None
    ) -> Any:
        """As `call`, under asyncio. Cancelling withdraws it. Tasks that share a client take turns."""
        self._calling, may_be_served = self._calling or asyncio.Lock(), False
        try:
            async with _expiring(expires_in) as left, self._calling:
                is_answered = False
                try:
                    wanted = await self._send_async(lambda: self._begin_call(request, left()))
                    while not is_answered:
                        reply = await self.recv_async(copy=copy)
                        is_answered = reply[0] == wanted
                finally:
                    may_be_served = self._end_call(is_answered)
        except BaseException as error:
            _native.set_outcome(error, may_be_served)
            raise
        return reply[1]


@asynccontextmanager
async def _expiring(seconds: float | None) -> AsyncIterator[Callable[[], float | None]]:
    """Raises `TimedOut` after that long, and gives a function for the time that is left."""
    try:
        async with asyncio.timeout(seconds) as timeout:
            end = timeout.when()
            yield lambda: None if end is None else end - asyncio.get_running_loop().time()
    except TimeoutError:
        if timeout.expired():
            raise TimedOut(f"the request expired after {seconds} s") from None
        raise


class Server(_native.Server, _Inbound):
    """Receives the requests of a `Service`: `for caller, request in server`."""

    async def reply_async(self, caller: Caller, message: _Message) -> None:
        """As `reply`, under asyncio."""
        while True:
            try:
                return self.reply(caller, message, 0)
            except Full:
                # A lane of replies has no descriptor.
                await asyncio.sleep(0.001)


@dataclass(frozen=True, kw_only=True)
class Queue(_Channel):
    """Many senders and one receiver. It is lossless, and unread messages outlive every peer."""

    max_senders: int | None = None
    _KIND = "queue"

    def sender(self) -> Sender:
        """Attaches a sender."""
        return Sender._open(self)

    def receiver(self) -> Receiver:
        """Attaches the receiver. It goes on from the first message that no earlier one released."""
        return Receiver._open(self)


@dataclass(frozen=True, kw_only=True)
class Broadcast(_Channel):
    """One sender and many receivers. Each gets every message that is sent after it attaches."""

    max_receivers: int | None = None
    lossy_only: bool = False
    """The sender admits only lossy receivers, which cannot hold it up. A receiver with this is lossy."""
    _KIND = "broadcast"

    def sender(self) -> Sender:
        """Attaches the sender. To lose nothing at the start, call its `wait_for_receivers`."""
        return Sender._open(self)

    def receiver(self, *, lossy: bool = False, from_latest: bool = False) -> Receiver:
        """Attaches a receiver. A `lossy` one never holds the sender up, and counts what it has `missed`.

        With `from_latest` it starts with the last message that was sent before it came.
        """
        return Receiver._open(self, {"lossy": lossy, "from_latest": from_latest})

    def catch_up(
        self, recording: str | os.PathLike[str], sequence: int = 0, *, lossy: bool = False
    ) -> Receiver:
        """Attaches a receiver that gets every message from `sequence` on: from the recording, and then live.

        Where the recording has a gap, `recv` raises `Corrupt` once, unless the receiver is `lossy`.
        """
        return Receiver._open(self, {"lossy": lossy, "catch_up": (os.path.abspath(recording), sequence)})


@dataclass(frozen=True, kw_only=True)
class WorkQueue(_Channel):
    """Many senders and many receivers. Each message goes to one, and to another if that one dies."""

    max_senders: int | None = None
    max_receivers: int | None = None
    _KIND = "work-queue"

    def sender(self) -> Sender:
        """Attaches a sender."""
        return Sender._open(self)

    def receiver(self) -> WorkReceiver:
        """Attaches a receiver."""
        return WorkReceiver._open(self)


@dataclass(frozen=True, kw_only=True)
class Service(_Channel):
    """Many clients and one server."""

    max_clients: int | None = None
    at_most_once: bool = False
    """A new server drops the requests that an earlier one took. It holds once any peer asks for it."""
    _KIND = "service"

    def client(self) -> Client:
        """Attaches a client. Its requests wait for the first server."""
        return Client._open(self, {"max_senders": self.max_clients})

    def server(self) -> Server:
        """Attaches the server."""
        return Server._open(self, {"max_senders": self.max_clients})
