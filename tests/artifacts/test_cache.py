"""The plan cache: what hits, what must miss, and that a hit behaves as a compile does."""

import contextlib
import dataclasses
import os

import harness
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import npu_inductor
from npu_inductor import pipeline
from npu_inductor.frontend import fingerprint, tracing, wrappers
from npu_inductor.runtime import records, store, toolchain

# Where AOTAutograd's wrappers cannot be rebuilt, a hit traces again.
TRACED_AT_A_HIT = 0 if wrappers.IS_SUPPORTED else 1


@dataclasses.dataclass
class Work:
    traced: int = 0
    lowered: int = 0
    built: int = 0


@pytest.fixture
def restart(monkeypatch):
    """Forgets all that a new process would not have. Returns a count of the work done from then on."""
    monkeypatch.setenv("NPU_INDUCTOR_PLAN_CACHE", "1")
    counts = [Work()]

    def count(owner, name, field):
        original = getattr(owner, name)

        def counted(*args, **kwargs):
            setattr(counts[-1], field, getattr(counts[-1], field) + 1)
            return original(*args, **kwargs)

        monkeypatch.setattr(owner, name, counted)

    count(tracing, "trace", "traced")
    count(pipeline, "build", "lowered")
    count(toolchain, "_run", "built")

    def forget():
        torch._dynamo.reset()
        counts.append(Work())
        return counts[-1]

    for path in entries():
        path.unlink()
    forget()
    return forget


def entries():
    return [path for section in ("graphs", "plans") for path in (store.info().folder / section).glob("*")]


def r(*shape):
    return torch.randn(shape)


def compiled(function, dynamic=None, **options):
    return harness.compile_for(function, options=options, dynamic=dynamic)


def plain(x):
    return (x * 2).relu()


def branching(x):
    return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)) + torch.tensor([1.0, 2.0, 3.0, 4.0])


def updating(x, y):
    return x.mul_(y).t(), y[1:]


def two_views(x):
    doubled = x * 2
    return doubled[0], doubled.t()


CASES = {
    "a branch and a constant": (branching, [r(3, 4)], {}),
    "ascend": (branching, [r(3, 4)], {"target": "ascend"}),
    "mutation and aliases": (updating, [r(3, 4), r(3, 4)], {}),
    "training": (nn.Sequential(nn.LayerNorm(4), nn.GELU()), [r(3, 4)], {"backward": True}),
    "dynamic training with views": (two_views, [r(3, 4)], {"backward": True, "dynamic": True, "more": [(r(5, 7),)]}),
}


@pytest.mark.parametrize(("function", "args", "settings"), CASES.values(), ids=CASES)
def test_a_hit_does_no_work_and_is_recorded_in_full(restart, function, args, settings):
    cold = harness.check(function, *args, **settings)
    work = restart()
    warm = harness.check(function, *args, **settings)
    assert work == Work(traced=TRACED_AT_A_HIT)
    assert [records.dumps(plan) for plan in warm.plans] == [records.dumps(plan) for plan in cold.plans]
    assert warm.plans == cold.plans and str(warm) == str(cold)


def test_a_hit_keeps_autograds_rules(restart):
    for _ in range(2):
        work = restart()
        weight, x = r(3, 4).requires_grad_(), r(3, 4)
        unused = weight * 1
        unused.register_hook(lambda gradient: pytest.fail("autograd went through an input that has no gradient"))
        loss = compiled(lambda weight, x, unused: (weight * x).sin() + unused.detach())(weight, x, unused).sum()
        loss.backward(retain_graph=True)
        loss.backward(retain_graph=True)
        torch.testing.assert_close(weight.grad, 2 * x * (weight * x).cos())
        compiled(updating)(x, r(3, 4))
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
    assert work.lowered == 0


def test_a_counter_is_no_part_of_the_key(restart):
    norm = nn.BatchNorm1d(4)
    for _ in range(2):
        work = restart()
        compiled(norm)(r(3, 4)).sum().backward()
    assert work.lowered == 0 and norm.num_batches_tracked == 2


