"""Each construct becomes one graph, and gives what the unconverted function gives."""

import collections
import copy
import dataclasses
import functools
import math
import pickle

import pytest
import torch
from torch import nn

import npu_inductor
from npu_inductor import autograph
from npu_inductor.backend import backend

INPUTS = [torch.tensor(row) for row in ([1.0, 2.0, 3.0], [-1.0, -2.0, 0.5], [0.1, 0.2, -0.1], [40.0, 1.0, 90.0])]
CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


@case
def if_elif_else(x):
    if x.sum() > 5:
        y = x * 2
    elif x.sum() > 0:
        y = x
    else:
        y = x.cos()
    return y + 1


@case
def expressions(x):
    a, b = x.sum(), x.max()
    y = x.sin() if a > 0 and not b > 50 else x
    z = y * 2 if 0 < a < 3 or b < 1 else y
    return z, (a > 0) and (b > 1), not a > 0


@case
def items(x):
    top = x.max().item()
    if top > 1 and bool(x.min() > 0):
        x = x * top
    if int(x.argmax()) == 2:
        x = x + float(x.min())
    return x


@case
def numbers_as_state(x):
    trips, scale, total = 0, 1, 0
    while x.abs().sum() > 1 and trips < 5:
        x, trips, scale = x * 0.5, trips + 1, scale * 0.1
        total += x.sum()
    return x * scale + total, trips


@case
def break_and_continue(x):
    n = 0
    while True:
        n += 1
        x = x * 0.7
        if x.abs().max() < 0.5:
            break
        if n % 2 == 0:
            continue
        x = x - 0.01
    return x, n


@case
def tensor_bound(x):
    for i in range((x > 0.15).sum()):
        x = x + i
    return x


@case
def long_range_with_break(x):
    for step in range(10_000):  # noqa: B007
        x = x * 0.5
        if x.norm() < 0.1:
            break
    else:
        x = x + 100
    return x, step


@case
def return_from_layers(x):
    for depth, layer in enumerate([torch.sin, lambda t: torch.cat([t, t]), torch.exp]):
        x = layer(x)
        if x.sum() > 1.5:
            return {"score": x.mean(), "depth": depth}
    return {"score": x.sum(), "depth": -1}


@case
def range_that_indexes_a_list(x):
    layers = [torch.sin, torch.cos, torch.tanh, torch.exp]
    for i in range(len(layers)):
        x = layers[i](x)
        if x.sum() > 2:
            break
    return x


@case
def return_from_nested_loops(x):
    while x.abs().sum() < 100:
        for _ in range(2):
            x = x * 2
            if x[0] < -5:
                return x - 1
    return x


@case
def set_on_one_side(x):
    positive = x.sum() > 0
    if positive:
        y = x.sin()
    if positive:
        return y * 2
    return x


@case
def layouts_and_views(x):
    square = x[:, None] * x.cos()
    first, second = square[0], square[1]
    if x.sum() > 0:  # noqa: SIM108
        y = square.t() + first
    else:
        y = second.expand(3, 3)
    return y


@case
def cache_updates(x):
    cache, count = torch.zeros(4, 3), torch.tensor(0)
    row = cache[3]
    if x.sum() > 0:
        cache[3] = x
    while count < (x > 0).sum():
        cache.index_copy_(0, count[None].clone(), x[None] * 2)
        count += 1
    return cache + row, count


@case
def updates_in_containers(x):
    sums = [torch.zeros(3), torch.ones(3)]
    if x.sum() > 0:
        sums[1] -= x
    return sums


@case
def counter_as_index(x):
    out = torch.zeros(3)
    for i in range((x > 0).sum()):
        out[i] = x[i] * 2
    return out


@case
def counter_among_indices(x):
    out = torch.zeros(2, 3, 4)
    for t in range((x > 0).sum()):
        out[:, t] = x[None, t]
        out[..., t - 1] += out[0, :, t] * 0.5
    return out


@case
def filled_part(x):
    out = torch.zeros(2, 9)
    for t in range(9):
        x = x * 0.5
        out[:, t] = x[:2]
        if x.norm() < 0.3:
            break
    top = x.argmax()
    return out[:, : t + 1], out[1, top - 1 :], out[:, top : -top - 1], out[:, top - 1]


@case
def converges(x):
    previous = None
    for _ in range(30):
        x = x * 0.5
        if previous is not None and torch.allclose(x, previous, atol=1e-2):
            break
        previous = x
    return x * 2 if x.sign().equal(torch.ones(3)) else x


