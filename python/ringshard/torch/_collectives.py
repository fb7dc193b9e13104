"""A group's collectives as PyTorch's C++ calls them, with lists of tensors and options, in terms of those in
`_hosts`."""

import functools
import os
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._errors import Invalid
from ._hosts import Host, Hosts, meet
from ._mail import Mail
from ._runner import Runner
from ._tensors import NOTHING, as_bytes, fill, flat, from_bytes, in_place
from ._work import Distant, Done, seconds

_Op = dist.ReduceOp.RedOpType
OPS = {_Op.SUM: "sum", _Op.AVG: "mean", _Op.MIN: "min", _Op.MAX: "max", _Op.PRODUCT: "product"}
_BITWISE = {_Op.BAND: torch.bitwise_and, _Op.BOR: torch.bitwise_or, _Op.BXOR: torch.bitwise_xor}
_FLOATS = {torch.float32, torch.float64, torch.float16, torch.bfloat16}
NUMBERS = _FLOATS | {getattr(torch, f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)}


def _one(tensors: Sequence[Any]) -> Any:
    if len(tensors) != 1:
        raise Invalid(f"a rank gives one tensor to each call, not {len(tensors)}")
    return tensors[0]


def _size(tensors: Sequence[Tensor]) -> int:
    return sum([tensor.nbytes if tensor.layout is torch.strided else 0 for tensor in tensors])


