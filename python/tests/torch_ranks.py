"""What each rank does in `test_torch.py`. Run it with the name of a function, under any launcher."""

import functools
import os
import signal
import sys
import time
from datetime import timedelta
from pathlib import Path

import pytest
import ringshard
import ringshard.torch
import torch
import torch._dynamo  # Or each forked rank would import it for itself, which takes seconds.
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
import torch.nn.functional as F
from torch.distributed._tensor import distribute_tensor
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

if torch.__version__ < (2, 5):
    from torch.distributed._tensor.debug import CommDebugMode
else:
    from torch.distributed.tensor.debug import CommDebugMode

Op = dist.ReduceOp
FOLDS = {Op.SUM: torch.add, Op.PRODUCT: torch.mul, Op.MIN: torch.minimum, Op.MAX: torch.maximum}
BITWISE = {Op.BAND: torch.bitwise_and, Op.BOR: torch.bitwise_or, Op.BXOR: torch.bitwise_xor}
check = functools.partial(torch.testing.assert_close, rtol=0, atol=0)


def inputs(shape, dtype):
    """Every rank's tensor. One of two dimensions is strided."""
    draw = lambda rank: torch.randint(4, shape[::-1], generator=torch.Generator().manual_seed(rank))  # noqa: E731
    return [draw(rank).to(dtype).t() for rank in range(dist.get_world_size())]


def reductions():
    rank, size = dist.get_rank(), dist.get_world_size()
    for dtype in [torch.float32, torch.bfloat16, torch.float16, torch.int8, torch.int32, torch.bool]:
        for shape in [(0,), (size * 2, 3), (size * 30_000,)]:
            every = inputs(shape, dtype)
            for op, fold in (FOLDS if dtype.is_floating_point else FOLDS | BITWISE).items():
                wanted, own = functools.reduce(fold, every), every[rank].clone()
                part = torch.empty_like(wanted.tensor_split(size)[rank])
                dist.reduce_scatter(part, list(own.tensor_split(size)), op)
                check(part, wanted.tensor_split(size)[rank])
                dist.reduce(own, size - 1, op)
                check(own, wanted if rank == size - 1 else every[rank])
                dist.all_reduce(own.copy_(every[rank]), op)
                check(own, wanted)
    mean = torch.full((3,), rank * (2 + 4j))
    dist.all_reduce(mean, Op.AVG)
    check(mean, torch.full((3,), (size - 1) * (1 + 2j)))
    whole = torch.arange(2.0 * size)
    dist.reduce_scatter_tensor(whole[2 * rank : 2 * rank + 2], whole)
    check(whole[2 * rank : 2 * rank + 2], size * (torch.arange(2.0) + 2 * rank))
    every = [
        one * (torch.arange(5) <= index)[:, None] for index, one in enumerate(inputs((5, 2), torch.float32))
    ]
    for sparse in [every[rank].to_sparse(), every[rank].to_sparse(1)]:
        dist.all_reduce(sparse)
        check(sparse.to_dense(), sum(every))
    pytest.raises(ValueError, dist.all_reduce, torch.ones(1), Op.BXOR)
    pytest.raises(ValueError, dist.all_reduce, torch.ones(1, device="meta")[:1])


def copies():
    rank, size = dist.get_rank(), dist.get_world_size()
    for dtype in [torch.float32, torch.bool, torch.complex64]:
        for shape in [(0,), (size * 2, 3)]:
            every = inputs(shape, dtype)
            own, outputs = every[rank], [torch.empty_like(one) for one in every]
            dist.all_gather(outputs, own)
            check(outputs, every)
            outputs = [torch.zeros_like(one) for one in every]
            dist.gather(own, outputs if rank == 1 else None, 1)
            check(outputs if rank == 1 else every, every)
            dist.scatter(outputs[0], every[::-1] if rank == 1 else None, 1)
            check(outputs[0], every[::-1][rank])
            dist.broadcast(outputs[0].copy_(own), size - 1)
            check(outputs[0], every[-1])
            dist.all_to_all(outputs, [own] * size)
            check(outputs, every)
            dist.all_to_all_single(outputs[0], own)
            check(outputs[0], torch.cat([one.tensor_split(size)[rank] for one in every]))
            whole = torch.cat([own] * size)
            dist.all_gather_into_tensor(whole, whole.tensor_split(size)[rank])
            check(whole, torch.cat(every))
    got, sizes = torch.empty(rank * size, dtype=torch.int64), list(range(size))
    dist.all_to_all_single(got, torch.full((sum(sizes),), rank), [rank] * size, sizes)
    check(got, torch.arange(size).repeat_interleave(rank))
    objects, wanted = [None] * size, [{"rank": [index] * index} for index in range(size)]
    dist.all_gather_object(objects, wanted[rank])
    assert objects == wanted
    objects = [None] * size
    dist.gather_object(wanted[rank], objects if rank == 0 else None)
    dist.broadcast_object_list(objects)
    assert objects == wanted
    dist.scatter_object_list(objects, wanted)
    assert objects[0] == wanted[rank]
    dist.barrier()


