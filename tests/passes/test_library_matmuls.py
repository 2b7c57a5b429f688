"""What the library's matmul gets on the Triton targets: no bias where a kernel can add it, and aligned rows."""

import pytest
import torch
import torch.nn.functional as F
from support.harness import check
from torch import randn
from torch.fx.experimental.proxy_tensor import make_fx

from npu_inductor import driver, plan
from npu_inductor.ir.nodes import Call
from npu_inductor.options import Options
from npu_inductor.passes import align_matmuls
from npu_inductor.targets import selection


def calls(report):
    return [step for each in report.plans for step in each.steps if isinstance(step, plan.Call)]


@pytest.mark.parametrize(("target", "dynamic"), [("ascend", True), ("cuda", False)])
def test_a_kernel_that_reads_the_product_takes_its_bias(target, dynamic):
    def function(x, w, b):
        hidden = F.layer_norm(F.linear(F.gelu(F.linear(x, w, b)), w, b) + x, (16,))
        return F.linear(hidden, w, b)

    w, b = randn(16, 16) / 4, randn(16)
    more = [(randn(3, 7, 16), w, b)] * dynamic
    report = check(function, randn(2, 5, 16), w, b, more=more, target=target, dynamic=dynamic, kernels=2)
    assert [call.op for call in calls(report)] == ["aten.mm.default", "aten.mm.default", "aten.addmm.default"]


def test_factors_move_with_the_bias():
    def function(c, a, b):
        return torch.baddbmm(c, a, b, alpha=2, beta=-3).relu() + torch.baddbmm(c.log(), a, b, alpha=3, beta=0)

    report = check(function, randn(2, 1, 4), randn(2, 17, 5), randn(2, 5, 4), target="ascend", kernels=1)
    assert [call.op for call in calls(report)] == ["aten.bmm.default"] * 2


KEEPS_ITS_BIAS = {
    "in 16 bits, where the bias may cancel the product": (lambda x, w, b: F.linear(x, w, b).relu(), torch.bfloat16),
    "when the sum is a result too": (lambda x, w, b: ((y := F.linear(x, w, b)), y.relu()), torch.float32),
    "when only the library reads it": (lambda x, w, b: F.linear(x, w, b) @ w, torch.float32),
}


@pytest.mark.parametrize("name", KEEPS_ITS_BIAS)
def test_the_library_keeps_the_bias(name):
    function, dtype = KEEPS_ITS_BIAS[name]
    report = check(function, *(randn(shape, dtype=dtype) for shape in ((5, 8), (8, 8), 8)), target="ascend")
    assert calls(report)[0].op == "aten.addmm.default"


def test_the_bias_is_the_one_from_before_an_update():
    def function(x, w, b):
        y = F.linear(x, w, b)
        b.add_(1)
        return y * (w @ b)

    check(function, randn(5, 8), randn(8, 8), randn(8), target="ascend")


def library_operands(function, *shapes, trains=False):
    """Lists the shapes of the matrices of each library call, with nothing computed."""
    graph = make_fx(function, tracing_mode="fake")(*(torch.empty(shape, dtype=torch.bfloat16) for shape in shapes))
    graph.meta["trains"] = trains
    program = driver.optimise(graph, selection.choose("cuda", [], None, None), Options())
    return [[arg.shape for arg in step.args[-2:]] for step in program.steps if isinstance(step, Call)]


def test_a_vocabulary_is_aligned_where_that_pays():
    def logits(x, w):
        return x @ w.t()

    x, w, grad = (4096, 768), (50257, 768), (4096, 50257)
    assert library_operands(logits, x, w) == [[x, (768, 50256)], [x, (768, 1)]]
    assert library_operands(logits, (1, 768), w) == [[(1, 768), (768, 50257)]]
    assert library_operands(lambda g, w: g.exp() @ w, grad, w) == [[grad, w]]  # it would copy the weight
    both = library_operands(lambda g, x, w: (g @ w, g.t() @ x), grad, x, w, trains=True)
    assert sorted(both) == [[(4096, 50264), (50264, 768)], [(50264, 4096), x]]


@pytest.mark.parametrize(("depth", "dynamic"), [(13, False), (16, None)])
def test_aligned_products_are_right(depth, dynamic, monkeypatch):
    monkeypatch.setattr(align_matmuls, "_FLOPS_PER_BYTE", 0)
    monkeypatch.setattr(align_matmuls, "_LAUNCH_FLOPS", 0)

    def function(x, w, b):
        return F.linear(x, w, b).amax(-1), F.linear(x, w)

    def operands(rows):  # small integers, whose sums are exact in any order
        return [torch.randint(-3, 4, shape).bfloat16() for shape in ((rows, depth), (21, depth), (21,))]

    more = [operands(7), operands(9)] * (dynamic is None)
    report = check(function, *operands(5), more=more, target="cuda", dynamic=dynamic, backward=True)
    widths = {call.results.shape[1] for call in calls(report)}
    assert widths == ({16, 5} if depth == 16 else {16, 24})
