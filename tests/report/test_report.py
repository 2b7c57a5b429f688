"""`explain`, `record`, and the report as text."""

import concurrent.futures
import json
import threading

import pytest
import torch

import npu_inductor


@pytest.fixture(autouse=True)
def compiled_anew():
    torch.compiler.reset()


def ops(report):
    return {op.split(".")[1] for kernel in report.kernels for op in kernel.ops}


def mixed(x):
    y = (x.sin() + 1).t() @ x
    y = torch.cond(y.sum() > 0, lambda y: y @ y, lambda y: y.exp(), (y,))
    return torch.linalg.det(y)


def test_the_summary():
    report = npu_inductor.explain(mixed, torch.eye(4), options={"target": "ascend", "branches": "host"})
    first = mixed.__code__.co_firstlineno
    for text in (
        "1 graph for ascend (Ascend910B3, interpreted)",
        f"launches: 8 before, {report.launches_after} after",
        "1 x fused_sin_add_0",
        "library calls: 2 x aten.mm.default",
        "eager ops: 1\n  1 because it has no lowering. Write it with supported ops",
        f"test_report.py:{first + 3}\nbranches: 1\n  host at ",
        f"test_report.py:{first + 2}: the option branches asks for it",
    ):
        assert text in str(report)
    assert json.loads(json.dumps(report.to_dict()))["fallbacks"][0]["location"] == f"{__file__}:{first + 3}"


def test_launches_before_and_after():
    report = npu_inductor.explain(lambda x, b: torch.nn.functional.gelu(x.t() + b) + x.t(), torch.eye(4), torch.ones(4))
    assert (report.launches_before, report.launches_after) == (3, 1)


def test_a_large_program_fits_a_screen():
    source = "def many(x):\n" + "".join(f"    x = torch.linalg.qr(x * {k + 2}).Q\n" for k in range(30)) + "    return x"
    exec(compile(source, "many.py", "exec"), scope := {"torch": torch})
    report = npu_inductor.explain(scope["many"], torch.eye(2))
    assert len(report.fallbacks) == len(report.kernels) == 30
    assert len(str(report).splitlines()) <= 24 and "and 26 more" in str(report)


def test_nothing_compiled():
    report = npu_inductor.explain(lambda: 1)
    assert "Nothing was compiled" in str(report) and "Nothing was compiled" in report.to_html()


def test_explain_again_with_keywords_graph_breaks_and_other_options():
    def function(x, *, scale):
        y = x.sin() * scale
        torch._dynamo.graph_break()
        return y.cos()

    for target in ("host", "host", "ascend"):
        report = npu_inductor.explain(function, torch.ones(3), scale=2, options={"target": target})
        assert ([plan.target for plan in report.plans], ops(report)) == ([target] * 2, {"sin", "mul", "cos"})


@pytest.mark.parametrize("wrap", [lambda model: model, torch.nn.Sequential, lambda model: model.forward], ids=range(3))
@pytest.mark.parametrize("compiled", [False, True])
def test_explain_a_model_whether_or_not_it_is_compiled(wrap, compiled):
    model = wrap(torch.nn.Tanh())
    if compiled:
        model = torch.compile(model, backend="npu")
        model(torch.ones(3))
    assert ops(npu_inductor.explain(model, torch.ones(3))) == {"tanh"}


def test_a_cache_hit_is_recorded_in_full(monkeypatch):
    monkeypatch.setenv("NPU_INDUCTOR_PLAN_CACHE", "1")
    reports = []
    for _ in range(2):
        torch.compiler.reset()
        reports.append(npu_inductor.explain(mixed, torch.eye(5)))
        monkeypatch.setattr("npu_inductor.driver._compile", None)
    assert str(reports[0]) == str(reports[1]) and reports[0].to_html() == reports[1].to_html()


def test_a_late_backward_on_another_thread_belongs_to_its_forward():
    with npu_inductor.record() as outer, npu_inductor.record() as inner:
        y = torch.compile(lambda x: x.sin(), backend="npu")(torch.ones(3, requires_grad=True))
    assert ops(outer) == {"sin"}
    with concurrent.futures.ThreadPoolExecutor() as pool:
        pool.submit(y.sum().backward).result()
    assert ops(outer) == ops(inner) == {"sin", "cos", "mul"}


def test_threads_record_apart():
    both_open = threading.Barrier(2, timeout=120)

    def work(function):
        with npu_inductor.record() as report:
            both_open.wait()
            torch.compile(function, backend="npu")(torch.ones(3))
            both_open.wait()
        return ops(report)

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        assert list(pool.map(work, [lambda x: x.exp(), lambda x: x.log()])) == [{"exp"}, {"log"}]


def test_a_host_plan_with_no_kernels_is_not_taken_for_tritons():
    report = npu_inductor.explain(lambda x: torch.linalg.qr(x).Q, torch.ones(3, 3))
    assert (report.kernels, report.targets) == ([], ["host"])


def test_a_loop_has_a_strategy_and_a_reason():
    def halve(x):
        return torch.while_loop(lambda y: y.sum() > 1, lambda y: (y / 2,), (x,))

    report = npu_inductor.explain(halve, torch.ones(4))
    (loop,) = report.loops
    assert (loop.strategy, loop.reason) == ("host", "on the host it is a native loop, with no sync")
    assert "test_report.py:" in loop.location and report.to_dict()["loops"] == [vars(loop)]
    assert "loops: 1\n  host at " in str(report) and "<h2>Loops</h2>" in report.to_html()