def coalesced():
    rank, size = dist.get_rank(), dist.get_world_size()
    group, every = dist.group.WORLD, [inputs((size, 2), torch.float32), inputs((size,), torch.int64)]
    own = [ranks[rank] for ranks in every]
    totals = [one.clone() for one in own]
    group.allreduce_coalesced(totals, dist.AllreduceCoalescedOptions()).wait()
    check(totals, [sum(ranks) for ranks in every])
    parts = [torch.empty_like(one[:1]) for one in own]
    group.reduce_scatter_single_coalesced(parts, own).wait()
    check(parts, [total[rank : rank + 1] for total in totals])
    wholes, wanted = [torch.cat([one] * size) for one in totals], [torch.cat(ranks) for ranks in every]
    group.all_gather_single_coalesced(wholes, own).wait()
    check(wholes, wanted)
    lists = [[torch.empty_like(one) for one in own] for _ in range(size)]
    group.allgather_coalesced(lists, own).wait()
    check(lists, list(zip(*every, strict=True)))
    options = dist.GatherOptions()
    options.rootRank = 1
    group.gather_single(wholes[0].zero_(), own[0], options).wait()
    check(wholes[0], wanted[0] * (rank == 1))


def messages():
    rank, size = dist.get_rank(), dist.get_world_size()
    after, before = (rank + 1) % size, (rank - 1) % size
    every, tags = inputs((300, 1000), torch.float32), [5, 0, 5, 9]
    got = [torch.empty_like(every[0]) for _ in tags]
    works = [dist.isend(every[rank] + index, after, tag=tag) for index, tag in enumerate(tags)]
    works += [dist.irecv(got[index], before, tag=tags[index]) for index in [3, 0, 1, 2]]
    for work in reversed(works):
        work.wait()
    check(got, [every[before] + index for index in range(4)])
    ops = [dist.P2POp(dist.irecv, got[0], after), dist.P2POp(dist.isend, every[rank], before)]
    for work in dist.batch_isend_irecv(ops):
        work.wait()
    check(got[0], every[after])
    objects = [None]
    if rank == 0:
        dist.send_object_list([{"a": 1}], size - 1)
    elif rank == size - 1:
        assert dist.recv_object_list(objects, 0) == 0 and objects == [{"a": 1}]


def any_source():
    if dist.get_rank():
        return dist.send(torch.tensor([dist.get_rank()]), 0, tag=3)
    got = torch.tensor([0])
    sources = [(dist.recv(got, tag=3), int(got)) for _ in range(1, dist.get_world_size())]
    assert sorted(sources) == [(rank, rank) for rank in range(1, dist.get_world_size())]


def subgroups_and_async():
    rank, size = dist.get_rank(), dist.get_world_size()
    ends, again = dist.new_group([0, size - 1]), dist.new_group()
    first, second = torch.ones(3), torch.ones(3) * rank
    # The ranks start these in different orders, so neither call may wait.
    calls = [(first, None), (second, again)][:: 1 if rank else -1]
    works = [dist.all_reduce(tensor, group=group, async_op=True) for tensor, group in calls]
    check(works[0].get_future().wait(), [calls[0][0]])
    dist.all_reduce(first)
    works[1].wait()
    check([first, second], [torch.ones(3) * size * size, torch.ones(3) * sum(range(size))])
    if rank in (0, size - 1):
        dist.broadcast(second.fill_(rank), size - 1, ends)
        check(second, torch.ones(3) * (size - 1))
    mesh = dist.device_mesh.init_device_mesh("cpu", (size, 1))
    check(distribute_tensor(torch.arange(12.0), mesh).full_tensor(), torch.arange(12.0))


