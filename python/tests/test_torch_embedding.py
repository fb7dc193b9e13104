"""The served modules against PyTorch's own, through the idioms of a training loop."""

import copy
import functools
import io
import pickle
import warnings

import numpy as np
import pytest
from conftest import finish, need_torch, start
from ringshard import Collection, Optimizer, Table, TableSpec

torch = need_torch()
import ringshard.torch as served  # noqa: E402
from torch import nn  # noqa: E402
from torch.testing import assert_close  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "ignore:Sparse invariant")

RULES = {
    "sgd": (Optimizer.sgd, torch.optim.SGD),
    "adagrad": (Optimizer.adagrad, torch.optim.Adagrad),
    "adam": (Optimizer.adam, torch.optim.SparseAdam),
}


class Model(nn.Module):
    def __init__(self, embedding):
        super().__init__()
        self.embedding, self.scale = embedding, nn.Parameter(torch.linspace(1, 2, 3))

    def forward(self, ids):
        return (self.embedding(ids) * self.scale - self.embedding(ids.flip(0)) ** 2).sum() / 10


def ids_of(seed):
    return torch.randint(12, (4, 2), generator=torch.Generator().manual_seed(seed))


@pytest.fixture
def pair(request):
    """Ours and PyTorch's, with the same rows; and what makes PyTorch's optimizer."""
    ours, theirs = RULES[getattr(request, "param", "adam")]
    with Table.create("t", 12, 3, optimizer=ours(0.1), init=("normal", 0, 1), shards=2) as table:
        table.serve()
        rows = torch.from_numpy(table.pull(range(12)))
        own = Model(nn.Embedding.from_pretrained(rows, freeze=False, sparse=True))
        yield Model(served.Embedding(table)), own, lambda: theirs(own.embedding.parameters(), 0.1)


def accumulate(model, optimizer):
    for step in range(3):
        for part in range(4):
            model(ids_of(4 * step + part)).backward()
        optimizer.step()
        (model if step else optimizer).zero_grad(set_to_none=True)


def discard_and_repeat(model, optimizer):
    model(ids_of(0)).backward()
    optimizer.zero_grad()
    optimizer.step()
    model(ids_of(1)).backward()
    optimizer.step()
    optimizer.step()