class Collectives:
    def __init__(self, store: Any, rank: int, size: int, global_rank: int, timeout: timedelta) -> None:
        self._rank, self._size, self._pid = rank, size, os.getpid()
        store, members = meet(store, rank, size, global_rank, timeout)
        self.here = Host(rank, members, timeout)
        self.all = self.here if len(self.here.ranks) == size else Hosts(rank, self.here, store, timeout)
        self._mail, self.runner = Mail(self.here, timeout), Runner(self.all)

    @property
    def timeout(self) -> timedelta:
        return self._mail.timeout

    def set_timeout(self, timeout: timedelta) -> None:
        self._mail.timeout = timeout
        self.all.set_timeout(timeout)

    def shutdown(self) -> None:
        # A forked child has only a copy.
        if os.getpid() == self._pid:
            self.runner.stop()
            self.abort()

    def abort(self) -> None:
        self._mail.close()
        self.all.close()

    def _run(
        self, opts: Any, result: list[Tensor], call: Callable[[], None], size: int, is_simple: bool = False
    ) -> Done:
        if seconds(timeout := opts.timeout):
            call = functools.partial(self._within, timeout, call)
        # Before 2.8 the options do not say.
        return self.runner.run(getattr(opts, "asyncOp", True), result, call, size, is_simple)

    def _within(self, timeout: timedelta, call: Callable[[], None]) -> None:
        self.all.set_timeout(timeout)
        try:
            call()
        finally:
            self.all.set_timeout(self.timeout)

    def _reduce(self, root: int | None, tensor: Tensor, op: Any) -> None:
        if tensor.layout is torch.strided and tensor.dtype in NUMBERS and (name := OPS.get(op)):
            return in_place(tensor, lambda values: self.all.reduce(root, values, name))
        if tensor.is_sparse and op in (_Op.SUM, _Op.AVG) and root is None:
            self._reduce_sparse(tensor, op)
        elif tensor.layout is not torch.strided:
            raise Invalid("a sparse tensor can be all-reduced in the COO layout, by SUM or AVG")
        elif tensor.dtype is torch.bool and op in OPS and op != _Op.AVG:
            logical = _Op.MAX if op in (_Op.SUM, _Op.MAX) else _Op.MIN
            self._reduce(root, tensor.view(torch.uint8), logical)
        elif tensor.is_complex() and op in (_Op.SUM, _Op.AVG):
            in_place(tensor, lambda values: self._reduce(root, torch.view_as_real(values), op))
        elif op in _BITWISE and not (tensor.is_floating_point() or tensor.is_complex()):
            everyone = tensor.new_empty((self._size, *tensor.shape))
            self.all.gather(root, flat(tensor), everyone)
            if root in (None, self._rank):
                tensor.copy_(functools.reduce(_BITWISE[op], everyone.unbind()))
        else:
            raise Invalid(f"a tensor of {tensor.dtype} cannot be reduced by {op}")

    def _reduce_sparse(self, tensor: Tensor, op: Any) -> None:
        own = tensor.detach().coalesce()
        indices, values = (
            from_bytes(torch.cat(list(self.all.exchange([part] * self._size))), part.dtype)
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
        in_place(output, lambda values: self.all.gather(root, flat(input), values))

    def _reduce_scatter(self, input: Tensor, output: Tensor, op: Any) -> None:
        if (input.dtype, input.numel()) != (output.dtype, output.numel() * self._size):
            raise Invalid(
                f"the input must hold {output.numel()} {output.dtype} for each of {self._size} ranks"
            )
        if input.dtype in NUMBERS and op in OPS and self.all is self.here:
            return in_place(output, lambda values: self.here.reduce_scatter(flat(input), values, OPS[op]))
        total = input.detach().clone(memory_format=torch.contiguous_format)
        self._reduce(None, total, op)
        output.detach().copy_(total.view(self._size, *output.shape)[self._rank])

    def _exchange(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor | None]) -> None:
        if len(inputs) != self._size or len(outputs) != self._size:
            raise Invalid(f"a list needs a tensor for each of {self._size} ranks")
        for source, (output, data) in enumerate(zip(outputs, self.all.exchange(inputs), strict=True)):
            if output is not None:
                fill(output, data, source)

    def barrier(self, opts: Any) -> Done:
        return self._run(opts, [], self.all.barrier, 0, True)

    def monitored_barrier(self, timeout: timedelta | None, wait_all_ranks: bool = False) -> None:
        # Every error names all the ranks that are late. In the second round, those hear of it too.
        def call() -> None:
            self.all.barrier()
            self.all.barrier()

        limit = timeout if timeout and seconds(timeout) else self.timeout
        self.runner.run(False, [], lambda: self._within(limit, call), 0, False)

    def broadcast(self, tensors: list[Tensor], opts: Any) -> Done:
        tensor, root = _one(tensors), self._root(opts)

        def call() -> None:
            if root == self._rank:
                self.all.broadcast(root, flat(tensor))
            else:
                in_place(tensor, lambda values: self.all.broadcast(root, values))

        return self._run(opts, tensors, call, _size(tensors), True)

    def allreduce(self, tensors: list[Tensor], opts: Any) -> Done:
        op = opts.reduceOp.op

        def call() -> None:
            for tensor in tensors:
                self._reduce(None, tensor, op)

        is_simple = len(tensors) == 1 and not tensors[0].is_sparse
        return self._run(opts, tensors, call, _size(tensors), is_simple)

    allreduce_coalesced = allreduce_sparse = allreduce

    def reduce(self, tensors: list[Tensor], opts: Any) -> Done:
        tensor, root, op = _one(tensors), self._root(opts), opts.reduceOp.op
        return self._run(opts, tensors, lambda: self._reduce(root, tensor, op), _size(tensors))

    def allgather(self, output_lists: list[list[Tensor]], inputs: list[Tensor], opts: Any) -> Done:
        outputs, input = _one(output_lists), _one(inputs)
        is_even = len(outputs) == self._size and all(output.nbytes == input.nbytes for output in outputs)

        def call() -> None:
            if not is_even:
                return self._exchange([input] * self._size, outputs)
            everyone = input.new_empty((self._size, input.numel()))
            self._gather(None, input, everyone)
            for source, output in enumerate(outputs):
                fill(output, as_bytes(everyone[source]), source)

        return self._run(opts, outputs, call, _size(inputs), is_even)

    def allgather_coalesced(self, output_lists: list[list[Tensor]], inputs: list[Tensor], opts: Any) -> Done:
        def call() -> None:
            for index, input in enumerate(inputs):
                self._exchange([input] * self._size, [outputs[index] for outputs in output_lists])

        return self._run(
            opts, [output for outputs in output_lists for output in outputs], call, _size(inputs)
        )

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any) -> Done:
        return self._run(opts, [output], lambda: self._gather(None, input, output), input.nbytes, True)

    def all_gather_single_coalesced(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any) -> Done:
        def call() -> None:
            for output, input in zip(outputs, inputs, strict=True):
                self._gather(None, input, output)

        return self._run(opts, outputs, call, _size(inputs), len(inputs) == 1)

    def gather(self, output_lists: list[list[Tensor]], inputs: list[Tensor], opts: Any) -> Done:
        input, root = _one(inputs), self._root(opts)
        parts = [input if rank == root else NOTHING for rank in range(self._size)]
        outputs = _one(output_lists) if root == self._rank else []
        targets = outputs if root == self._rank else [None] * self._size
        return self._run(opts, outputs, lambda: self._exchange(parts, targets), _size(inputs))

    def gather_single(self, output: Tensor | None, input: Tensor, opts: Any) -> Done:
        root = self._root(opts)
        target = output if output is not None and root == self._rank else input.new_empty(0)
        return self._run(opts, [target], lambda: self._gather(root, input, target), input.nbytes)

    def scatter(self, outputs: list[Tensor], input_lists: list[list[Tensor]], opts: Any) -> Done:
        root = self._root(opts)
        parts = _one(input_lists) if root == self._rank else [NOTHING] * self._size
        targets = [_one(outputs) if rank == root else None for rank in range(self._size)]
        return self._run(opts, outputs, lambda: self._exchange(parts, targets), _size(outputs))

    def reduce_scatter(self, outputs: list[Tensor], input_lists: list[list[Tensor]], opts: Any) -> Done:
        output, inputs, op = _one(outputs), _one(input_lists), opts.reduceOp.op

        def call() -> None:
            total = torch.cat([input.detach().flatten() for input in inputs])
            sizes = [input.numel() for input in inputs]
            if len(set(sizes)) == 1:
                return self._reduce_scatter(total, output, op)
            self._reduce(None, total, op)
            fill(output, as_bytes(total.split(sizes)[self._rank]), self._rank)

        return self._run(opts, outputs, call, _size(inputs))

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any) -> Done:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    def reduce_scatter_single_coalesced(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any) -> Done:
        op = opts.reduceOp.op

        def call() -> None:
            for output, input in zip(outputs, inputs, strict=True):
                self._reduce_scatter(input, output, op)

        return self._run(opts, outputs, call, _size(inputs), len(inputs) == 1)

    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any) -> Done:
        return self._run(opts, outputs, lambda: self._exchange(inputs, outputs), _size(inputs))

    def all_to_all_single(
        self, output: Tensor, input: Tensor, output_sizes: list[int], input_sizes: list[int], opts: Any
    ) -> Done:
        def parts(tensor: Tensor, sizes: list[int]) -> Sequence[Tensor]:
            if not sizes and len(tensor) % self._size:
                raise Invalid(f"{len(tensor)} rows cannot be cut into {self._size} equal parts")
            return list(tensor.detach().split(sizes or [len(tensor) // self._size] * self._size))

        inputs, outputs = parts(input, input_sizes), parts(output, output_sizes)
        return self._run(opts, [output], lambda: self._exchange(inputs, outputs), input.nbytes)

    def _root(self, opts: Any) -> int:
        return self._check(opts.rootRank)

    def _check(self, rank: int) -> int:
        if not 0 <= rank < self._size:
            raise Invalid(f"there is no rank {rank} among {self._size}")
        return rank

    def _is_distant(self, rank: int) -> bool:
        return self._check(rank) not in self.here.ranks

    def send(self, tensors: list[Tensor], dst: int, tag: int) -> Done:
        tensor = _one(tensors)
        if self._is_distant(dst) and isinstance(self.all, Hosts):
            return Distant(tensors, dst, self.all.post("send", as_bytes(tensor), dst, tag))
        return self._mail.send(tensor, dst, tag)

    def recv(self, tensors: list[Tensor], src: int, tag: int) -> Done:
        tensor = _one(tensors)
        if self._is_distant(src) and isinstance(self.all, Hosts):
            # A shorter message leaves the rest as it was.
            data = as_bytes(tensor).clone()
            wait = self.all.post("recv", data, src, tag)

            def finish(timeout: timedelta | None) -> None:
                wait(timeout)
                fill(tensor, data, src)

            return Distant(tensors, src, finish)
        return self._mail.receive(tensor, src, tag)

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> Done:
        if isinstance(self.all, Hosts):
            raise Invalid("in a group that spans hosts, recv needs its src")
        return self._mail.receive(_one(tensors), None, tag)
