"""Updates of inputs and of dying intermediates touch only what they write, and never change a result."""

import random

import pytest
import torch
import torch.nn.functional as F
from support.harness import check, compile_for
from torch import randn

import npu_inductor
from npu_inductor import driver
from npu_inductor.ir.kernel import Kernel
from npu_inductor.ir.steps import all_steps

ROWS, WIDTH = 40, 8


def operands():
    return randn(2, ROWS, WIDTH), torch.tensor([7, 3]), randn(2, 2, WIDTH)


def in_a_branch(x, i, v):
    sides = (lambda x: x.index_copy(1, i, v), lambda x: x.clone())
    x.copy_(torch.cond(v.sum() > 0, *sides, (x,)))


def in_a_loop(x, i, v):
    def body(n, x):
        return n + 1, x.index_add(1, i + n, v * x[:, :2])

    x.copy_(torch.while_loop(lambda n, x: n < 3, body, (torch.tensor(0), x))[1])


def attends(x, i, v):
    keys, values = x[0], x[1]
    keys.index_copy_(0, i, v[0])
    values.index_copy_(0, i, v[1])
    return F.scaled_dot_product_attention(v[:1, None], keys[None, None], values[None, None])


def assign(x, key, value):
    x[key] = value


IN_PLACE = {
    "index_copy": lambda x, i, v: x.index_copy_(1, i, v).sum(),
    "index_put": lambda x, i, v: assign(x, (slice(None), i), v),
    "scatter": lambda x, i, v: x.scatter_(1, i[:, None].expand(2, 2, WIDTH), v).sum(),
    "index_add": lambda x, i, v: x.index_add_(1, i, v * x[:, :2]).sum(),
    "a slice": lambda x, i, v: assign(x, (slice(None), slice(3, 5)), v * 2),
    "a slice from its neighbour": lambda x, i, v: x[:, 1:3].add_(x[:, 4:6]).sum(),
    "a slice of a row": lambda x, i, v: assign(x[1], (slice(4, 8, 2), slice(1, 3)), 5.0),
    "a reshaped view": lambda x, i, v: x.view(-1, WIDTH).index_copy_(0, i, v[0]).sum(),
    "a transposed view": lambda x, i, v: x.transpose(0, 1).index_copy_(0, i, v).sum(),
    "a view with gaps": lambda x, i, v: x[:, 5:25, :4].index_copy_(1, i, v[..., :4]).sum(),
    "twice, with a read between": lambda x, i, v: x.index_copy_(1, i, v).sum() + x.index_fill_(1, i + 1, 2.0).sum(),
    "read by a product": lambda x, i, v: v @ x.index_copy_(1, i, v).mT,
    "two views, read by attention": attends,
    "returned": lambda x, i, v: (x.index_copy_(1, i, v), x[:, 2:]),
    "in a branch": in_a_branch,
    "in a loop": in_a_loop,
    "a product that dies": lambda x, i, v: (x @ v.mT).index_copy(1, i, v[..., :2]),
    "a slice of a product that dies": lambda x, i, v: (x @ v.mT).slice_scatter(v[..., :2], 1, 3, 5),
}


def reads_old_values(x, i, v):
    new = x.index_copy(1, i, v)
    old = x[:, 3] * 2
    x.copy_(new)
    return old


def returns_a_snapshot(x, i, v):
    new = x.index_copy(1, i, v)
    x.copy_(new)
    return new


def updates_after_a_snapshot(x, i, v):
    new = x.index_copy(1, i, v)
    x.copy_(new)
    x[:, 0] = 1
    return new.sum(1)


def keeps_the_old_product(x, i, v):
    y = x @ v.mT
    return y.index_copy(1, i, v[..., :2]), y.sum(1)


def branches_on_what_it_writes(x, i, v):
    flags = x > 0
    sides = (lambda flags: flags.index_fill(0, i[:1] * 0, False), lambda flags: flags.index_fill(0, i[:1] * 0, True))
    return torch.cond(flags[0, 0, 0], *sides, (flags,))


def loops_over_old_values(x, i, v):
    def body(n, state):
        return n + 1, state.index_add(1, i, x[:, 3:5])

    x.copy_(torch.while_loop(lambda n, state: n < 3, body, (torch.tensor(0), x.clone()))[1])


COPIED = {
    **{function.__name__: function for function in (reads_old_values, returns_a_snapshot, updates_after_a_snapshot)},
    **{f.__name__: f for f in (keeps_the_old_product, branches_on_what_it_writes, loops_over_old_values)},
    "its own source": lambda x, i, v: x.copy_(x.index_copy(1, i, x[:, 2:4])).sum(),
    "a shift": lambda x, i, v: x.copy_(x.slice_scatter(x[:, :-1], 1, 1)).sum(),
}


