"""Scatters run on many cores, and their results do not depend on the order in which programs or lanes run."""

import dataclasses

import numpy as np
import pytest
import torch
from support.kernel_cases import randint, randn
from support.triton_checks import run

from npu_inductor.errors import KernelIndexError
from npu_inductor.plan import If, all_steps
from npu_inductor.runtime.triton import interpreter, launcher
from npu_inductor.targets import ascend, cuda

pytestmark = pytest.mark.filterwarnings("ignore:index_reduce")


@pytest.fixture(autouse=True)
def launched(monkeypatch):
    """Runs programs, and the lanes of each store, from last to first. Lists each launch's kernel and programs."""
    builder, log, build = interpreter._Builder, [], launcher.Launcher.build
    place, store = builder.set_grid_idx, builder.create_masked_store

    def backwards(self, *arguments):
        flipped = (interpreter.TensorHandle(np.flip(one.data).copy(), one.dtype) for one in arguments[:3])
        return store(self, *flipped, *arguments[3:])

    def logged(self, spec, constants):
        runner = build(self, spec, constants)
        return lambda programs, args: log.append((spec, programs)) or runner(programs, args)

    monkeypatch.setattr(builder, "set_grid_idx", lambda self, x, y, z: place(self, self.grid_dim[0] - 1 - x, y, z))
    monkeypatch.setattr(builder, "create_masked_store", backwards)
    monkeypatch.setattr(launcher.Launcher, "build", logged)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # with more, eager's own index_put is not in order
    yield log
    torch.set_num_threads(threads)


def put(x, index, values):
    return x.index_put((index,), values)


def put_pairs(x, rows, columns, values):
    out = x.transpose(0, 2).clone()
    out[rows[:, None], :, columns] = values
    return out


ORDERED = {
    "elements": (put, randn(500), randint(-500, 500, 9001), randn(9001)),
    "rows": (lambda x, i, s: x.index_copy(1, i, s * 2), randn(2, 9, 70), randint(0, 9, 67), randn(2, 67, 70)),
    "along": (lambda x, i, s: x.scatter(1, i, s), randn(10, 30).half(), randint(0, 30, 9, 299), randn(9, 299).half()),
    "pairs": (put_pairs, randn(5, 40, 6), randint(-6, 6, 9), randint(0, 5, 8), randn(9, 8, 40)),
}


@pytest.mark.parametrize(
    ("name", "target"), [("elements", "ascend"), ("rows", "ascend"), *((name, "cuda") for name in ORDERED)]
)
def test_the_last_of_many_writes_wins(name, target, launched):
    function, *args = ORDERED[name]
    run(function, args, target=target, rtol=0, atol=0)
    spec, programs = launched[-1]
    assert "debug_barrier" not in spec.source and (programs > 1 or name == "pairs")


@pytest.mark.parametrize("target", ["ascend", "cuda"])
def test_the_cells_are_cleared_by_what_fills_the_destination(target, launched, monkeypatch):
    """Fresh memory holds large turns here, which would win wherever a cell was left as it came."""

    def allocate(self, shape, strides, dtype):
        return torch.empty_strided(shape, strides, dtype=dtype, device=self.device).fill_(1111)

    monkeypatch.setattr(launcher.Launcher, "allocate", allocate)
    args = randn(7, 30), randint(0, 7, 99), randint(-30, 30, 99), randn(99)
    run(lambda x, i, j, v: (x.t() * 2).index_put((j, i), v), args, target=target, rtol=0, atol=0)
    assert len(launched) == 3 and "def part" not in launched[0][0].source


def test_an_election_under_a_predicate():
    def function(x, index, values, flag):
        return torch.cond(flag, lambda: (x * 2).index_put((index,), values), lambda: x - 1)

    args = randn(30, 4), randint(0, 30, 70), randn(70, 4)
    calls = [(*args, torch.tensor(flag)) for flag in (True, False)]
    plan, _ = run(function, *calls, options={"graphs": True}, rtol=0, atol=0)
    assert not any(isinstance(step, If) for step in all_steps(plan.steps))


def test_elections_side_by_side_share_their_launches(launched):
    def function(keys, values, index, new):
        keys[index], values[index] = new, -new

    run(function, (randn(30, 8), randn(30, 8), randint(0, 30, 70), randn(70, 8)), target="cuda", rtol=0, atol=0)
    assert len(launched) == 3


@pytest.mark.slow
def test_a_call_with_few_writes_gains_no_launch(launched):
    calls = [(randn(rows, 8), randint(0, rows, n), randn(n, 8)) for rows, n in [(5, 3), (9, 70), (4, 20)]]
    run(put, *calls, target="cuda", dynamic=True, rtol=0, atol=0)
    assert len(launched) == 2 + 4 + 2


def test_a_bad_index_among_many_is_reported():
    index = randint(0, 50, 200)
    index[77] = 50
    with pytest.raises(KernelIndexError):
        run(put, (randn(50), index, randn(200)), target="cuda")


