"""The process group: each of PyTorch's calls, in terms of those in `_hosts`."""

import functools
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor

from .._errors import Invalid
from .._queue import Queue
from ._hosts import Host, Hosts, explained, meet
from ._mail import Letter, Mail
from ._tensors import NOTHING, as_bytes, check, fill, flat, from_bytes, in_place, is_flat
from ._work import DONE, Distant, Done, Runner, seconds

_Op = dist.ReduceOp.RedOpType
_OPS = {_Op.SUM: "sum", _Op.AVG: "mean", _Op.MIN: "min", _Op.MAX: "max", _Op.PRODUCT: "product"}
_OP_VALUES = {op.value: name for op, name in _OPS.items()}
_BITWISE = {_Op.BAND: torch.bitwise_and, _Op.BOR: torch.bitwise_or, _Op.BXOR: torch.bitwise_xor}
_FLOATS = {torch.float32, torch.float64, torch.float16, torch.bfloat16}
_NUMBERS = _FLOATS | {getattr(torch, f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)}


def _op(opts: Any) -> Any:
    """Callers give options, a `ReduceOp` or nothing."""
    op = getattr(opts, "reduceOp", opts)
    return _Op.SUM if op is None else getattr(op, "op", op)


def _one(tensors: Sequence[Any]) -> Any:
    if len(tensors) != 1:
        raise Invalid(f"a rank gives one tensor to each call, not {len(tensors)}")
    return tensors[0]