def scale(model, optimizer):
    scaler = torch.amp.GradScaler("cpu", growth_interval=2)
    for step in range(6):
        optimizer.zero_grad()
        scaler.scale(model(ids_of(step)) * (float("inf") if step == 2 else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 131072


def schedule(model, optimizer):
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 5)
    for step in range(5):
        optimizer.zero_grad()
        optimizer.step(lambda step=step: model(ids_of(step)).backward())
        scheduler.step()


def clip(model, optimizer):
    for step, norm_type in enumerate([2, 1, float("inf")]):
        model.zero_grad()
        model(ids_of(step)).backward()
        if isinstance(model.embedding, nn.Embedding):
            weight = model.embedding.weight
            sparse, weight.grad = weight.grad.coalesce(), weight.grad.to_dense()
            nn.utils.clip_grad_norm_(model.parameters(), 0.05, norm_type)
            weight.grad = weight.grad.sparse_mask(sparse)
        else:
            served.clip_grad_norm_(model, 0.05, norm_type)
        optimizer.step()


def freeze(model, optimizer):
    for step, is_trained in enumerate([True, False, True]):
        model.zero_grad()
        model.requires_grad_(is_trained).eval()
        model.scale.requires_grad_()
        model(ids_of(step)).backward()
        optimizer.step()


def resume(model, optimizer):
    accumulate(model, optimizer)
    torch.save([model.state_dict(), optimizer.state_dict()], saved := io.BytesIO())
    schedule(model, optimizer)
    saved.seek(0)
    for part, state in zip([model, optimizer], torch.load(saved, weights_only=True), strict=True):
        part.load_state_dict(state)
    model.zero_grad()
    accumulate(model, optimizer)


@pytest.mark.parametrize("pair", RULES, indirect=True)
@pytest.mark.parametrize("idiom", [accumulate, discard_and_repeat, scale, schedule, clip, freeze, resume])
def test_a_loop_ends_where_pytorchs_does(pair, idiom):
    ours, theirs, optimizer = pair
    before = ours.state_dict()["embedding.weight"]
    idiom(ours, served.TableOptimizer(ours))
    idiom(theirs, optimizer())
    assert_close(ours.state_dict(), theirs.state_dict())
    assert_close(ours.scale.grad, theirs.scale.grad, equal_nan=True)
    assert not torch.equal(before, ours.state_dict()["embedding.weight"])
    assert list(ours.parameters()) == [ours.scale]


@pytest.mark.parametrize("is_reentrant", [None, False, True])
def test_without_an_optimizer_a_backward_pass_is_one_step(pair, is_reentrant):
    ours, theirs, optimizer = pair
    for model in ours, theirs:
        total = torch.zeros((), requires_grad=True)
        for ids in map(ids_of, range(3)):
            add = lambda total, ids=ids, model=model: total + model(ids)  # noqa: E731
            total = add(total) if is_reentrant is None else checkpoint(add, total, use_reentrant=is_reentrant)
        total.backward()
    torch.autograd.grad(ours(ids_of(0)), ours.scale)
    optimizer().step()
    assert_close(ours.state_dict(), theirs.state_dict())


def test_the_old_way_warns_where_it_is_wrong(pair):
    model, dense = pair[0], torch.optim.SGD(pair[0].parameters(), 0.1)
    model(ids_of(0)).backward()
    dense.step()
    with pytest.warns(RuntimeWarning, match="GradScaler"):
        torch.amp.GradScaler("cpu").scale(model(ids_of(0))).backward()
    model(ids_of(0)).backward()
    with pytest.warns(RuntimeWarning, match="not accumulated"):
        dense.step()
    pytest.raises(ValueError, served.clip_grad_norm_, model, 1)
    with Table.create("idle", 12, 3) as idle, pytest.warns(RuntimeWarning, match="nobody serves"):
        served.Embedding(idle)(ids_of(0)).sum().backward()


def through_a_file(model):
    torch.save(model, saved := io.BytesIO())
    saved.seek(0)
    return torch.load(saved, weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, through_a_file])
def test_a_copy_has_rows_of_its_own(duplicate):
    with Collection.create("c", {"a": (12, 3), "b": TableSpec(9, 2, keyed=True)}, init=1.0) as tables:
        tables.serve()
        model = nn.ModuleList([served.Embedding(tables["a"]), served.EmbeddingBagCollection(tables)])
        model[0](torch.tensor(1)).sum().backward()
        copied = duplicate(model)
        shared = pickle.loads(pickle.dumps(model))
        for _ in range(2):
            copied[0](torch.tensor(1)).sum().backward()
        model[0](torch.tensor(1)).sum().backward()
        values = [one.state_dict()["1.embedding_bags.a.weight"][1, 0] for one in (model, shared, copied)]
        assert values == pytest.approx([0.98, 0.98, 0.97])
        copied[1].collection.close()
        shared[1].collection.close()


def test_the_other_conventions_work_or_raise(pair):
    ours, theirs, _ = pair
    ids = ids_of(0)
    pytest.raises(AttributeError, getattr, ours.embedding, "weight").match("table.pull")
    pytest.raises(AttributeError, setattr, ours.embedding, "weight", theirs.embedding.weight)
    pytest.raises(RuntimeError, torch.jit.trace, ours, ids).match("traced")
    with pytest.raises(Exception, match=r"(?i)numpy|disable|data-dependent|graph"):
        torch.export.export(ours, (ids,))
    compiled = torch.compile(ours, backend="aot_eager")
    for rows in torch.randn(2, 12, 3):
        for model in ours, theirs:
            model.embedding.load_state_dict({"weight": rows})
        assert_close(compiled(ids), theirs(ids))
    compiled(ids).backward()
    assert not torch.equal(ours.state_dict()["embedding.weight"], rows)
    ours.load_state_dict(theirs.state_dict())
    ours.load_state_dict({"scale": theirs.scale})
    pytest.raises(RuntimeError, ours.embedding.load_state_dict, {"weight": rows[1:]}).match("size mismatch")
    assert_close(ours.double().embedding(ids), theirs.double().embedding(ids))
    assert ours.to("meta").embedding(ids).is_meta