@case
def any_all_and_in(x):
    rows, top = [x, x - 1], x.argmax()
    if any(row.sum() > 5 for row in rows) or all(x < 0.15):
        x = x + 1
    if all(x[k] > 0 for k in [top, top * 9] if k is top) and int(top) not in {0, 1}:
        x = x * 2
    if any(x[k] > -9 for k in (top, top + 9)):  # the second is never read
        x = x - 3
    return x, 1.0 in x, int(top) in range(1, 3)


@case
def bools_as_numbers(x):
    positive, large = (x.sum() > 0).item(), False
    if x.max() > 2:
        large = True
    y = x * 2 if positive == 0 else x
    return y.sin() if large is False else y, positive in (1, 2), positive > 0, positive is not True


@case
def not_a_number(x):
    log = x.detach().log().sum()
    value = log.item()
    return x if math.isfinite(log) else -x, math.isnan(value), value != value, max(0.5, value), min(1.0, value)


@case
def chosen_function(x):
    steps = [torch.sin, lambda t: t * 2, torch.cos]
    return steps[x.argmax().item() - 1](x) + steps[x.argmin()](x)


@case
def summed_results(x):
    a, b = x.sin(), x.cos()
    if x.sum() > 0:
        a, b = a * b, b * 2
    return a + b


@case
def none_until_found(x):
    found, depth = None, None
    for layer in (torch.sin, torch.exp):
        x = layer(x)
        if x.sum() > 2.9:
            found, depth = x * 2, x.argmax()
            break
    if found is None:
        found = -x
    return found, depth + 1 if depth is not None else x.argmin()


@case
def none_in_the_first_trip(x):
    previous = total = unused = None
    while x.abs().max() > 0.15 and (previous is None or (x - previous).norm() > 0.3):
        previous, x = x, x * 0.5
        total = x if total is None else total + x
        if x.dim() > 1:
            unused = x
    assert unused is None
    return x if total is None else x * total


Pair = collections.namedtuple("Pair", "low high")


@dataclasses.dataclass
class Box:
    pair: Pair
    label: str


def helper(x, limit=1.0):
    if x.max() > limit:
        return Box(Pair(x.min(), x), "box")
    return Box(Pair(x.sum(), -x), "box")


@torch.no_grad()
def detached(x):
    return x + 1 if x.sum() > 0 else x - 1


@case
def helpers(x):
    def local(t):
        return t if t.sum() > 0 else -t

    box = functools.partial(helper, limit=2.0)(local(x))
    return box.pair.low * box.pair.high + detached(x)


def counting(graphs, backend):
    def count(module, inputs):
        graphs.append(module)
        return torch._dynamo.lookup_backend(backend)(module, inputs)

    return count


@pytest.mark.parametrize("name", CASES)
def test_values(name):
    graphs = []
    compiled = torch.compile(autograph(CASES[name]), backend=counting(graphs, "eager"))
    for x in INPUTS:
        torch.testing.assert_close(compiled(x), CASES[name](x))
    assert len(graphs) == 1 and "higher_order" in graphs[0].code


def gradient(function, x):
    leaves = torch.utils._pytree.tree_leaves(function(x := x.clone().requires_grad_()))
    return torch.autograd.grad(sum(leaf.sin().sum() for leaf in leaves if torch.is_tensor(leaf)), x)


def with_slow(*quick):
    return [name if name in quick else pytest.param(name, marks=pytest.mark.slow) for name in CASES]


