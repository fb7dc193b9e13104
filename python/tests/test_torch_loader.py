import gc
import io
import itertools
import json
import multiprocessing
import os
import pickle
import random
import signal
import subprocess
import sys
import time
import warnings
from pathlib import Path

import numpy as np
import pytest
import ringshard
from conftest import PATIENCE, ROOT, need_torch, run, script, until

torch = need_torch()
from loader_data import (  # noqa: E402
    Batched,
    Calling,
    Custom,
    Mixing,
    Noisy,
    OwnGenerator,
    Stream,
    die_once,
    reseed,
)
from ringshard.torch import DataLoader  # noqa: E402
from torch.utils import data  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*use of fork")
HAS_IN_ORDER = torch.__version__ >= (2, 6)


def assert_same(ours, theirs):
    assert type(ours) is type(theirs)
    if isinstance(ours, torch.Tensor):
        facts = [(one.dtype, one.shape, one.layout, one.requires_grad) for one in (ours, theirs)]
        assert facts[0] == facts[1] and torch.equal(ours.to_dense(), theirs.to_dense())
        if ours.dim() == 4:
            assert ours.stride() == theirs.stride()
    elif isinstance(ours, dict):
        assert_same(list(ours.items()), list(theirs.items()))
    elif isinstance(ours, list | tuple):
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    elif isinstance(ours, Custom):
        assert_same(ours.values, theirs.values)
    else:
        assert np.array_equal(ours, theirs)


def made(kind, dataset, seed=0, **options):
    for seed_one in (torch.manual_seed, np.random.seed, random.seed):
        seed_one(seed)
    options = {
        name: value() if name in ("generator", "collate_fn") else value for name, value in options.items()
    }
    return kind(dataset, **{"num_workers": 2, "multiprocessing_context": "fork"} | options)


def epochs(loader, lengths=(None, 2, None)):
    """The trainer draws random numbers too, and leaves one epoch early."""
    return [[(batch, torch.rand(1)) for batch in itertools.islice(loader, length)] for length in lengths]


def seeded():
    return torch.Generator().manual_seed(5)


class Lazy(data.Sampler):
    def __iter__(self):
        return (int(torch.randint(23, ())) for _ in range(17))


CASES = {
    "plain": (Noisy(), {}),
    "shuffled": (Noisy(), {"batch_size": 4, "shuffle": True, "num_workers": 3, "worker_init_fn": reseed}),
    "generator": (Noisy(), {"batch_size": 4, "shuffle": True, "generator": seeded, "drop_last": True}),
    "unbatched": (Noisy(7), {"batch_size": None, "shuffle": True, "prefetch_factor": 1}),
    "weighted": (Batched(), {"batch_size": 5, "sampler": data.WeightedRandomSampler(range(23), 30)}),
    "distributed": (Noisy(), {"batch_size": 3, "sampler": data.DistributedSampler(range(23), 2, 1)}),
    "batch sampler": (Noisy(), {"batch_sampler": [[3, 1], [2], [5, 5, 7], [0]], "prefetch_factor": 5}),
    "collate": (Noisy(), {"batch_size": 3, "collate_fn": Mixing}),
    "empty": (Noisy(0), {}),
    "lazy sampler": (Noisy(), {"batch_size": 2, "sampler": Lazy()}),
    "stream": (Stream(), {"batch_size": 3, "num_workers": 3, "worker_init_fn": reseed}),
    "whole stream batches": (Stream(), {"batch_size": 4, "drop_last": True}),
    "unbatched stream": (Stream(), {"batch_size": None}),
    "datapipe": (
        data.datapipes.iter.IterableWrapper(range(20)).shuffle().sharding_filter(),
        {"batch_size": 3},
    ),
}


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_the_same_batches_as_pytorch(case, persistent, segments):
    dataset, options = CASES[case]
    # One worker of "stream" has no samples. If an epoch is left before that worker's turn, timing decides how
    # many batches PyTorch has asked of the others, and persistent workers carry the difference on.
    lengths = (None, None) if (case, persistent) == ("stream", True) else (None, 2, None)
    ours, theirs = (
        epochs(made(kind, dataset, persistent_workers=persistent, **options), lengths)
        for kind in (DataLoader, data.DataLoader)
    )
    assert_same(ours, theirs)
    assert os.listdir(segments) == [] and multiprocessing.active_children() == []