def test_from_pretrained_keeps_its_padding_row_and_is_frozen():
    rows, ids = torch.randn(12, 3), torch.arange(12)
    ours, theirs = (kind.from_pretrained(rows, padding_idx=2) for kind in (served.Embedding, nn.Embedding))
    assert_close((ours(ids), ours.state_dict()), (theirs(ids), theirs.state_dict()))
    assert not ours(ids).requires_grad
    ours.requires_grad_()(ids).sum().backward()
    assert_close(ours.state_dict()["weight"], rows - 0.01 * (ids != 2)[:, None])
    ours.table.close()


@pytest.mark.parametrize(
    ("mode", "weights"), [("sum", None), ("mean", None), ("max", None), ("sum", "fixed"), ("sum", "trained")]
)
def test_a_collection_is_so_many_embedding_bags(mode, weights):
    torch.manual_seed(0)
    specs, features = {"a": (40, 16), "b": TableSpec(40, 5, keyed=True)}, {"x": "a", "y": "b", "z": "a"}
    with Collection.create(
        "c", specs, optimizer=Optimizer.sgd(0.5), init=("normal", 0, 1), shards=2
    ) as tables:
        tables.serve()
        ours, rows = served.EmbeddingBagCollection(tables, features, mode=mode), range(40)
        theirs = nn.ModuleDict(
            {
                name: nn.EmbeddingBag.from_pretrained(torch.tensor(tables[name].pull(rows)), False, mode=mode)
                for name in tables
            }
        )
        optimizers = served.TableOptimizer(ours), torch.optim.SGD(theirs.parameters(), 0.5)
        factors = weights and torch.rand(60, requires_grad=weights == "trained")
        bags = {
            "x": (torch.randint(40, (60,)), torch.tensor([0, 20, 20, 59]), factors),
            "y": (torch.randint(40, (4, 9)),),
            "z": (torch.randint(40, (4, 1), dtype=torch.int32),),
        }
        outputs = [ours(bags), torch.cat([theirs[name](*bags[key]) for key, name in features.items()], 1)]
        assert_close(*outputs)
        assert ours.split(outputs[0])["y"].shape == (4, 5)
        if weights == "trained":
            assert_close(
                *(torch.autograd.grad(one.square().sum(), factors, retain_graph=True) for one in outputs)
            )
        for output in outputs:
            output.square().sum().backward()
        assert_close(served.clip_grad_norm_(ours, 1), nn.utils.clip_grad_norm_(theirs.parameters(), 1))
        for optimizer in optimizers:
            optimizer.step()
        for name in tables:
            assert_close(torch.from_numpy(tables[name].pull(rows)), theirs[name].weight)


@pytest.mark.parametrize("threads", [1, 2, 7])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_a_large_lookup_gives_the_same_on_any_number_of_threads(threads, dtype, request):
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    widths = {"a": (64, False), "b": (16, True), "c": (7, False), "d": (33, True)}
    specs = {name: TableSpec(50, width, keyed=keyed, dtype=dtype) for name, (width, keyed) in widths.items()}
    with Collection.create("c", specs, optimizer=Optimizer.sgd(1.0)) as tables:
        tables.serve()
        # Small whole numbers are exact in every precision, and so are their sums.
        rows = {name: torch.randint(-8, 8, (50, width)).float() for name, (width, _) in widths.items()}
        for name, values in rows.items():
            tables[name].push(range(50), values.numpy(), "assign")
        tables.flush()
        offsets = {name: torch.randint(20_000, (1001,)).sort().values for name in rows}
        bags = {name: (torch.randint(50, (20_000,)), starts - starts[0]) for name, starts in offsets.items()}
        expected = [
            nn.functional.embedding_bag(ids, rows[name], starts, mode="sum")
            for name, (ids, starts) in bags.items()
        ]
        module = served.EmbeddingBagCollection(tables)
        assert torch.equal(module(bags), torch.cat(expected, 1))
        bags["c"][0][-1] = 50
        pytest.raises(IndexError, module, bags).match('no row 50 in the table "c"')


