"""What can't be converted stays Python, runs right and is reported. So is a graph break without autograph."""

import inspect
import itertools
import json
import random
import traceback

import pytest
import torch

import npu_inductor
from npu_inductor import autograph
from npu_inductor.backend import backend

INPUTS = [torch.tensor([1.0, 2.0]), torch.tensor([-1.0, -2.0])]
LOG = []


def appends(x):
    if x.sum() > 0:
        LOG.append("taken")
    return x + 1


class Counter:
    def __init__(self):
        self.last = None


COUNTER = Counter()


def sets_an_attribute(x):
    if x.sum() > 0:
        COUNTER.last = "taken"
    LOG.append(COUNTER.last)
    COUNTER.last = None
    return x + 1


def draws_in_python(x):
    while x.abs().sum() < 30:
        x = x * (2 + random.random())
    return x


def dtypes_differ(x):
    return x.double() if x.sum() > 0 else x * 2


def tensor_or_number(x):
    return x.max() if x.sum() > 0 else 0


def updates_an_alias(x):
    y = x * 2 if x.sum() > 0 else x
    y += 1
    return x + y


def updates_an_alias_by_data(x):
    y = x * 2 if x.sum() > 0 else x
    y.data.add_(1)
    return x + y


def picks_a_list(x):
    left, right = [], []
    (left if x.sum() > 0 else right).append(1)
    return x + len(left)


def grows(x):
    while x.abs().sum() < 10:
        x = torch.cat([x, x])
    return x


def endless_iterator(x):
    for _ in itertools.count():
        x = x * 2
        if x.abs().sum() > 10:
            break
    return x


def late_binding(x):
    def get():
        return x

    if x.sum() > 0:
        x = x + 1
        x = get() * 2
    return x


def catches(x):
    try:
        if x.sum() > 0:
            raise ValueError("positive")
    except ValueError:
        x = -x
    return x + 1


def recurses(x):
    return x if x.abs().sum() < 1 else recurses(x / 2)


def skips_a_walrus(x):
    return x * top if x.sum() > 0 and (top := x.max()) > 1 else x


def filters(x):
    return [row for row in (x, x + 2) if row.sum() > 0]


def may_return_none(x):
    found = None
    if x.sum() > 0:
        found = x * 2
    return [each for each in (x, found) if each is not None]


exec("def no_source(x):\n    return x + 1 if x.sum() > 0 else x - 1", made := {})

STAYS_PYTHON = {
    appends: "side effect",
    sets_an_attribute: "side effect",
    draws_in_python: "random",
    dtypes_differ: "float64",
    tensor_or_number: "Python number",
    updates_an_alias: "updated in place",
    updates_an_alias_by_data: "updated in place",
    picks_a_list: "list",
    grows: "shape [4]",
    endless_iterator: "iterator",
    late_binding: "nested function",
    catches: "try",
    may_return_none: "`found` is None on some paths",
    recurses: "recurses",
    skips_a_walrus: ":=",
    filters: "comprehension",
    made["no_source"]: "source",
}


def outcome(function, x):
    LOG.clear()
    random.seed(0)
    return function(x), x, list(LOG)


@pytest.mark.parametrize("function", STAYS_PYTHON, ids=lambda function: function.__name__)
def test_it_stays_python(function):
    compiled = torch.compile(autograph(function), backend="eager")
    with npu_inductor.record() as report:
        for x in INPUTS:
            got, wanted = outcome(compiled, x.clone()), outcome(function, x.clone())
            torch.testing.assert_close(got[:2], wanted[:2])
            assert got[2] == wanted[2]
    found = report.graph_breaks[0]
    assert STAYS_PYTHON[function] in found.reason.partition("autograph left it")[2]
    assert found.location.startswith(function.__code__.co_filename)


def looks_up(x):
    return ["cat", "dog"][x.argmax().item()]


def tallies(x):
    counts, top = [0, 0], x.argmax().item()
    counts[top] += 1
    return counts


def pops(x):
    return ["cat", "dog"].pop(x.argmax().item())


def formats(x):
    return f"{x.argmax().item()} at {x.max().item():.1f}", str(x.argmin().item())


def compares_collections(x):
    positive = (x.sum() > 0).item()
    return [positive, 1] == [1, 1], 0 in (positive, 2), {"is": (positive,)} != {"is": (1,)}


@pytest.mark.parametrize("function", [looks_up, tallies, pops, formats, compares_collections])
def test_python_reads_a_number(function):
    compiled = torch.compile(autograph(function), backend="eager")
    with npu_inductor.record() as report:
        assert [compiled(x) for x in INPUTS] == [function(x) for x in INPUTS]
    assert report.graph_breaks[0].reason.startswith("A number that depends on a tensor")


def test_one_graph_is_refused_with_the_cause():
    with pytest.raises(Exception, match=r"autograph can't convert .*test_limits.py.*side effect"):
        torch.compile(autograph(appends), backend="eager", fullgraph=True)(INPUTS[0])
    with pytest.raises(npu_inductor.Error, match="side effect"):
        npu_inductor.export(autograph(appends), (INPUTS[0],), "unwritten.npuz")


def exits_early(x):
    for _ in range(3):
        x = x * 2
        if x.sum() > 3:
            break
    return x


def test_explain_gives_the_cause_of_compiling_nothing():
    line = inspect.getsourcelines(exits_early)[1] + 3
    for _ in range(2):  # Dynamo remembers that it gave up
        report = npu_inductor.explain(exits_early, INPUTS[0])
        (found,) = report.graph_breaks
        assert found.location == f"{__file__}:{line}" and "branching" in found.reason and "autograph" in found.advice
    assert "Nothing was compiled" in str(report) and "no tensor op" not in str(report)
    for shown in (str(report), report.to_html(), json.dumps(report.to_dict())):
        assert f"test_limits.py:{line}" in shown and "autograph" in shown


def test_other_breaks_do_not_point_to_autograph():
    def prints(x):
        print("a break")
        return x

    for _ in range(2):
        (found,) = npu_inductor.explain(prints, INPUTS[0]).graph_breaks
        assert "print" in found.reason and not found.advice


def checks(x):
    assert x.sum() < 100, "too large"
    if x[0] > 0:
        if x[1] < 0:
            raise ValueError("mixed signs")
        y = x * 2
    return y


def test_checks_are_made_by_kernels():
    compiled = torch.compile(autograph(checks), backend=backend, fullgraph=True)
    with npu_inductor.record() as report:
        torch.testing.assert_close(compiled(INPUTS[0]), INPUTS[0] * 2)
    assert not report.fallbacks
    failures = {"too large": [99.0, 9.0], "ValueError: mixed signs": [1.0, -1.0], "UnboundLocalError": [-1.0, 1.0]}
    for message, row in failures.items():
        with pytest.raises(RuntimeError, match=f"{message}.*test_limits.py"):
            compiled(torch.tensor(row))


def test_a_traceback_names_the_users_line():
    def fails(x):
        if x.sum() > 0:
            print("stays Python")
            x = x + [][0]
        return x

    with pytest.raises(IndexError) as caught:
        torch.compile(autograph(fails), backend="eager")(INPUTS[0])
    assert traceback.extract_tb(caught.tb)[-1].line == "x = x + [][0]"


@pytest.mark.parametrize("given", [3, torch.nn.Linear, torch.compile(appends, backend="eager")])
def test_bad_arguments(given):
    with pytest.raises(TypeError, match="autograph"):
        autograph(given)