@pytest.mark.parametrize("left_after", [1, 2, 5])
def test_the_epoch_after_an_abandoned_one_does_not_depend_on_who_was_slow(left_after):
    def batches(slow):
        class Slow(Stream):
            def __iter__(self):
                time.sleep(0.05 if data.get_worker_info().id == slow else 0)
                yield from super().__iter__()

        loader = made(DataLoader, Slow(), batch_size=3, num_workers=3, persistent_workers=True)
        return epochs(loader, (left_after, None))

    first = batches(slow=0)
    assert sorted(index for batch, _ in first[1] for index in batch["index"].tolist()) == list(range(23))
    assert_same([first, first], [batches(slow=1), batches(slow=2)])


@pytest.mark.skipif(not HAS_IN_ORDER, reason="this version of PyTorch lacks the option")
def test_out_of_order_uneven_streams_give_every_sample_once():
    loader = made(DataLoader, Stream(), batch_size=3, num_workers=3, persistent_workers=True, in_order=False)
    for epoch in epochs(loader)[::2]:
        assert sorted(index for batch, _ in epoch for index in batch["index"].tolist()) == list(range(23))


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_other_start_methods_also_survive_a_death(method, tmp_path):
    options = {"batch_size": 4, "shuffle": True, "persistent_workers": True, "num_workers": 1}
    with pytest.warns(RuntimeWarning, match="replaced"):
        ours = epochs(made(DataLoader, Noisy(23, [9], tmp_path), multiprocessing_context=method, **options))
    assert_same(ours, epochs(made(data.DataLoader, Noisy(), **options)))


@pytest.mark.skipif(not HAS_IN_ORDER, reason="this version of PyTorch lacks the option")
def test_out_of_order_a_stuck_batch_holds_up_no_other(tmp_path):
    def wait_at_zero(index):
        until(lambda: index or (tmp_path / "go").exists())
        return index

    loader = made(DataLoader, Calling(12, wait_at_zero), in_order=False, batch_size=None)
    iterator = iter(loader)
    first, state = list(itertools.islice(iterator, 5)), loader.state_dict()
    (tmp_path / "go").touch()
    assert 0 not in first and sorted(first + list(iterator)) == list(range(12))
    loader.load_state_dict(state)
    assert sorted(first + list(loader)) == list(range(12))