def callbacks():
    rank, size = dist.get_rank(), dist.get_world_size()
    first, second = torch.ones(1), torch.ones(1)
    again = lambda _: dist.all_reduce(first, async_op=True).get_future().wait()  # noqa: E731
    future = dist.all_reduce(first, async_op=True).get_future().then(again)
    dist.all_reduce(second.repeat(2))
    assert future.wait() == [size * size]
    before, after = (rank - 1) % size, (rank + 1) % size
    future = dist.irecv(first, before).get_future().then(lambda _: dist.recv(second, before))
    for value in [3.0, 4.0]:
        dist.send(torch.tensor([value]), after)
    future.wait()
    assert (first, second) == (3, 4)


def short_forms():
    rank, size, group = dist.get_rank(), dist.get_world_size(), dist.group.WORLD
    own, ranks = lambda: torch.tensor([rank + 1.0]), [torch.tensor([index + 1.0]) for index in range(size)]
    blank, patience = lambda: [torch.zeros(1) for _ in ranks], timedelta(seconds=30)

    def result(work):
        work.wait()
        check(work.get_future().wait(), work.result())
        return work.result()

    check(result(group.broadcast(own(), 1)), ranks[1:2])
    check(result(group.broadcast(tensor=own(), root=1, timeout=patience)), ranks[1:2])
    check(result(group.broadcast([own()])), ranks[:1])
    check(result(group.allreduce(own(), op=Op.MAX)), ranks[-1:])
    check(result(group.allreduce([own()], Op.MIN, patience)), ranks[:1])
    check(result(group.reduce(own(), 0, Op.MAX)), [ranks[-1] if rank == 0 else own()])
    check(result(group.allgather(input_tensor=own(), output_tensors=blank())), ranks)
    check(result(group.gather(blank() if rank == 1 else [], own(), 1)), ranks if rank == 1 else [])
    check(result(group.scatter(own(), ranks[::-1] if rank == 0 else [], 0)), [ranks[::-1][rank]])
    check(result(group.reduce_scatter(own(), ranks)), [own() * size])
    check(result(group.alltoall_base(torch.zeros(size), own().repeat(size), [], [])), [torch.cat(ranks)])
    group.barrier(timeout=patience).wait()
    group.send([own()], dstRank=(rank + 1) % size, tag=2).wait()
    check(result(group.recv([torch.zeros(3)], (rank - 1) % size, 2)), [F.pad(ranks[rank - 1], (0, 2))])
    half = group.split_group([1, 0])
    assert half is None if rank > 1 else result(half.broadcast(own(), 0)) == ranks[1:2]
    if half:
        half.shutdown()


def onlookers():
    size = dist.get_world_size()
    with torch.profiler.profile() as profile:
        dist.all_reduce(torch.ones(4))
    assert "ringshard:all_reduce" in [event.key for event in profile.key_averages()]
    total, whole = torch.ones(2), torch.zeros(2 * size)
    with CommDebugMode() as mode:
        dist.all_reduce(total)
        dist.all_gather_into_tensor(whole, total)
        lazy = funcol.all_reduce(total, "sum", dist.group.WORLD)
        dist.barrier()
    counts = mode.get_comm_counts()
    assert counts[torch.ops.c10d.allreduce_] == counts[torch.ops.c10d._allgather_base_] == 1
    assert mode.get_total_counts() == 3
    dist.all_reduce(lazy)
    check([whole, lazy + 0], [torch.full_like(whole, size), torch.full_like(total, size**3)])
    torch.ops._c10d_functional.all_gather_into_tensor_out(
        total * 2, size, dist.group.WORLD.group_name, out=whole
    )
    check(funcol.wait_tensor(whole), torch.full_like(whole, 2 * size))


def postponed():
    """Rank 0 starts calls long before the others, and then waits for those elsewhere."""
    rank, size, store = dist.get_rank(), dist.get_world_size(), dist.distributed_c10d._get_default_store()
    for round, lengths in enumerate([[4], [100_000], [4, 4, 100_000, 4]]):
        if rank:
            store.wait([f"started {round}"])
        tensors = [torch.full((length,), float(index)) for index, length in enumerate(lengths, 1)]
        works = [dist.all_reduce(tensor, async_op=True) for tensor in tensors]
        if rank == 0:
            assert not works[0].is_completed()
            pytest.raises(ringshard.TimedOut, works[-1].wait, timedelta(milliseconds=1)) if round else None
            store.set(f"started {round}", "")
            store.wait([f"finished {round}"])
        for work in reversed(works):
            work.wait()
        store.set(f"finished {round}", "")
        check(
            [tensor[-1].item() for tensor in tensors], [size * (index + 1.0) for index in range(len(lengths))]
        )


