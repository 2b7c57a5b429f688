"""Each C++ schedule, at sizes that bring in threads and ragged ends, on every instruction set that runs here."""

import ctypes
import os

import pytest
import torch
import torch.nn.functional as F
from support.harness import check
from torch import randint, randn
from torch.fx.experimental.proxy_tensor import make_fx

from npu_inductor import driver
from npu_inductor.options import Options
from npu_inductor.runtime.host import native, toolchain

ISAS = [name for name in ("avx512", "avx2", "sse2", "neon") if toolchain.can_run(name)]


def everything(x, y, rows, wide):
    """One graph, so that each instruction set costs one build. The slices keep the kernels apart."""
    return {
        "pointwise": x[1:] * 2 + y[0],
        "strided": x[:, ::3] + 1,
        "transposed": x[2:, : x.shape[0] - 9] + y[9:, : x.shape[0] - 2].t().half(),
        "transposed in tiles": (x[5:, : x.shape[0] - 8] + y[8:, : x.shape[0] - 5].t()).tanh(),
        "rows": x[3:].softmax(1),
        "rows of several axes": x[4:].view(5, -1, x.shape[1])[:, 1:, 1:].sum((1, 2)),
        "one row shared by threads": wide - wide.amax(),
        "columns": (y[1:].softmax(0), y[1:].argmax(0)),
        "scans": (y[2:].cumsum(0), y[3:].cumsum(1)),
        "row gather": x[rows] + 1,
        "element gather": y.flatten()[rows * 3],
        "row scatter": torch.zeros_like(x).index_add(0, rows, y[rows.flip(0)]),
        "element scatter": wide.index_add(0, rows, rows.float()),
    }


@pytest.mark.parametrize("isa", ISAS)
def test_schedules(isa, monkeypatch):
    monkeypatch.setenv("NPU_INDUCTOR_ISA", isa)
    args = randn(409, 1031), randn(409, 1031), randint(409, (3001,)), randn(300_007)
    (compiled,) = check(everything, *args, rtol=1e-4, atol=2e-3).plans
    assert compiled.isa == isa
    assert all(
        mark in "".join(compiled.units)
        for mark in ("square0[k]", "tile0[", "_columns", "_shares", "parallel(", "interleave<")
    )


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("dynamic", [False, True])
def test_non_temporal_stores(isa, dynamic, monkeypatch):
    def function(x, y):
        return x.tanh().half(), x[1:].double() + y[0], x[2:].softmax(1), x[3:1027, :1024] + y[:1024, :1024].t().sin()

    monkeypatch.setenv("NPU_INDUCTOR_ISA", isa)
    monkeypatch.setattr(native._services(), "cache_bytes", 1)
    first, *more = ((randn(2100, n), randn(1030, n)) for n in ((1040, 1031) if dynamic else (1040,)))
    (compiled,) = check(function, *first, more=more, dynamic=dynamic).plans
    assert "".join(compiled.units).count("non_temporal.store(") == 4


def test_schedules_with_dynamic_sizes():
    extents = (209, 531, 999, 200_003), (14, 15, 3, 20)
    calls = [(randn(m, n), randn(m, n), randint(m, (k,)), randn(w)) for m, n, k, w in extents]
    check(everything, *calls[0], more=calls[1:], dynamic=True, rtol=1e-4, atol=2e-3)


def resized(x, last, index):
    """Gathers along rows that are near, within two vectors, and far apart, in each size of element."""
    return {
        "reflected": F.pad(x, (3, 20, 1, 2), "reflect"),
        "replicated and cut": F.pad(x.half(), (-2, 5, 2, -1), "replicate"),
        "repeated": F.interpolate(x[1:], scale_factor=3),
        "up": F.interpolate(x, (31, 70), mode="bilinear"),
        "down": F.interpolate(x.bfloat16(), (9, 23)),
        "three channels last": (F.pad(last, (2, 2, 1, 1), "reflect"), F.interpolate(last, scale_factor=2)),
        "picked": (x.double()[..., index], (x > 0)[..., index[1:]], x[..., index[2:]]),
    }


@pytest.mark.parametrize("isa", [ISAS[0], *(pytest.param(name, marks=pytest.mark.slow) for name in ISAS[1:])])
def test_gathers_along_rows(isa, monkeypatch):
    monkeypatch.setenv("NPU_INDUCTOR_ISA", isa)
    args = randn(2, 5, 17, 41), randn(2, 17, 19, 3).permute(0, 3, 1, 2), randint(-41, 41, (4500,))
    (compiled,) = check(resized, *args).plans
    assert all("shuffle_of(" in kernel.source for kernel in compiled.kernels if "gather(" in kernel.source)
    assert sum("shuffle_of(" in kernel.source for kernel in compiled.kernels) >= 7


def test_a_bad_index_in_a_table_raises():
    fast = torch.compile(lambda x, index: x[:, index], backend="npu_inductor")
    with pytest.raises(IndexError):
        fast(randn(9, 40), torch.tensor([3] * 20 + [40]))


def test_a_dynamic_kernel_does_not_depend_on_its_example():
    def function(x, y, rows):
        return x.softmax(1), y.sum(0), (x[1:] * y[0]).tanh(), y[1:].t().contiguous(), x.index_add(0, rows, y[rows])

    sources = set()
    for m, n in (4, 48), (9000, 5), (5, 300_000):
        module = make_fx(function, tracing_mode="symbolic")(randn(m, n), randn(m, n), randint(m, (7,)))
        sources.add(driver.compile_graph(module, Options())[0].units)
    assert len(sources) == 1