def test_a_forward_alone_is_traced_again_but_not_lowered(restart):
    for _ in range(2):
        work = restart()
        compiled(plain)(r(3, 4).requires_grad_())
    assert work == Work(traced=1)


@contextlib.contextmanager
def setting(change, value, usual):
    change(value)
    try:
        yield
    finally:
        change(usual)


def moody(x):
    heads = x[None, None]
    return functional.scaled_dot_product_attention(heads, heads, heads), torch.ones(2)


MODES = {
    "autocast": lambda: torch.autocast("cpu"),
    "default dtype": lambda: setting(torch.set_default_dtype, torch.float64, torch.float32),
    "determinism": lambda: setting(torch.use_deterministic_algorithms, True, False),
    "no_grad": torch.no_grad,
    "attention": lambda: sdpa_kernel(SDPBackend.MATH),
    "the partitioner": lambda: torch._functorch.config.patch(activation_memory_budget=0.5),
}


def key_of(function, *args, **options):
    """With nothing compiled."""
    keys = []

    def backend(module, inputs):
        keys.append(fingerprint.of_dynamo_graph(module, inputs, pipeline.Options.parse(options), ""))
        return module

    torch._dynamo.reset()
    torch.compile(function, backend=backend, fullgraph=True)(*args)
    return keys[0]


def test_the_key_covers_all_that_matters(monkeypatch):
    x = r(4, 4)
    keys = {"base": key_of(moody, x)}
    assert key_of(moody, r(4, 4)) == keys["base"]
    for name, mode in MODES.items():
        with mode():
            keys[name] = key_of(moody, x)
    inputs = {"dtype": x.double(), "shape": r(3, 4), "strides": r(4, 4).t(), "offset": r(5, 4)[1:]}
    keys |= {name: key_of(moody, value) for name, value in {**inputs, "grad": r(4, 4).requires_grad_()}.items()}
    for options in [{"fallback": "error"}, {"target": "ascend"}, {"target": "ascend", "cann_version": "9.2.0"}]:
        keys[str(options)] = key_of(moody, x, **options)
    keys |= {repr(factor): key_of(lambda x, factor: x * factor, x, factor) for factor in (0, 0.0, -0.0, False)}
    base = r(8)
    keys |= {"apart": key_of(torch.add, r(8)[:4], r(8)[:4]), "overlapping": key_of(torch.add, base[:4], base[:4])}
    for owner, name, value in [
        (fingerprint, "_OWN_CODE", "edited"),
        (torch, "__version__", "2.99.0"),
        (toolchain, "compiler_identity", lambda: "another"),
        (toolchain, "cpu_features", frozenset),
    ]:
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, value)
            keys[name] = key_of(moody, x)
    assert not [name for name, key in keys.items() if list(keys.values()).count(key) > 1]


def test_guards_that_tracing_added_come_back(restart):
    original = tracing.trace

    def assuming(module, inputs, *compilers):
        """As a decomposition does when it looks at a size."""
        rows = next(value for value in inputs if isinstance(value, torch.SymInt))
        bool(rows % 2 == 0)
        return original(module, inputs, *compilers)

    def frames(*rows):
        work, function = restart(), compiled(plain, dynamic=True)
        with npu_inductor.record() as report:
            for count in rows:
                torch.testing.assert_close(function(x := r(count, 3)), plain(x))
        return len(report.plans), work.traced

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tracing, "trace", assuming)
        assert frames(8, 10) == (1, 1)
        assert frames(12, 14, 41) == (2, 1 + TRACED_AT_A_HIT)  # a hit, which 41 does not pass
        assert frames(9, 11) == (1, 1)  # the same key, but its guard fails


def test_guards_that_lowering_added_come_back(restart, monkeypatch):
    original = pipeline.build

    def assuming(graph, *args):
        bool(graph.graph.find_nodes(op="placeholder")[0].meta["val"] < 20)
        return original(graph, *args)

    monkeypatch.setattr(pipeline, "build", assuming)
    monkeypatch.setattr(wrappers, "IS_SUPPORTED", False)
    compiled(plain, dynamic=True)(r(8, 3))
    work, function = restart(), compiled(plain, dynamic=True)
    function(r(9, 3))
    assert work.lowered == 0
    function(r(21, 3))
    assert work.lowered == 1