def late_callbacks():
    """Rank 0 attaches its callbacks before the calls are over, and the others afterwards."""
    rank, size, store = dist.get_rank(), dist.get_world_size(), dist.distributed_c10d._get_default_store()
    tensors = [torch.tensor([value]) for value in (1.0, 10.0, 100.0, 1000.0)]
    if rank:
        store.wait(["attached"])
    works = [dist.all_reduce(tensor, async_op=True) for tensor in tensors[:2]]
    first = works[0].get_future().then(lambda _: (works[1].wait(), dist.all_reduce(tensors[2])))
    second = works[1].get_future().then(lambda _: dist.all_reduce(tensors[3]))
    store.set("attached", "")
    torch.futures.wait_all([first, second])
    assert [tensor.item() for tensor in tensors] == [size * value for value in (1, 10, 100, 1000)]


def hooks_and_compile():
    def synchronous(group, bucket):
        options = dist.AllreduceOptions()
        if hasattr(options, "asyncOp"):
            options.asyncOp = False
        return group.allreduce([bucket.buffer()], options).get_future().then(lambda done: done.value()[0])

    def gradient(group, hook, state=lambda group: group):
        torch.manual_seed(0)
        model = DistributedDataParallel(torch.nn.Linear(8, 8), process_group=group)
        if hook:
            model.register_comm_hook(state(group), hook)
        run = model if hook else torch.compile(model, backend="eager")
        for _ in range(3):
            run(torch.arange(8.0) * dist.get_rank()).sum().backward()
        return model.module.weight.grad

    power = lambda group: powerSGD_hook.PowerSGDState(group, start_powerSGD_iter=2)  # noqa: E731
    groups = dist.group.WORLD, dist.new_group(backend="gloo")
    for how in [
        [None],
        [synchronous],
        [default_hooks.fp16_compress_hook],
        [powerSGD_hook.powerSGD_hook, power],
    ]:
        torch.testing.assert_close(*(gradient(group, *how) for group in groups), rtol=1e-3, atol=1e-3)
    twice = torch.compile(
        lambda x: funcol.all_reduce(x + 1, "sum", groups[0]) * 2, backend="eager", fullgraph=True
    )
    check(twice(torch.zeros(1)) + 0, torch.tensor([2.0 * dist.get_world_size()]))


def mixed():
    """Gloo stands in for NCCL, as the other device's backend."""
    both, cpu, cuda = "cpu:ringshard,cuda:gloo", torch.device("cpu"), torch.device("cuda")
    if torch.__version__ < (2, 14):
        return pytest.raises(ValueError, dist.new_group, backend=both).match('new_group.backend="ringshard"')
    store = dist.distributed_c10d._get_default_store()
    rank, size, store = dist.get_rank(), dist.get_world_size(), dist.PrefixStore("again", store)
    dist.destroy_process_group()
    dist.init_process_group(both, store=store, rank=rank, world_size=size)
    assert [dist.group.WORLD._get_backend(device).name() for device in (cpu, cuda)] == ["ringshard", "gloo"]
    pytest.raises(ValueError, dist.recv, torch.ones(1)).match("give recv its src")
    for part in [copies, messages, subgroups_and_async, postponed, callbacks, ddp, lateness]:
        part()


def from_env():
    with ringshard.Group.from_env() as group:
        assert group.all_gather(dist.get_rank()).tolist() == [0, 1]


def lateness():
    group, store = dist.new_group(), dist.distributed_c10d._get_default_store()
    if dist.get_rank() == dist.get_world_size() - 1:
        store.wait(["gave up"])
        pytest.raises(ringshard.PeerLeft, dist.monitored_barrier, group)
    else:
        errors = ringshard.TimedOut, ringshard.PeerLeft
        pytest.raises(errors, dist.monitored_barrier, group, timedelta(seconds=0.2))
        store.set("gave up", "")
    dist.barrier()


