import os
import sys
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import ringshard
from conftest import ROOT, need_torch, run, script

torch = need_torch()
RANKS = Path(__file__).with_name("torch_ranks.py")


def on_ranks(body, size, store, exits=None):
    done = run(RANKS, body, size, f"file://{store}", "fork")
    assert done.stdout.split() == (exits or ["0"] * size), done.stderr


def test_p8_every_call_on_one_host_and_two_jobs_never_meet(tmp_path, segments):
    with ThreadPoolExecutor() as threads:
        list(threads.map(on_ranks, ["everything"] * 2, [2, 3], [tmp_path / "a", tmp_path / "b"]))
    assert os.listdir(segments) == []


def test_p8_every_call_on_two_hosts(tmp_path, segments, monkeypatch):
    monkeypatch.setenv("TWO_HOSTS", "1")
    on_ranks("everything", 4, tmp_path / "store")
    assert {path.name: os.listdir(path) for path in segments.iterdir()} == {"host-0": [], "host-1": []}


@pytest.mark.parametrize(("size", "hosts"), [(3, 1), (3, 2), (4, 2)])
def test_a_dead_rank_is_named(tmp_path, segments, monkeypatch, size, hosts):
    if hosts == 2:
        monkeypatch.setenv("TWO_HOSTS", "1")
    on_ranks("death", size, tmp_path / "store", ["0"] * (size - 1) + ["-9"])
    assert hosts == 2 or os.listdir(segments) == []


def test_a_rank_whose_sockets_close_slowly_is_named(tmp_path, segments, monkeypatch):
    monkeypatch.setenv("TWO_HOSTS", "1")
    on_ranks("slow_death", 3, tmp_path / "store", ["0", "0", "-9"])


def test_p8_initialising_twice_under_torchrun():
    run(
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
        RANKS,
        "twice",
    )


def test_profiler_modes_hooks_compile_and_a_second_device(tmp_path):
    on_ranks("frameworks", 2, tmp_path / "store")


def test_pytorch_finds_the_backend_and_loads_it_only_for_those_who_use_it(tmp_path):
    if torch.__version__ < (2, 5):
        pytest.skip("this version of PyTorch has no entry points")
    groups = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    installed = tmp_path / "ringshard-0.dist-info"
    installed.mkdir()
    (installed / "METADATA").write_text("Name: ringshard\nVersion: 0\n")
    sections = [f"[{name}]\nringshard = {group['ringshard']}\n" for name, group in groups.items()]
    (installed / "entry_points.txt").write_text("".join(sections))
    program = """
        import sys, torch, torch.distributed as dist
        dist.init_process_group("cpu:gloo", store=dist.HashStore(), rank=0, world_size=1)
        print(dist.group.WORLD.name(), "ringshard" in sys.modules, dist.new_group(backend="ringshard").name())
    """
    assert run(script(tmp_path, program)).stdout.split()[-3:] == ["gloo", "False", "ringshard"]


def test_under_the_command():
    run("-m", "ringshard", "run", "-n", 2, "--", sys.executable, RANKS, "copies")


def test_tensors_on_a_queue_are_copies():
    q, grid = ringshard.Queue(), torch.arange(24.0).view(4, 6)
    tensors = [
        grid,
        grid.t()[::2],
        grid.bfloat16(),
        grid > 3,
        (grid * 1j).conj(),
        torch.empty(0, 3),
        torch.tensor(5),
        grid.to_sparse(),
        torch.nn.Parameter(grid),
        grid.clone().requires_grad_(),
        grid.view(1, 2, 3, 4).to(memory_format=torch.channels_last),
    ]
    wanted = [tensor.detach().clone() for tensor in tensors]
    tensors[2].note = "kept"
    q.put(tensors)
    q.put((tensors[2], tensors[-1], grid.untyped_storage()))
    grid.zero_()
    for got, tensor, values in zip(q.get(), tensors, wanted, strict=True):
        torch.testing.assert_close(got.detach(), values, rtol=0, atol=0)
        assert (type(got), got.requires_grad) == (type(tensor), tensor.requires_grad)
    noted, image, storage = q.get()
    assert (noted.note, image.detach_().stride(), storage.nbytes()) == ("kept", tensors[-1].stride(), 96)
    assert not any(tensor.is_shared() for tensor in tensors if not tensor.is_sparse)


IDS, OFFSETS = [1, 2, 2, 0, 9, 1], [0, 3, 3, 5]


@pytest.mark.parametrize(
    ("module", "options", "arguments"),
    [
        ("Embedding", {}, [[IDS, IDS]]),
        ("Embedding", {"padding_idx": -10}, [IDS]),
        ("EmbeddingBag", {}, [IDS, OFFSETS]),
        ("EmbeddingBag", {"mode": "sum"}, [[IDS, IDS[::-1]]]),
        ("EmbeddingBag", {"mode": "sum"}, [IDS, OFFSETS, [0.5, 1, 2, 3, 4, 5]]),
        ("EmbeddingBag", {"mode": "max", "include_last_offset": True}, [IDS, [*OFFSETS, 6]]),
        ("EmbeddingBag", {"padding_idx": 0}, [IDS, OFFSETS]),
    ],
)
def test_embeddings_learn_as_pytorchs_do(module, options, arguments):
    import ringshard.torch

    torch.manual_seed(1)
    theirs, arguments = getattr(torch.nn, module)(10, 4, **options), [torch.tensor(one) for one in arguments]
    optimizer = torch.optim.SGD(theirs.parameters(), lr=0.1)
    with ringshard.Table.create("t", 10, 4, optimizer=ringshard.Optimizer.sgd(0.1)) as table:
        table.serve()
        table.push(range(10), theirs.weight.detach(), "assign")
        ours = getattr(ringshard.torch, module)(table, **options)
        for _ in range(3):
            table.flush()
            optimizer.zero_grad()
            outputs = ours(*arguments), theirs(*arguments)
            torch.testing.assert_close(*outputs)
            sum(output.sin().sum() for output in outputs).backward()
            optimizer.step()
        table.flush()
        np.testing.assert_allclose(table.pull(range(10)), theirs.weight.detach(), atol=1e-6)