@pytest.fixture
def forks(monkeypatch):
    """Plays OpenMP with four threads, of which only the caller turns up. Notes the shares of each region's loops."""
    teams, shares = [], []

    @ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint)
    def start(body, team, threads):
        teams.append(team)

    @ctypes.CFUNCTYPE(None)
    def end():
        shares.append(ctypes.c_int64.from_address(teams.pop()).value // 512 - 1)  # see Team::notice_

    services, real = native._services(), native._services().region[:]
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    services.region[:] = [ctypes.cast(call, ctypes.c_void_p).value for call in (start, end)]
    yield shares
    services.region[:] = real


@pytest.mark.parametrize(
    "function, loops",
    [
        (lambda x: x.softmax(1), {(2, 48): 0, (8192, 64): 1, (2, 300_001): 2 * 3, (3, 50): 0}),
        (lambda x: x * x[0], {(2, 48): 0, (100_000, 9): 1, (2, 300_001): 1}),
        (lambda x: x.t().contiguous(), {(2, 48): 0, (100_000, 3): 1, (601, 703): 1, (1500, 1501): 1}),
    ],
    ids=["softmax", "broadcast", "transpose"],
)
def test_each_call_decides_how_threads_share_the_work(function, loops, forks):
    torch._dynamo.reset()
    fast = torch.compile(function, backend="npu_inductor", dynamic=True)
    for number, (shape, count) in enumerate(loops.items()):
        forks.clear()
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            torch.testing.assert_close(fast(x := randn(shape)), function(x))
        assert forks == [4 * count] * bool(count), shape


def test_many_threads_stay_alive_through_loops_of_any_width():
    def layers(x, weight):
        for width in (64, 512, 16, 512):
            x = (x[:, :16] @ weight[:, :width]).softmax(1)
        return x

    def threads():
        return set(os.listdir("/proc/self/task"))

    x, weight, usual = randn(700, 16), randn(16, 512), torch.get_num_threads()
    fast, wanted = torch.compile(layers, backend="npu_inductor"), layers(x, weight)
    torch.set_num_threads(24)
    try:
        results, before = [fast(x, weight)], threads()
        results += [fast(x, weight) for _ in range(20)]
        assert threads() <= before
    finally:
        torch.set_num_threads(usual)
    torch.testing.assert_close(results[0], wanted)
    assert all(torch.equal(result, results[0]) for result in results)


def added(x, rows):
    return x.new_zeros(3000, *x.shape[1:]).index_add(0, rows, x)


def attention_gradients(q, k, v):
    out, logsumexp = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, is_causal=True)
    backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
    return backward(q, q, k, v, out, logsumexp, 0.0, True)


@pytest.mark.parametrize(
    "function, shapes, loops",
    [
        (lambda x: x.tanh() * x[0], [(20, 100_003)], 1),
        (lambda x: x.t().contiguous(), [(24, 100_003)], 1),
        (lambda x: x.softmax(1), [(5, 700_001)], 15),
        (lambda x: x.var((0, 2)), [(2, 3, 400_001)], 3),
        (lambda x: (x.sum(0), x.amax(0)), [(70_001, 35)], 1),
        (lambda x: x.softmax(1), [(2, 30_001, 24)], 6),
        (added, [(30_001, 67), (30_001,)], 2),
        (added, [(1_100_003,), (1_100_003,)], 4),
        (lambda x, w: F.conv2d(x.permute(0, 3, 1, 2), w, groups=600), [(1, 28, 28, 600), (600, 1, 3, 3)], 1),
        (F.linear, [(1, 2048), (2048, 2048)], 1),
        (F.linear, [(37, 768), (768, 768)], 1),
        (F.scaled_dot_product_attention, [(1, 12, 128, 64)] * 3, 1),
        (F.scaled_dot_product_attention, [(1, 2, 1, 128), *[(1, 2, 8192, 128)] * 2], 1),
        (attention_gradients, [(1, 3, 515, 40)] * 3, 3),
    ],
    ids=[
        *("map", "transpose", "rows", "batch", "columns", "column softmax", "scatter", "histogram", "depthwise"),
        *("token", "sentence", "attention", "decode attention", "attention's backward"),
    ],
)
def test_work_divides_among_many_threads(function, shapes, loops, forks, monkeypatch):
    args = [randn(shape) for shape in shapes]
    if function is added:
        args[1] = randint(3000, shapes[1])
    wanted = function(*args)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
    torch._dynamo.reset()
    got = torch.compile(lambda *args: function(*args), backend="npu_inductor", dynamic=False)(*args)
    # Updates keep their order, so a scatter rounds as eager does.
    torch.testing.assert_close(got, wanted, **dict(rtol=0, atol=0) if function is added else dict(rtol=1e-4, atol=1e-3))
    assert forks[-1] >= 64 * loops


def test_a_scatter_too_large_for_the_caches_keeps_its_order():
    args = torch.zeros(20_011, 160), randint(20_011, (50_000,)), randn(50_000, 160)
    check(lambda x, rows, updates: x.index_add(0, rows, updates), *args, rtol=0, atol=0)
