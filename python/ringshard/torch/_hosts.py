"""The few collectives of which the backend makes all others: on one host, and across several.

They take flat tensors, and number the ranks as the process group does.
"""

import json
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .. import _native
from .._errors import Error, Invalid, Peer, PeerDied, PeerLeft, TimedOut
from ._tensors import NOTHING, as_bytes, element, from_bytes, join

# A Gloo tag of our own, for finding out who has gone.
_PROBE_TAG = 0x7253_0000
# A dying rank's sockets close one by one, so the probe may find nobody at first. These add up to 2 s.
_PROBE_PAUSES_S = [0.001 * 2**power for power in range(11)]
_LAST_WORD_PATIENCE = timedelta(milliseconds=300)


class Member(NamedTuple):
    """What each rank tells the others through the store."""

    host: str
    global_rank: int
    pid: int
    # Random, so that no other job's group has the same name.
    nonce: str


def _agree_on_name(store: Any, rank: int, size: int, timeout: timedelta) -> str:
    """A random name for this group, which rank 0 tells the others.

    The store outlives a group that is destroyed, and a job that torchrun restarts. So any key may be stale,
    and a rank takes only the answer to a random question of its own.
    """
    own = os.urandom(8).hex()
    if rank:
        store.set(f"question/{rank}", own)
        return str(store.get(f"answer/{own}").decode())
    deadline, pause = time.monotonic() + timeout.total_seconds(), 1e-4
    answered: set[str] = set()
    late = list(range(1, size))
    while late := [other for other in late if not store.check([f"{own}/card/{other}"])]:
        if time.monotonic() > deadline:
            raise TimedOut(f"timed out after {timeout} waiting for the group's ranks {late} to join")
        asking = [other for other in late if store.check([f"question/{other}"])]
        for question in {store.get(f"question/{other}").decode() for other in asking} - answered:
            store.set(f"answer/{question}", own)
            answered.add(question)
            pause = 1e-4
        time.sleep(pause := min(2 * pause, 0.02))
    return own


def meet(store: Any, rank: int, size: int, global_rank: int, timeout: timedelta) -> tuple[Any, list[Member]]:
    """Returns a store for this group alone, and every rank's card."""
    store = dist.PrefixStore("ringshard", store)
    store = dist.PrefixStore(_agree_on_name(store, rank, size, timeout), store)
    # Ranks share a host if they share the kernel, the user and the segment folder.
    (path := _native.segment_dir(None)).mkdir(0o700, parents=True, exist_ok=True)
    folder, boot = path.stat(), Path("/proc/sys/kernel/random/boot_id").read_text()
    host = f"{boot.strip()} {os.geteuid()} {folder.st_dev} {folder.st_ino}"
    store.set(f"card/{rank}", json.dumps(Member(host, global_rank, os.getpid(), os.urandom(8).hex())))
    return store, [Member(*json.loads(store.get(f"card/{other}"))) for other in range(size)]


class Host:
    """The ranks on this host."""

    def __init__(self, rank: int, members: list[Member], timeout: timedelta) -> None:
        self.ranks = [other for other, member in enumerate(members) if member.host == members[rank].host]
        self.index, self.members = self.ranks.index(rank), members
        place = f"torch.{members[self.ranks[0]].pid}.{members[self.ranks[0]].nonce}", len(self.ranks)
        self.group = _native.Group(
            place, self.index, str(members[rank].global_rank), None, timeout.total_seconds(), "adaptive"
        )
        self.liveness_probe = self.group.liveness_probe()

    def explain(self, error: RuntimeError) -> RuntimeError:
        """The same error, with the rank that the job knows the culprit by."""
        if not isinstance(error, Error) or error.peer is None or error.peer.rank is None:
            return error
        rank = self.members[self.ranks[error.peer.rank]].global_rank
        # PyTorch's groups cannot regroup.
        text = str(error).replace(error.peer.role, f"rank {rank}").removesuffix("\n  regroup to go on")
        if isinstance(error, TimedOut):
            text += "\n  if that rank is only slow, give a longer timeout to init_process_group"
        renamed = type(error)(text)
        renamed.peer = replace(error.peer, role=f"rank {rank}", rank=rank)
        return renamed

    def set_timeout(self, timeout: timedelta) -> None:
        self.group.set_timeout(timeout.total_seconds())

    def barrier(self) -> None:
        self.group.barrier()

    def broadcast(self, root: int, tensor: Tensor) -> None:
        self.group.broadcast(root, tensor, element(tensor.dtype))

    def reduce(self, root: int | None, tensor: Tensor, op: str) -> None:
        self.group.reduce(root, tensor, element(tensor.dtype), op)

    def reduce_scatter(self, input: Tensor, output: Tensor, op: str) -> None:
        self.group.reduce_scatter(input, output, element(input.dtype), op)

    def gather(self, root: int | None, input: Tensor, output: Tensor) -> None:
        self.group.gather(root, input, output, element(input.dtype))

    def exchange(self, parts: Sequence[Tensor]) -> Sequence[Tensor]:
        """Gives each rank its part, and returns the bytes that came from each."""
        data, counts = self.group.all_to_all_uneven(join(parts), [part.nbytes for part in parts], "bytes")
        return list(torch.from_numpy(data).split(counts))

    def close(self) -> None:
        self.group.close()
        self.liveness_probe.close()