def test_exceptions_come_back_and_the_epoch_goes_on():
    class Local(Exception):
        pass

    def item(index):
        if index == 3:
            raise Local("unpicklable")
        return (lambda: 0) if index == 2 else 1 // (index - 1)

    iterator = iter(made(DataLoader, Calling(5, item), batch_size=None))
    assert next(iterator) == -1
    pytest.raises(ZeroDivisionError, next, iterator).match(
        "(?s)Caught ZeroDivisionError in DataLoader worker process 1.*in item"
    )
    pytest.raises((AttributeError, pickle.PicklingError), next, iterator).match("local object")
    pytest.raises(RuntimeError, next, iterator).match("unpicklable")
    assert list(iterator) == [0]
    pytest.raises(ZeroDivisionError, list, made(DataLoader, Noisy(), worker_init_fn=lambda _: 1 // 0))


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("kind", [Noisy, Stream])
@pytest.mark.parametrize("fatal", [[0], [7, 22], range(0, 23, 3)])
def test_a_killed_worker_changes_no_batch(kind, fatal, persistent, tmp_path):
    options = {"batch_size": 2, "persistent_workers": persistent}
    ours, wanted = made(DataLoader, kind(fatal=fatal, marks=tmp_path), **options), []
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", category=RuntimeWarning)
        for _ in range(2):
            wanted.append(list(ours))
            [mark.unlink() for mark in tmp_path.glob("[0-9]*")]
    theirs = made(data.DataLoader, kind(), **options)
    assert_same(wanted, [list(theirs), list(theirs)])
    told = [str(one.message) for one in caught if one.category is RuntimeWarning]
    assert len(told) == 2 * len(fatal) and all("signal 9" in text and "same batches" in text for text in told)


def test_workers_that_are_killed_at_any_moment_change_no_batch():
    options = {"batch_size": 2, "shuffle": True, "num_workers": 3}
    iterator, ours, choices = iter(made(DataLoader, Noisy(240), **options)), [], np.random.default_rng(1)
    with pytest.warns(RuntimeWarning, match="replaced"):
        for step, batch in enumerate(iterator):
            ours.append((batch["noise"], batch["large"].sum()))
            if step % 7 == 0 and iterator._workers:
                time.sleep(choices.random() / 500)
                os.kill(choices.choice(iterator._workers).pid, signal.SIGKILL if step % 2 else signal.SIGINT)
    theirs = made(data.DataLoader, Noisy(240), **options)
    assert_same(ours, [(batch["noise"], batch["large"].sum()) for batch in theirs])


def test_a_dataset_with_its_own_generator_gives_every_index_once(tmp_path):
    with pytest.warns(RuntimeWarning, match="augmentations may differ"):
        assert [int(batch["index"]) for batch in made(DataLoader, OwnGenerator(23, [9], tmp_path))] == [
            *range(23)
        ]


@pytest.mark.parametrize("fatal", [[3], range(23)])
def test_a_stream_that_does_not_repeat_raises(fatal, tmp_path):
    class OneDeath(list):
        def __contains__(self, index):
            return index in fatal and not any(tmp_path.glob("[0-9]*"))

    loader = made(DataLoader, Stream(OneDeath(), tmp_path, is_repeatable=False), num_workers=1)
    pytest.raises(RuntimeError, list, loader).match("skipped or repeated")


def test_a_stream_from_an_open_file_goes_on_from_its_first_batch(tmp_path):
    class Lines(data.IterableDataset):
        def __iter__(self):
            return map(lambda line: die_once(tmp_path / "died") or int(line), (tmp_path / "lines").open())

    (tmp_path / "lines").write_text("1\n2\n3\n")
    with pytest.warns(RuntimeWarning, match="same batches"):
        assert list(made(DataLoader, Lines(), num_workers=1, batch_size=None)) == [1, 2, 3]


def test_a_batch_that_kills_three_workers_is_named(segments):
    loader = made(
        DataLoader,
        Calling(9, lambda index: os._exit(7) if index == 5 else index),
        batch_size=2,
        persistent_workers=True,
    )
    for _ in range(2):
        pytest.raises(RuntimeError, list, loader).match(r"3 times on the batch of indices \[4, 5\].*code 7")
    assert os.listdir(segments) == [] and multiprocessing.active_children() == []


def test_a_timeout_and_the_doctor_show_the_stuck_worker(tmp_path):
    def stuck_here(index):
        until(lambda: index != 1 or (tmp_path / "go").exists())
        return index

    def doctor(*options):
        return subprocess.Popen(
            [sys.executable, "-m", "ringshard", "doctor", *options], stdout=subprocess.PIPE, text=True
        )

    def time_out():
        error = pytest.raises(RuntimeError, next, iterator)
        error.match("timed out after 0.5 seconds; worker 1")
        return str(error.value)

    def is_found_late():
        with doctor("--json") as asking:
            while asking.poll() is None:
                time_out()
            findings = json.load(asking.stdout)["findings"]
        return [(one["code"], "most for worker 1" in one["cause"]) for one in findings] == [
            ("worker-late", True)
        ]

    # Only the stuck worker gets the short timeout. A pause of the host can spoil any one look at the others.
    iterator = iter(made(DataLoader, Calling(4, stuck_here), batch_size=None, timeout=PATIENCE))
    assert next(iterator) == 0
    until(lambda: "the workers wait for the trainer" in doctor().communicate()[0])
    iterator._timeout = 0.5
    until(lambda: "stuck_here" in time_out())
    until(is_found_late)
    iterator._timeout = PATIENCE
    (tmp_path / "go").touch()
    assert list(iterator) == [1, 2, 3]


RESUMABLE = ["shuffled", "generator", "weighted", "distributed", "stream", "datapipe"]


@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (2, False), (2, True)])
@pytest.mark.parametrize("case", RESUMABLE)
def test_resuming_gives_the_rest_with_the_same_augmentations(case, workers, persistent):
    dataset, options = CASES[case]
    options = options | {"num_workers": workers, "persistent_workers": persistent}
    options |= {} if workers else {"multiprocessing_context": None}
    loader, batches, checkpoints = made(DataLoader, dataset, **options), [], []

    def save():
        torch.save((loader.state_dict(), torch.get_rng_state()), file := io.BytesIO())
        checkpoints.append((len(batches), epoch, file.getvalue()))

    for epoch in range(3):
        for batch in loader:
            batches.append(batch)
            save()
        epoch += 1
        save()
    length = len(checkpoints) // 3
    for done, epoch, checkpoint in [checkpoints[index] for index in (0, length - 2, length - 1, length + 1)]:
        state, global_state = torch.load(io.BytesIO(checkpoint), weights_only=True)
        again = made(DataLoader, dataset, seed=1, **options)
        again.load_state_dict(json.loads(json.dumps(state)))
        torch.set_rng_state(global_state)
        assert_same([batch for _ in range(epoch, 3) for batch in again], batches[done:])