def test_frozen_values_are_part_of_the_key(restart):
    def run(seed):
        torch.manual_seed(seed)
        work, model, x = restart(), nn.Sequential(nn.LayerNorm(4), nn.BatchNorm1d(4)).eval(), r(3, 4)
        model.requires_grad_(False)[1].running_var.uniform_(1, 2)
        function = compiled(model, freezing=True)
        torch.testing.assert_close(function(x), model(x))
        lowered = work.lowered
        model[0].weight.add_(r(4))
        torch.testing.assert_close(function(x), model(x))
        return lowered

    assert [run(seed) for seed in (1, 2, 1)] == [1, 1, 0]


def test_user_code_is_traced_again(restart):
    factor = [2.0]
    opaque = torch._dynamo.allow_in_graph(lambda x: (x * factor[0]).relu())
    for factor[0], lowered in [(2.0, 1), (3.0, 1), (2.0, 0)]:
        work = restart()
        torch.testing.assert_close(compiled(lambda x: opaque(x))(x := r(3, 4)), opaque(x))
        assert (work.traced, work.lowered) == (1, lowered)


def test_a_custom_op_may_be_defined_anew(restart):
    for copies, lowered in [(1, 1), (2, 1), (1, 0)]:
        work = restart()
        with torch.library._scoped_library("cache_test", "DEF") as library:
            library.define("grow(Tensor x) -> Tensor")
            library.impl("grow", lambda x, copies=copies: x.repeat(copies, 1), "CompositeExplicitAutograd")
            torch._subclasses.FakeTensorMode.cache_clear()
            result = compiled(lambda x: torch.ops.cache_test.grow(x))(x := r(3, 4))
        torch.testing.assert_close(result, x.repeat(copies, 1))
        assert work.lowered == lowered


def test_inputs_that_share_memory(restart):
    def shifted(x, y):
        return x.add_(1) * y

    for overlap in (False, True, True, False):
        restart()
        ours, theirs = (base := r(6)), base.clone()
        got, wanted = (
            function(whole[:4], (whole if overlap else whole.clone())[2:])
            for function, whole in ((compiled(shifted), ours), (shifted, theirs))
        )
        torch.testing.assert_close((got, ours), (wanted, theirs))


@pytest.mark.parametrize("damage", [lambda data: data[: len(data) // 2], lambda data: data.replace(b"1", b"2", 1)])
def test_damage_costs_a_recompile(restart, monkeypatch, tmp_path, damage):
    monkeypatch.setenv("NPU_INDUCTOR_CACHE_DIR", str(tmp_path))
    harness.check(plain, r(3, 4))
    for path in filter(os.path.isfile, tmp_path.rglob("*")):
        path.write_bytes(damage(path.read_bytes()))
    for wanted in (Work(traced=1, lowered=1, built=2), Work(traced=TRACED_AT_A_HIT)):
        work = restart()
        harness.check(plain, r(3, 4))
        assert work == wanted


def test_an_evicted_backward_is_noticed_in_time(restart):
    harness.check(plain, r(3, 4), backward=True)
    max((store.info().folder / "plans").iterdir(), key=os.path.getmtime).unlink()
    work = restart()
    harness.check(plain, r(3, 4), backward=True, graphs=2)
    assert work == Work(traced=1, lowered=1)


def test_a_folder_that_cannot_be_made(restart, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("NPU_INDUCTOR_CACHE_DIR", str(tmp_path / "file" / "cache"))
    harness.check(plain, r(3, 4))


def test_it_can_be_turned_off(restart, monkeypatch):
    with torch.compiler.config.patch(force_disable_caches=True):
        harness.check(plain, r(3, 4))
    monkeypatch.setenv("NPU_INDUCTOR_PLAN_CACHE", "0")
    harness.check(plain, r(3, 4))
    assert not entries()