@pytest.fixture
def largest_store(monkeypatch):
    """Gives the most elements that one store of the programs so far has written."""
    programs, run_passes = [], driver.run_passes
    monkeypatch.setattr(driver, "run_passes", lambda *args: programs.append(run_passes(*args)) or programs[-1])
    monkeypatch.setenv("NPU_INDUCTOR_PLAN_CACHE", "0")

    def largest():
        kernels = [step for step in all_steps(programs[0].steps) if isinstance(step, Kernel)]
        return max(k.footprint(store.access) // store.access.dtype.itemsize for k in kernels for store in k.stores)

    return largest


@pytest.mark.parametrize("name", IN_PLACE)
def test_an_update_writes_only_its_part(name, largest_store):
    x, i, v = operands()
    check(IN_PLACE[name], x, i, v, more=[(x, i, -v)], target="ascend" if name == "returned" else "interpreter")
    assert largest_store() <= v.numel()


@pytest.mark.parametrize("name", COPIED)
def test_values_that_are_still_needed_stay(name):
    x, i, v = operands()
    check(COPIED[name], x, i, v, more=[(-x, i, v)], target="interpreter")


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("target", ["host", "ascend", "cuda"])
@pytest.mark.parametrize("name", IN_PLACE | COPIED)
def test_updates_on_every_target(name, target, dynamic):
    x, i, v = operands()
    check((IN_PLACE | COPIED)[name], x, i, v, more=[(-x, i, -v)], target=target, dynamic=dynamic)


@pytest.mark.parametrize("dynamic", [False, True])
def test_an_input_with_gaps_is_updated_in_place(dynamic, largest_store):
    _, i, v = operands()
    x = randn(2, ROWS + 3, WIDTH)[:, 1:-2]
    check(IN_PLACE["read by a product"], x, i, v, target="interpreter", dynamic=dynamic)
    assert largest_store() <= v.numel()


def test_inputs_that_overlap_see_the_update():
    def function(x, y, i, v):
        before = y.sum()
        x.index_copy_(1, i, v)
        return before, y.sum()

    x, i, v = operands()
    check(function, x, x[:, 2:9], i, v, target="ascend", fallbacks=None)


def test_what_the_backward_needs_is_not_overwritten():
    def function(x, i, v):
        y = x @ v.mT
        return y.sin() * y.index_copy(1, i, v[..., :2])

    check(function, *operands(), target="interpreter", backward=True)


@pytest.mark.parametrize("target", ["host", "ascend"])
def test_a_bad_index_raises_and_writes_nothing_else(target):
    _, _, v = operands()
    memory = torch.zeros(4, ROWS, WIDTH)
    with pytest.raises(IndexError):
        compile_for(IN_PLACE["index_copy"], target)(memory[1:3], torch.tensor([ROWS, -1]), v)
    assert not memory.any()


@pytest.mark.parametrize(
    "name",
    [
        "a product that dies",
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("in a loop", "two views, read by attention")),
    ],
)
def test_check_numerics_follows_an_update(name):
    check(IN_PLACE[name], *operands(), target="ascend", options={"check_numerics": True})


def test_an_artifact_updates_its_state_in_place(tmp_path, largest_store):
    class Cache(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("x", torch.zeros(2, ROWS, WIDTH))

        def forward(self, i, v):
            return self.x.index_add_(1, i, v).sum(1)

    _, i, v = operands()
    npu_inductor.export(Cache(), (i, v), tmp_path / "cache.npuz", options={"target": "ascend"})
    assert largest_store() <= v.numel()
    loaded, eager = npu_inductor.load(tmp_path / "cache.npuz"), Cache()
    for _ in range(2):
        torch.testing.assert_close(loaded(i, v), eager(i, v))


def random_program(seed):
    """Makes a function of updates, snapshots and copies among a few tensors of one shape."""
    rng = random.Random(seed)
    views = [lambda t: t, lambda t: t.t(), lambda t: t[1:5], lambda t: t[:, ::2], lambda t: t[2:, 1:]]
    moves = [
        lambda a, b, i, view: view(a).index_add_(0, i, view(b)[:2] * 2).sum(),
        lambda a, b, i, view: view(a)[1:3].copy_(view(b)[:2] + 1).sum(),
        lambda a, b, i, view: a.index_copy(0, i, b[1:3]),
        lambda a, b, i, view: a.slice_scatter(b[:2], 0, 3, 5),
        lambda a, b, i, view: a.copy_(b).sum(),
        lambda a, b, i, view: a.clone(),
        lambda a, b, i, view: a @ b / 8,
    ]
    script = [(rng.choice(moves), rng.randrange(60), rng.randrange(60), rng.choice(views)) for _ in range(7)]
    kept = rng.randrange(60)

    def function(x, y, i):
        live, sums = [x, y], []
        for move, first, second, view in script:
            result = move(live[first % len(live)], live[second % len(live)], i, view)
            (live if result.dim() else sums).append(result)
        return live[kept % len(live)], sums

    return function


@pytest.mark.parametrize("seed", [*range(3), *(pytest.param(k, marks=pytest.mark.slow) for k in range(3, 80))])
def test_random_updates_agree_with_eager(seed):
    arguments = randn(6, 6), randn(6, 6), torch.tensor([2, 0])
    check(random_program(seed), *arguments, target="interpreter", rtol=1e-4, atol=1e-4)