def test_a_state_that_does_not_fit_is_refused():
    sampler = data.DistributedSampler(range(23), 1, 0)
    loader = made(DataLoader, Noisy(), sampler=sampler, batch_size=3)
    next(iter(loader))
    state = loader.state_dict()
    pytest.raises(ValueError, made(DataLoader, Noisy(), num_workers=1).load_state_dict, state).match(
        "2 workers"
    )
    pytest.raises(ValueError, loader.load_state_dict, {"epoch": 1}).match("not the state")
    pytest.raises(ringshard.Unsupported, loader.load_state_dict, state | {"version": 2})
    loader.load_state_dict(state)
    sampler.set_epoch(1)
    pytest.raises(ValueError, iter, loader).match("set_epoch")


def test_a_stored_state_resumes():
    def item(index):
        return index, np.random.randint(1000)

    state = json.loads((ROOT / "tests/fixtures/v2/loader-state.json").read_text())
    loader = made(DataLoader, Calling(5, item), batch_size=None, num_workers=1)
    loader.load_state_dict(state)
    assert list(loader) == [[2, 425], [3, 949], [4, 418]]


def test_pinning(monkeypatch):
    """With no GPU, a batch's own `pin_memory` shows that it is called."""
    device = getattr(torch, "accelerator", None)
    if not hasattr(device, "current_device_index"):
        pytest.skip("this version of PyTorch pins through CUDA alone")
    for name, result in [("is_available", True), ("current_device_index", 0), ("set_device_index", None)]:
        monkeypatch.setattr(device, name, lambda *_, result=result: result)
    loader = made(
        DataLoader,
        range(9),
        batch_size=2,
        pin_memory=True,
        collate_fn=lambda: lambda got: Custom({"got": got}),
    )
    assert [batch.values for batch in loader] == [
        {"got": [*range(9)][at : at + 2], "pinned": True} for at in range(0, 9, 2)
    ]


def pool_bytes():
    gc.collect()
    mapped = [
        Path("/proc/self/map_files", line.split()[0])
        for line in Path("/proc/self/maps").read_text().splitlines()
        if "ringshard-loader" in line
    ]
    return sum({path.stat().st_ino: 512 * path.stat().st_blocks for path in mapped}.values())