@pytest.mark.parametrize("name", with_slow("tensor_bound", "layouts_and_views", "summed_results"))
def test_gradients(name):
    compiled = torch.compile(autograph(CASES[name]), backend=backend, fullgraph=True)
    for x in INPUTS:
        torch.testing.assert_close(gradient(compiled, x), gradient(CASES[name], x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", with_slow("numbers_as_state", "cache_updates", "filled_part"))
def test_artifacts(name, tmp_path):
    served = npu_inductor.load(npu_inductor.export(autograph(CASES[name]), (INPUTS[0],), tmp_path / "case.npuz"))
    for x in INPUTS:
        torch.testing.assert_close(served(x), CASES[name](x))


def test_dynamic_sizes():
    graphs = []
    compiled = torch.compile(autograph(set_on_one_side), backend=counting(graphs, "aot_eager"), dynamic=True)
    for x in (torch.ones(3, 4), -torch.ones(5, 2)):
        torch.testing.assert_close(compiled(x), set_on_one_side(x))
    assert len(graphs) == 1


def test_dynamic_sizes_in_subscripts():
    def halves(x):
        rows, half = x.shape[0], x.shape[1] // 2
        y = x.clone()
        y[rows - 1 :, :half] += x[0, -half:]
        return y[..., half:], f"{x.dtype}", max(rows, half)

    graphs = []
    compiled = torch.compile(autograph(halves), backend=counting(graphs, "eager"), dynamic=True)
    for x in (torch.randn(3, 4), torch.randn(5, 8), torch.randn(7, 6)):
        torch.testing.assert_close(compiled(x)[::2], halves(x)[::2])
    assert len(graphs) == 1


def test_an_artifact_with_dynamic_sizes(tmp_path):
    def function(x):
        return set_on_one_side(torch.cat([x, x * 2]))

    shapes = ({0: torch.export.Dim("rows", min=2, max=64)},)
    served = npu_inductor.load(
        npu_inductor.export(autograph(function), (torch.ones(3, 2),), tmp_path / "f.npuz", shapes)
    )
    for x in (torch.ones(3, 2), -torch.ones(4, 2), torch.ones(9, 2)):
        torch.testing.assert_close(served(x), function(x))


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm, self.__limit = nn.Linear(3, 3), nn.BatchNorm1d(3), 0.0
        self.register_buffer("taken", torch.tensor(0))

    def forward(self, x):
        if x.sum() > self.__limit:
            self.taken += 1
            x = self.norm(self.linear(x))
        return x


class Twice(Gate):
    def forward(self, x):
        return 2 * super().forward(x) if x.max() < 50 else x


def test_modules():
    model = nn.Sequential(Gate(), Twice())
    model[0].register_forward_hook(lambda module, args, result: result + 1)
    reference, converted, graphs = copy.deepcopy(model), autograph(model), []
    compiled = torch.compile(converted, backend=counting(graphs, "aot_eager"))
    with torch.no_grad():
        for x in INPUTS:
            batch = torch.stack([x, x * 0.5])
            torch.testing.assert_close(compiled(batch), reference(batch), rtol=1e-4, atol=1e-4)
    assert len(graphs) == 1
    torch.testing.assert_close(model.state_dict(), reference.state_dict())
    assert list(converted.state_dict()) == list(model.state_dict())
    assert all(ours is theirs for ours, theirs in zip(converted.parameters(), model.parameters()))
    assert type(model) is nn.Sequential and "forward" not in vars(model) and type(model[1]) is Twice
    assert not converted.eval().training and not model.training


class SetsItself(nn.Linear):
    """Takes its bias from the first batch, as ActNorm does."""

    def __init__(self):
        super().__init__(3, 3)
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, x):
        if self.calls.item() == 0:
            self.bias.data.copy_(-x)
            with torch.no_grad():
                self.weight.mul_(2)
        if x.sum() > 0:
            self.calls.data.add_(1)
        return super().forward(x)


def test_a_side_sets_parameters():
    model, graphs = SetsItself(), []
    reference, compiled = copy.deepcopy(model), torch.compile(autograph(model), backend=counting(graphs, "aot_eager"))
    for x in INPUTS:
        for each in (compiled, reference):
            each(x).square().sum().backward()
        torch.testing.assert_close(model.state_dict(), reference.state_dict())
        torch.testing.assert_close([p.grad for p in model.parameters()], [p.grad for p in reference.parameters()])
    assert len(graphs) == 1


def test_a_bound_method():
    method, x = Gate().eval().forward, torch.ones(2, 3)
    torch.testing.assert_close(torch.compile(autograph(method), backend="eager", fullgraph=True)(x), method(x))


def test_a_module_can_be_copied_and_pickled():
    converted = autograph(Gate().eval())
    for copied in (copy.deepcopy(converted), pickle.loads(pickle.dumps(converted))):
        assert type(copied) is type(converted) and copied.linear.weight is not converted.linear.weight


def test_the_report_names_the_users_lines():
    first = if_elif_else.__code__.co_firstlineno
    for options in ({}, {"target": "ascend", "dry_run": True}):
        report = npu_inductor.explain(autograph(if_elif_else), INPUTS[0], options=options)
        assert {branch.location for branch in report.branches} == {f"{__file__}:{first + k}" for k in (2, 4)}
        assert all(place.startswith(__file__) for kernel in report.kernels for place in kernel.locations)


def test_a_scalar_argument_is_not_compiled_in():
    def repeats(x, count):
        for _ in range(count.item()):
            x = x * 2
        return x

    graphs = []
    compiled = torch.compile(autograph(repeats), backend=counting(graphs, "eager"))
    for count in torch.arange(4):
        torch.testing.assert_close(compiled(INPUTS[0], count), repeats(INPUTS[0], count))
    assert len(graphs) == 1