class Hosts:
    """Ringshard inside each host, and Gloo between them. The first rank of a host speaks for it if it can."""

    def __init__(self, rank: int, here: Host, store: Any, timeout: timedelta) -> None:
        self.rank, self.here, self.store, members = rank, here, store, here.members
        self.size, firsts = (
            len(members),
            {member.host: other for other, member in reversed(list(enumerate(members)))},
        )
        self.leaders = sorted(firsts.values())
        self.host_of = [self.leaders.index(firsts[member.host]) for member in members]
        self.everyone: Any = dist.ProcessGroupGloo(dist.PrefixStore("all", store), rank, self.size, timeout)
        self.between: Any = None
        if here.index == 0:
            place = dist.PrefixStore("leaders", store), self.host_of[rank], len(self.leaders)
            self.between = dist.ProcessGroupGloo(*place, timeout)

    def explain(self, error: RuntimeError) -> RuntimeError:
        """Names the rank that is to blame, on every host."""
        error = self.here.explain(error)
        if isinstance(error, Error) and not isinstance(error, PeerDied | PeerLeft):
            return error
        if "Timed out" in str(error):
            error = TimedOut(f"timed out waiting for another host: {error}")
        elif not isinstance(error, PeerDied):
            error = self._find_culprit() or error
        # Whoever waits for this rank must stop too, and learn why.
        self.close(error.peer.rank if isinstance(error, PeerDied) and error.peer else None)
        return error

    def _gone(self) -> Iterator[int]:
        """Gloo's errors have only an address, but it refuses at once to listen to a rank that has gone."""
        for rank in range(self.size if self.everyone else 0):
            try:
                if rank in self.here.ranks:
                    self.here.liveness_probe.check(self.here.ranks.index(rank))
                else:
                    self.everyone.recv([torch.empty(1)], rank, _PROBE_TAG)
            except RuntimeError:
                yield rank

    def _wait_for_gone(self) -> list[int]:
        for pause in _PROBE_PAUSES_S:
            if (gone := list(self._gone())) or self.everyone is None:
                return gone
            time.sleep(pause)
        return list(self._gone())

    def _find_culprit(self) -> Error | None:
        """A rank that leaves says so in the store, and whose death made it. A silent one has died."""
        members, gone = self.here.members, self._wait_for_gone()
        dead = []
        for rank in gone:
            try:
                self.store.wait([f"left/{rank}"], _LAST_WORD_PATIENCE)
                dead += json.loads(self.store.get(f"left/{rank}"))
            except RuntimeError:
                dead.append(members[rank].global_rank)
        if not gone:
            return None
        member = next((one for one in members if one.global_rank in dead), members[gone[0]])
        role, has_died = f"rank {member.global_rank}", bool(dead)
        verb = "died" if has_died else "has left, or has given up after a failed call"
        error = (PeerDied if has_died else PeerLeft)(f"{role} (pid {member.pid}) {verb}")
        error.peer = Peer(role, member.pid, "", "dead" if has_died else "alive", member.global_rank)
        return error

    def _check_open(self) -> None:
        if self.everyone is None:
            raise Error("this process group is closed, or has failed")

    def _gloo(self, group: Any, call: Callable[[Any], Any]) -> None:
        self._check_open()
        if group is not None:
            call(group).wait()

    def post(self, verb: str, data: Tensor, rank: int, tag: int) -> Callable[[timedelta | None], None]:
        """Starts Gloo's `send` or `recv`, and returns the wait for it."""
        self._check_open()
        work = explained(self, getattr(self.everyone, verb), [data], rank, tag)
        return lambda timeout: explained(self, work.wait, timeout or timedelta(0))

    def set_timeout(self, timeout: timedelta) -> None:
        if self.everyone is not None:
            self.here.set_timeout(timeout)
        for gloo in filter(None, [self.everyone, self.between]):
            (getattr(gloo, "set_timeout", None) or gloo._set_default_timeout)(timeout)

    def barrier(self) -> None:
        self.here.barrier()
        self._gloo(self.between, lambda gloo: gloo.barrier())
        self.here.barrier()

    def broadcast(self, root: int, tensor: Tensor) -> None:
        is_here = root in self.here.ranks
        if is_here:
            self.here.broadcast(self.here.ranks.index(root), tensor)
        self._gloo(self.between, lambda gloo: gloo.broadcast(as_bytes(tensor), self.host_of[root]))
        if not is_here:
            self.here.broadcast(0, tensor)

    def reduce(self, root: int | None, tensor: Tensor, op: str) -> None:
        if tensor.dtype is torch.uint64 and op not in ("sum", "product"):
            raise Invalid("between hosts, uint64 can only be summed and multiplied")
        # Gloo lacks the mean and some integers, and rounds half floats at every step.
        is_wide = tensor.dtype in (torch.float32, torch.float64, torch.int64)
        wide = tensor.dtype if is_wide else torch.float32 if tensor.is_floating_point() else torch.int64
        total, by = tensor.detach().to(wide, copy=root is not None), "sum" if op == "mean" else op
        self.here.reduce(0, total, by)
        self._gloo(self.between, lambda gloo: gloo.allreduce(total, getattr(dist.ReduceOp, by.upper())))
        self.here.broadcast(0, total)
        if op == "mean":
            total.div_(self.size, rounding_mode=None if total.is_floating_point() else "trunc")
        if root in (None, self.rank) and total.data_ptr() != tensor.data_ptr():
            tensor.detach().copy_(total)

    def gather(self, root: int | None, input: Tensor, output: Tensor) -> None:
        parts = self.exchange([input if root in (None, rank) else NOTHING for rank in range(self.size)])
        if root in (None, self.rank):
            output.detach().copy_(from_bytes(torch.cat(list(parts)), output.dtype).view(output.shape))

    def exchange(self, parts: Sequence[Tensor]) -> Sequence[Tensor]:
        near = dict(
            zip(self.here.ranks, self.here.exchange([parts[rank] for rank in self.here.ranks]), strict=True)
        )
        far = [NOTHING if rank in near else part for rank, part in enumerate(parts)]
        sent, coming = [part.nbytes for part in far], torch.empty(self.size, dtype=torch.int64)
        self._gloo(self.everyone, lambda gloo: gloo.alltoall_base(coming, torch.tensor(sent), [], []))
        data = torch.empty(int(coming.sum()), dtype=torch.uint8)
        self._gloo(self.everyone, lambda gloo: gloo.alltoall_base(data, join(far), coming.tolist(), sent))
        return [near.get(rank, part) for rank, part in enumerate(data.split(coming.tolist()))]

    def close(self, dead: int | None = None) -> None:
        # The store may have gone with its rank.
        with suppress(RuntimeError):
            if self.everyone is not None:
                self.store.set(f"left/{self.rank}", json.dumps([] if dead is None else [dead]))
        self.here.close()
        self.everyone = self.between = None


def explained(hosts: Host | Hosts, call: Callable[..., Any], *arguments: object) -> Any:
    """Makes a call whose error names the rank to blame."""
    try:
        return call(*arguments)
    except RuntimeError as error:
        raise hosts.explain(error) from None