def test_a_keyed_module_is_restored_with_its_keys_and_its_state():
    with Table.create("t", 3, 2, keyed=True, init=1.0, optimizer=Optimizer.adam(0.1)) as table:
        table.serve()
        module = served.Embedding(table)
        optimizer = served.TableOptimizer(module)

        def train(*keys):
            optimizer.zero_grad()
            module(torch.tensor(keys)).square().sum().backward()
            optimizer.step()
            return table.pull([-5, 1 << 60, 7, 8])

        train(-5, 1 << 60)
        saved, wanted = [module.state_dict(), optimizer.state_dict()], train(-5, 7)
        for order in [1, -1]:
            for part, state in list(zip([module, optimizer], saved, strict=True))[::order]:
                part.load_state_dict(state)
            assert sorted(table.keys()) == [-5, 1 << 60]
            assert np.array_equal(train(-5, 7), wanted)


class Sometimes(Model):
    def forward(self, ids, factor):
        return super().forward(ids) * factor if len(ids) else self.scale.sum() * 0


def ddp_rank(rank, store, table, rows):
    torch.distributed.init_process_group("ringshard", init_method=store, rank=rank, world_size=2)
    with warnings.catch_warnings(record=True) as caught, Table.create("old", 12, 3) as old:
        warnings.simplefilter("always")
        nn.parallel.DistributedDataParallel(Model(served.Embedding(old)))(ids_of(0))
        assert "each rank" in str(caught[0].message)
    ends = []
    for embedding in served.Embedding(table), nn.Embedding.from_pretrained(torch.tensor(rows), freeze=False):
        model, is_ours = Sometimes(embedding), isinstance(embedding, served.Embedding)
        optimizer = (
            served.TableOptimizer(model) if is_ours else torch.optim.Adagrad(embedding.parameters(), 0.1)
        )
        model, scaler = (
            nn.parallel.DistributedDataParallel(model, find_unused_parameters=True),
            torch.amp.GradScaler("cpu"),
        )
        for step in range(5):
            model.zero_grad()
            # Rank 1 overflows in one step, and has no use for the table in another.
            factor, count = (float("inf") if (rank, step) == (1, 1) else 1), 4 * ((rank, step) != (1, 3))
            with model.no_sync():
                scaler.scale(model(ids_of(20 + step + 9 * rank)[:count], 1)).backward()
            scaler.scale(model(ids_of(step + 9 * rank)[:count], factor)).backward()
            scaler.unscale_(optimizer)
            model.module.scale.grad = None
            served.clip_grad_norm_(model, 0.5) if is_ours else nn.utils.clip_grad_norm_(
                model.parameters(), 0.5
            )
            scaler.step(optimizer)
            scaler.update()
        ends.append((scaler.get_scale(), model.state_dict()))
    assert_close(*ends)
    assert ends[0][0] == 32768
    torch.distributed.destroy_process_group()


def test_under_ddp_the_ranks_average_and_the_table_steps_once(tmp_path):
    with Table.create("t", 12, 3, optimizer=Optimizer.adagrad(0.1), init=("normal", 0, 1)) as table:
        table.serve()
        arguments = f"file://{tmp_path}/store", table, table.pull(range(12))
        finish(*[start(ddp_rank, rank, *arguments, method="spawn") for rank in range(2)])