@pytest.mark.parametrize(
    ("indices", "launches"),
    [
        (lambda start, other: (start + torch.arange(80),), 2),
        (lambda start, other: (torch.arange(80), other), 2),
        (lambda start, other: (start + torch.arange(80) * 2,), 3),  # -90 and 10 are the same row
        (lambda start, other: (start + torch.arange(80) * 0,), 3),
        (lambda start, other: (torch.arange(80) + other,), 3),
    ],
)
def test_only_indices_that_provably_differ_skip_the_election(indices, launches, launched):
    args = randn(100, 4), torch.tensor(-90), randint(0, 4, 80), randn(80, 4)

    def function(x, start, other, values):
        picked = indices(start, other)
        return x.index_put(picked, values if len(picked) == 1 else values[:, 0])

    run(function, args, target="cuda", rtol=0, atol=0)
    assert len(launched) == launches


def test_one_value_is_written_in_any_order(launched):
    run(lambda x, i: x.index_fill(0, i, 2.0), (randn(9000), randint(0, 9000, 9000)), target="cuda")
    assert len(launched) == 2 and launched[-1][1] > 1


@pytest.mark.parametrize(
    ("target", "dtype", "reduce", "own"),
    [
        ("ascend", torch.float32, "amax", True),
        ("ascend", torch.float32, "amin", False),
        ("cuda", torch.bfloat16, "amax", False),
        ("cuda", torch.float32, "amax", False),
        ("cuda", torch.float16, "amin", True),
    ],
)
def test_extremes_of_floats_keep_nan_on_many_cores(target, dtype, reduce, own, launched):
    x, source, rows = randn(12, 70).to(dtype), randn(70, 70).to(dtype), torch.arange(70) % 10
    x[:4, 0] = x[8:, 2] = source[:4, 1] = torch.tensor([torch.nan, -torch.nan, torch.inf, -torch.inf])
    source[:, 3], source[:, 4], source[:, 5] = torch.inf, -torch.inf, source[:, 5] * 1e-40
    run(
        lambda x, i, s: x.index_reduce(0, i, s, reduce, include_self=own),
        (x, rows, source),
        target=target,
        atol=0,
        rtol=0,
    )
    assert len(launched) == 3 and launched[1][1] > 1


@pytest.mark.parametrize(
    ("reduce", "own", "target"), [("mean", True, "cuda"), ("mean", False, "ascend"), ("prod", False, "cuda")]
)
def test_counting_takes_no_launch_of_its_own(reduce, own, target, launched):
    args = randn(2, 9, 2, 5), randint(0, 7, 8), randn(2, 8, 2, 5)
    run(lambda x, i, s: x.index_reduce(1, i, s, reduce, include_self=own).relu(), args, target=target)
    assert len(launched) == 3


def test_a_count_moves_one_element_of_each_row():
    args = randn(9, 64), randint(0, 9, 50), randn(50, 64)
    plan, _ = run(lambda x, i, s: x.index_reduce(0, i, s, "mean"), args, target="cuda")
    assert plan.kernels[1].bytes_moved == 50 * (8 + 3 * 64 * 4 + 2 * 4)


def test_a_row_of_many_tiles_is_counted_once(launched):
    args = randn(2, 33_000), torch.tensor([1, 1]), randn(2, 33_000)
    run(lambda x, i, s: x.index_reduce(0, i, s, "mean", include_self=False), args, target="cuda")
    assert [programs >= 10 for _, programs in launched] == [True] * 3  # the two counts are cleared beside the sums


def test_a_gpu_moves_several_rows_at_once():
    def function(x, senders, receivers):
        return torch.zeros_like(x).index_add(0, receivers, x[senders])

    plan, _ = run(function, (randn(50, 96), randint(0, 50, 900), randint(0, 50, 900)), target="cuda", atol=1e-4, rtol=0)
    assert len(plan.kernels[-1].tile) == 2 and plan.kernels[-1].tile[0] >= 8


def test_ascend_keeps_several_rows_in_flight():
    def function(x, senders, receivers):
        return torch.zeros_like(x).index_add(0, receivers, x[senders])

    plan, _ = run(function, (randn(50, 20), randint(0, 50, 170), randint(0, 50, 170)), atol=1e-4, rtol=0)
    assert "loop_unroll_factor=4" in plan.kernels[-1].source


IN_ORDER = {
    "rows": (lambda x, i, s: x.index_reduce(0, i, s, "prod"), randn(30, 20), randint(0, 30, 64), randn(64, 20)),
    "int64": (lambda x, i, s: x.scatter_add(1, i, s), *(randint(0, 30, 2, n) for n in (30, 64, 64))),
    "pairs": (
        lambda x, i, s: x.index_put((i, i.flip(0)), s, accumulate=True),
        *(randint(-9, 9, 9, 9).char(), randint(-9, 9, 64), randint(-99, 99, 64).char()),
    ),
}


@pytest.mark.parametrize(("name", "target"), [("rows", "ascend"), ("int64", "ascend"), ("pairs", "cuda")])
def test_what_goes_in_order_is_shared_by_destination(name, target, launched, monkeypatch):
    module = {"ascend": ascend, "cuda": cuda}[target]
    describe, few = module.describe, {"cores": 6, "programs_per_core": 1, "max_programs": 6}
    monkeypatch.setattr(module, "describe", lambda *args: dataclasses.replace(describe(*args), **few))
    function, *args = IN_ORDER[name]
    run(function, args, target=target, rtol=0, atol=0)
    assert launched[-1][1] == 6