class ProcessGroup(dist.ProcessGroup):
    """A call with `async_op=True` runs on a thread of the group's. All others run on the caller's."""

    @classmethod
    def join(cls, options: Any, _backend_options: object) -> Self:
        rank, size, timeout = options.group_rank, options.group_size, options.timeout
        group = cls(rank, size)
        group._rank, group._size, group._name, group._description = rank, size, str(options.group_id), ""
        inbox: Queue[Letter] = Queue()
        global_rank = (options.global_ranks_in_group or range(size))[rank]
        store, members = meet(options.store, rank, size, global_rank, inbox._identity()[1])
        group._here = Host(rank, members, timeout)
        group._all = (
            group._here if len(group._here.ranks) == size else Hosts(rank, group._here, store, timeout)
        )
        group._mail, group._runner = Mail(inbox, group._here, timeout), Runner()
        return group

    _rank: int
    _size: int
    _name: str
    _description: str
    _here: Host
    _all: Host | Hosts
    _mail: Mail
    _runner: Runner

    def getBackendName(self) -> str:
        return "ringshard"

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    @property
    def _device_types(self) -> list[torch.device]:
        # While it sets a group up, PyTorch takes a device for a sign of a backend in C++.
        return [torch.device("cpu")] if self in dist.distributed_c10d._world.pg_map else []

    supports_coalescing = supports_splitting = False

    def _get_backend(self, device: torch.device) -> Self:
        if torch.device(device).type != "cpu":
            raise RuntimeError(f'the backend "ringshard" takes CPU tensors, and none on {device}')
        return self

    def set_timeout(self, timeout: timedelta) -> None:
        self._mail.timeout = timeout
        self._all.set_timeout(timeout)

    def shutdown(self) -> None:
        self._runner.stop()
        self.abort()

    def abort(self) -> None:
        self._all.close()
        self._mail.close()

    def _run(self, opts: Any, result: list[Tensor], call: Callable[[], None]) -> Done:
        is_async = getattr(opts, "asyncOp", False)
        return self._runner.run(is_async, result, lambda: explained(self._all, call))

    def _reduce(self, root: int | None, tensor: Tensor, op: Any) -> None:
        if tensor.layout is torch.strided and tensor.dtype in _NUMBERS and (name := _OPS.get(op)):
            return in_place(tensor, lambda values: self._all.reduce(root, values, name))
        if tensor.is_sparse and op in (_Op.SUM, _Op.AVG) and root is None:
            self._reduce_sparse(tensor, op)
        elif tensor.layout is not torch.strided:
            raise Invalid("a sparse tensor can be all-reduced in the COO layout, by SUM or AVG")
        elif tensor.dtype is torch.bool and op in _OPS and op != _Op.AVG:
            logical = _Op.MAX if op in (_Op.SUM, _Op.MAX) else _Op.MIN
            self._reduce(root, tensor.view(torch.uint8), logical)
        elif tensor.is_complex() and op in (_Op.SUM, _Op.AVG):
            in_place(tensor, lambda values: self._reduce(root, torch.view_as_real(values), op))
        elif op in _BITWISE and not (tensor.is_floating_point() or tensor.is_complex()):
            everyone = tensor.new_empty((self._size, *tensor.shape))
            self._all.gather(root, flat(tensor), everyone)
            if root in (None, self._rank):
                tensor.copy_(functools.reduce(_BITWISE[op], everyone.unbind()))
        else:
            raise Invalid(f"a tensor of {tensor.dtype} cannot be reduced by {op}")

    def _reduce_sparse(self, tensor: Tensor, op: Any) -> None:
        own = tensor.detach().coalesce()
        indices, values = (
            from_bytes(torch.cat(list(self._all.exchange([part] * self._size))), part.dtype)
            for part in (own.indices().t(), own.values())
        )
        indices = indices.view(-1, own.sparse_dim()).t()
        values = values.view(indices.shape[1], *own.values().shape[1:])
        total = torch.sparse_coo_tensor(indices, values, own.shape, check_invariants=True).coalesce()
        with torch.no_grad():
            tensor.copy_(total / self._size if op == _Op.AVG else total)

    def _gather(self, root: int | None, input: Tensor, output: Tensor) -> None:
        if root in (None, self._rank) and (output.dtype, output.numel()) != (
            input.dtype,
            input.numel() * self._size,
        ):
            raise Invalid(
                f"the output must hold {input.numel()} {input.dtype} from each of {self._size} ranks"
            )
        in_place(output, lambda values: self._all.gather(root, flat(input), values))

    def _reduce_scatter(self, input: Tensor, output: Tensor, op: Any) -> None:
        if (input.dtype, input.numel()) != (output.dtype, output.numel() * self._size):
            raise Invalid(
                f"the input must hold {output.numel()} {output.dtype} for each of {self._size} ranks"
            )
        if input.dtype in _NUMBERS and op in _OPS and self._all is self._here:
            return in_place(output, lambda values: self._here.reduce_scatter(flat(input), values, _OPS[op]))
        total = input.detach().clone(memory_format=torch.contiguous_format)
        self._reduce(None, total, op)
        output.detach().copy_(total.view(self._size, *output.shape)[self._rank])

    def _exchange(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor | None]) -> None:
        if len(inputs) != self._size or len(outputs) != self._size:
            raise Invalid(f"a list needs a tensor for each of {self._size} ranks")
        for source, (output, data) in enumerate(zip(outputs, self._all.exchange(inputs), strict=True)):
            if output is not None:
                fill(output, data, source)

    def _barrier(self, timeout: timedelta | None, times: int) -> None:
        self._all.set_timeout(timeout if timeout and seconds(timeout) else self._mail.timeout)
        try:
            for _ in range(times):
                self._all.barrier()
        finally:
            self._all.set_timeout(self._mail.timeout)

    def barrier(self, opts: Any = None) -> Done:
        return self._run(opts, [], lambda: self._barrier(getattr(opts, "timeout", None), 1))

    def monitored_barrier(self, timeout: timedelta, wait_all_ranks: bool = False) -> None:
        # Every error names all the ranks that are late. In the second round, those hear of it too.
        self._run(None, [], lambda: self._barrier(timeout, 2))

    def broadcast(self, tensors: list[Tensor], opts: Any) -> Done:
        tensor, root = _one(tensors), opts.rootRank

        def call() -> None:
            if root == self._rank:
                self._all.broadcast(root, flat(tensor))
            else:
                in_place(tensor, lambda values: self._all.broadcast(root, values))

        return self._run(opts, tensors, call)

    def allreduce(self, tensors: list[Tensor] | Tensor, opts: Any = None) -> Done:
        # The usual call takes a short cut, since options and closures are much of a small one's time.
        if (
            type(opts) is dist.AllreduceOptions
            and not opts.asyncOp
            and self._runner.begun == self._runner.ended
        ):
            tensor, name = _one(tensors), _OP_VALUES.get(opts.reduceOp.op.value)
            if name and tensor.dtype in _NUMBERS and is_flat(tensor):
                explained(self._all, self._all.reduce, None, tensor, name)
                return DONE
        return self.allreduce_coalesced(tensors, opts)

    def allreduce_coalesced(self, tensors: list[Tensor] | Tensor, opts: Any = None) -> Done:
        tensors, op = [tensors] if isinstance(tensors, Tensor) else tensors, _op(opts)

        def call() -> None:
            for tensor in tensors:
                self._reduce(None, tensor, op)

        return self._run(opts, tensors, call)

    def reduce(self, tensors: list[Tensor], opts: Any) -> Done:
        tensor, root, op = _one(tensors), opts.rootRank, _op(opts)
        return self._run(opts, tensors, lambda: self._reduce(root, tensor, op))

    def allgather(self, output_lists: list[list[Tensor]], inputs: list[Tensor], opts: Any = None) -> Done:
        outputs, input = _one(output_lists), _one(inputs)

        def call() -> None:
            if len(outputs) != self._size or any(output.nbytes != input.nbytes for output in outputs):
                return self._exchange([input] * self._size, outputs)
            everyone = input.new_empty((self._size, input.numel()))
            self._gather(None, input, everyone)
            for source, output in enumerate(outputs):
                fill(output, as_bytes(everyone[source]), source)

        return self._run(opts, outputs, call)

    def allgather_coalesced(
        self, output_lists: list[list[Tensor]], inputs: list[Tensor], opts: Any = None
    ) -> Done:
        def call() -> None:
            for index, input in enumerate(inputs):
                self._exchange([input] * self._size, [outputs[index] for outputs in output_lists])

        return self._run(opts, [output for outputs in output_lists for output in outputs], call)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Done:
        return self.all_gather_single_coalesced([output], [input], opts)

    def all_gather_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> Done:
        def call() -> None:
            for output, input in zip(outputs, inputs, strict=True):
                self._gather(None, input, output)

        return self._run(opts, outputs, call)

    def gather(self, output_lists: list[list[Tensor]], inputs: list[Tensor], opts: Any) -> Done:
        input, is_root = _one(inputs), opts.rootRank == self._rank
        parts = [input if rank == opts.rootRank else NOTHING for rank in range(self._size)]
        outputs = _one(output_lists) if is_root else []
        return self._run(
            opts, outputs, lambda: self._exchange(parts, outputs if is_root else [None] * self._size)
        )

    def gather_single(self, output: Tensor | None, input: Tensor, opts: Any) -> Done:
        root = opts.rootRank
        target = output if output is not None and root == self._rank else input.new_empty(0)
        return self._run(opts, [target], lambda: self._gather(root, input, target))

    def scatter(self, outputs: list[Tensor], input_lists: list[list[Tensor]], opts: Any) -> Done:
        parts = _one(input_lists) if opts.rootRank == self._rank else [NOTHING] * self._size
        targets = [_one(outputs) if rank == opts.rootRank else None for rank in range(self._size)]
        return self._run(opts, outputs, lambda: self._exchange(parts, targets))

    def reduce_scatter(
        self, outputs: list[Tensor], input_lists: list[list[Tensor]], opts: Any = None
    ) -> Done:
        output, inputs, op = _one(outputs), _one(input_lists), _op(opts)

        def call() -> None:
            total, sizes = (
                torch.cat([input.detach().flatten() for input in inputs]),
                [one.numel() for one in inputs],
            )
            if len(set(sizes)) == 1:
                return self._reduce_scatter(total, output, op)
            self._reduce(None, total, op)
            fill(output, as_bytes(total.split(sizes)[self._rank]), self._rank)

        return self._run(opts, outputs, call)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Done:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> Done:
        op = _op(opts)

        def call() -> None:
            for output, input in zip(outputs, inputs, strict=True):
                self._reduce_scatter(input, output, op)

        return self._run(opts, outputs, call)

    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> Done:
        return self._run(opts, outputs, lambda: self._exchange(inputs, outputs))

    def all_to_all_single(
        self, output: Tensor, input: Tensor, output_sizes: list[int], input_sizes: list[int], opts: Any = None
    ) -> Done:
        def parts(tensor: Tensor, sizes: list[int]) -> Sequence[Tensor]:
            if not sizes and len(tensor) % self._size:
                raise Invalid(f"{len(tensor)} rows cannot be cut into {self._size} equal parts")
            return list(tensor.detach().split(sizes or [len(tensor) // self._size] * self._size))

        inputs, outputs = parts(input, input_sizes), parts(output, output_sizes)
        return self._run(opts, [output], lambda: self._exchange(inputs, outputs))

    # The names that C++ callers use in PyTorch 2.13.
    _allgather_base, _reduce_scatter_base = all_gather_single, reduce_scatter_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def _is_distant(self, rank: int) -> bool:
        if rank not in range(self._size):
            raise Invalid(f"there is no rank {rank} among {self._size}")
        return rank not in self._here.ranks

    def send(self, tensors: list[Tensor], dst: int, tag: int = 0) -> Done:
        tensor = _one(tensors)
        if self._is_distant(dst) and isinstance(self._all, Hosts):
            return Distant(tensors, self._all.post("send", as_bytes(tensor), dst, tag))
        return self._mail.send(tensor, dst, tag)

    def recv(self, tensors: list[Tensor], src: int, tag: int = 0) -> Done:
        tensor = _one(tensors)
        if self._is_distant(src) and isinstance(self._all, Hosts):
            check(tensor)
            data = torch.empty(tensor.nbytes, dtype=torch.uint8)
            wait = self._all.post("recv", data, src, tag)

            def finish(timeout: timedelta | None) -> None:
                wait(timeout)
                fill(tensor, data, src)

            return Distant(tensors, finish)
        return self._mail.receive(tensor, src, tag)

    def recv_anysource(self, tensors: list[Tensor], tag: int = 0) -> Done:
        if isinstance(self._all, Hosts):
            raise Invalid("in a group that spans hosts, recv needs its src")
        return self._mail.receive(_one(tensors), None, tag)

    recvAnysource = recv_anysource