def test_batches_are_written_in_place_reused_and_freed():
    size = 1 << 20
    loader = made(DataLoader, Calling(100, lambda index: torch.full((size,), index, dtype=torch.uint8)))
    addresses = set()
    for index, batch in enumerate(loader):
        addresses.add(batch.add_(1).data_ptr())
        assert int(batch[0, -1]) == index + 1
    assert len(addresses) <= 8 and size <= pool_bytes() < 2 * size
    del batch
    assert pool_bytes() == 0


def test_a_forked_child_keeps_the_batch_that_it_inherited():
    iterator = iter(made(DataLoader, Calling(40, lambda index: torch.full((1 << 18,), index))))
    batch, (reading, writing) = next(iterator), os.pipe()
    if not (child := os.fork()):
        os._exit(len(os.read(reading, 1)) - 1 + int(batch.numpy().any()))
    del batch
    assert sum(1 for _ in iterator) == 39
    os.write(writing, b".")
    assert os.waitpid(child, 0)[1] == 0


def test_everything_can_be_kept_with_few_descriptors_and_a_full_folder(tmp_path, segments):
    program = """
        import resource, ringshard.torch, torch
        resource.setrlimit(resource.RLIMIT_NOFILE, (48, 48))
        ringshard.torch.install()
        rows = torch.arange(40, dtype=torch.uint8)[:, None].expand(40, 140_000)
        dataset = torch.utils.data.TensorDataset(rows, rows[:, 0])
        loader = torch.utils.data.DataLoader(dataset, num_workers=1, multiprocessing_context="fork")
        kept = [batch for _ in range(50) for batch in loader]
        are_right = [(large == small).all() and small == at % 40 for at, (large, small) in enumerate(kept)]
        print(all(are_right), len(kept))
    """
    small = f"mount -t tmpfs -o size=4k tmpfs {segments} && exec {sys.executable} {script(tmp_path, program)}"
    done = subprocess.run(
        ["unshare", "--map-root-user", "--mount", "sh", "-c", small], capture_output=True, text=True
    )
    assert done.stdout == "True 2000\n", done.stderr


@pytest.mark.parametrize("ending", ["kill", "interrupt", "raise"])
def test_nothing_outlives_the_trainer(ending, tmp_path, segments):
    program = """
        import sys, ringshard.torch, torch
        class Stuck(torch.utils.data.Dataset):
            def __getitem__(self, index):
                # It keeps the GIL.
                return sum(range(10**12)) if index == 3 and sys.argv[1] != "raise" else index
        options = {"sampler": range(9), "num_workers": 2, "multiprocessing_context": "fork"}
        iterator = iter(ringshard.torch.DataLoader(Stuck(), **options))
        next(iterator), next(iterator), print(*(worker.pid for worker in iterator._workers), flush=True)
        list(iterator) if sys.argv[1] != "raise" else 1 // 0
    """
    with subprocess.Popen(
        [sys.executable, script(tmp_path, program), ending], stdout=subprocess.PIPE
    ) as trainer:
        workers = [Path("/proc", pid.decode(), "cmdline") for pid in trainer.stdout.readline().split()]
        if ending != "raise":
            trainer.send_signal(signal.SIGKILL if ending == "kill" else signal.SIGINT)
    assert len(workers) == 2 and trainer.returncode != 0

    def has_ended(worker):
        try:
            return not worker.read_bytes()
        except OSError:
            return True

    until(lambda: all(map(has_ended, workers)))
    assert os.listdir(segments) == []


def test_a_shared_list_reaches_the_workers():
    with ringshard.SharedList({"index": index} for index in range(10)) as records:
        loader = made(DataLoader, records, batch_size=10, num_workers=1)
        assert next(iter(loader))["index"].tolist() == list(range(10))


def test_the_example_learns(segments):
    assert float(run(ROOT / "examples/images.py").stdout.split()[-1]) > 0.9
    assert os.listdir(segments) == []