def trained(group, sparse):
    torch.manual_seed(dist.get_rank())
    layers = torch.nn.EmbeddingBag(20, 8, sparse=sparse), torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 1)
    model = DistributedDataParallel(torch.nn.Sequential(*layers), process_group=group)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    data = torch.utils.data.TensorDataset(torch.randint(20, (80, 3)), torch.randn(80, 1))
    for ids, target in torch.utils.data.DataLoader(data, 8, num_workers=1, multiprocessing_context="fork"):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(ids), target).backward()
        optimizer.step()
    return model.state_dict()


def ddp():
    # Gloo gets dense gradients: with sparse ones under DDP, PyTorch 2.13 now and then corrupts its own heap.
    gloo = dist.new_group(backend="gloo")
    torch.testing.assert_close(trained(None, sparse=True), trained(gloo, sparse=False))


def between_hosts():
    for part in [
        reductions,
        copies,
        coalesced,
        messages,
        subgroups_and_async,
        callbacks,
        ddp,
        short_forms,
        late_callbacks,
        postponed,
    ]:
        part()


def restart():
    """For `tools/two-hosts.sh`. The last rank dies in the first attempt, and the other host's ranks name
    it."""
    rank, marks = dist.get_rank(), Path(os.environ["MARKS"])
    assert len(dist.group.WORLD._all.leaders) == 2
    is_first = not (marks / "died").exists()
    dist.barrier()
    if is_first and rank == 3:
        (marks / "died").touch()
        time.sleep(0.5)
        os.kill(os.getpid(), signal.SIGKILL)
    elif is_first:
        # So that torchrun's request to end comes too late.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        assert pytest.raises(ringshard.PeerDied, dist.all_reduce, torch.ones(1)).value.peer.rank == 3
        (marks / f"named by {rank}").touch()
        sys.exit(1)
    assert len(list(marks.glob("named by *"))) == 3
    copies()


def everything():
    between_hosts()
    if "TWO_HOSTS" not in os.environ:
        any_source()
    if torch.__version__ >= (2, 14):
        lateness()


def frameworks():
    onlookers()
    hooks_and_compile()
    mixed()


def twice():
    from_env()
    if dist.get_rank() == 0:
        time.sleep(0.2)
    dist.destroy_process_group()
    dist.init_process_group("ringshard")
    total = torch.ones(1)
    dist.all_reduce(total)
    assert total == dist.get_world_size()


def death():
    rank, last = dist.get_rank(), dist.get_world_size() - 1
    groups = [dist.new_group() for _ in range(3)]
    model = DistributedDataParallel(torch.nn.Linear(2, 2))
    dist.barrier()
    if rank == last:
        time.sleep(0.2)
        os.kill(os.getpid(), signal.SIGKILL)
    calls = [
        lambda: dist.all_reduce(torch.ones(1), group=groups[0]),
        lambda: dist.broadcast(torch.ones(1), last, groups[1], async_op=True).wait(),
        lambda: dist.recv(torch.ones(1), last, groups[2]),
    ]
    for call in calls:
        assert pytest.raises(ringshard.PeerDied, call).value.peer.rank == last
    pytest.raises(RuntimeError, model(torch.ones(2)).sum().backward).match(rf"rank {last} \(pid \d+.*died")


def slow_death():
    """A dying process's sockets close one by one, so a call may fail before the others show who died."""
    dist.barrier()
    if dist.get_rank() == 2:
        time.sleep(0.2)
        dist.group.WORLD._all.between = None
        time.sleep(0.05)
        os.kill(os.getpid(), signal.SIGKILL)
    assert pytest.raises(ringshard.PeerDied, dist.all_reduce, torch.ones(1)).value.peer.rank == 2


def main(rank, body, size=None, store=None):
    where = {"init_method": store, "rank": rank, "world_size": size} if store else {}
    if "TWO_HOSTS" in os.environ:
        os.environ["RINGSHARD_DIR"] += f"/host-{rank // 2}"
    torch.set_num_threads(1)
    dist.init_process_group("ringshard", timeout=timedelta(seconds=60), **where)
    globals()[body]()
    dist.destroy_process_group()


def launch(body, size, store, method):
    """Unlike `torch.multiprocessing.spawn`, it lets the survivors of a death finish."""
    context = torch.multiprocessing.get_context(method)
    ranks = [context.Process(target=main, args=(rank, body, int(size), store)) for rank in range(int(size))]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    print(*(process.exitcode for process in ranks))


if __name__ == "__main__":
    launch(*sys.argv[1:]) if sys.argv[2:] else main(None, sys.argv[1])
