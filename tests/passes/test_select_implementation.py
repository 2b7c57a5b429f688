"""Contractions are typed on every target, and who computes one is chosen after fusion."""

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

from npu_inductor import driver, pipeline
from npu_inductor.frontend.lower.graph import lower
from npu_inductor.ir.buffers import Buffer
from npu_inductor.ir.contractions import Attention, Contraction, Convolution, Lambda, Matmul
from npu_inductor.ir.nodes import Call, Program
from npu_inductor.ir.steps import Origin
from npu_inductor.ir.tools.interpreter import interpret
from npu_inductor.ir.tools.printer import show
from npu_inductor.ir.values import Parameter, cast, op
from npu_inductor.options import Options
from npu_inductor.passes import Context
from npu_inductor.runtime.executor import Executable
from npu_inductor.targets import host, selection

HEADS = torch.randn(1, 2, 5, 8)
OPS = {
    Matmul: (F.linear, torch.randn(3, 4), torch.randn(5, 4), torch.randn(5)),
    Convolution: (F.conv2d, torch.randn(1, 2, 5, 5), torch.randn(3, 2, 2, 2), torch.randn(3)),
    Attention: (F.scaled_dot_product_attention, HEADS, HEADS + 1, HEADS - 1, torch.randn(5, 5)),
}


@pytest.mark.parametrize("name", ["host", "ascend", "cuda"])
@pytest.mark.parametrize("kind", OPS)
def test_every_target_has_the_node_and_chooses_later(kind, name):
    function, *args = OPS[kind]
    graph, target = (
        make_fx(lambda *args: function(*args), tracing_mode="fake")(*args),
        selection.choose(name, [], None, None),
    )
    (step,) = (step for step in lower(graph, target, Options(), {}).steps if isinstance(step, Contraction))
    assert type(step) is kind and step.library
    if kind is Convolution and target.convolves_channels_last:
        assert step.epilogue is None and step.library.args[2] is None  # a kernel adds the bias
    else:
        assert (step.score_mod if kind is Attention else step.epilogue).captured[0].buffer.shape == args[-1].shape
    program = driver.optimise(graph, target, Options())
    chosen = [type(step) for step in program.steps if isinstance(step, Call | Contraction)]
    assert chosen == [kind if target.has_routines else Call]
    torch.testing.assert_close(interpret(program, args)[0], function(*args), rtol=1e-4, atol=1e-4)


def test_operands_of_two_types_with_a_prologue_and_an_epilogue():
    x, weight, scale = torch.randn(1, 3, 8), torch.randint(-9, 9, (1, 8, 5), dtype=torch.int8), torch.rand(5)
    a, b, s, out = (
        Buffer(name, value.dtype, tuple(value.shape), value.stride(), value.device).whole
        for name, value in (("a", x), ("b", weight), ("s", scale), ("out", torch.empty(1, 3, 5).half()))
    )
    dequantise = Lambda(cast(Parameter(0, torch.int32), torch.float32) * Parameter(1, torch.float32), (s,))
    relu = Lambda(op("maximum", Parameter(0, torch.float32), 0))
    step = Matmul(a=a, b=b, out=out, prologue=dequantise, epilogue=relu, origins=(Origin("aten.mm.default"),))
    program = Program((a.buffer, b.buffer, s.buffer), (), (step,), (out,))
    assert "prologue=(lambda x0, x1=s: mul(cast(x0), x1))" in show(program)
    context = Context(host.describe(), Options())
    program = driver.run_passes(program, pipeline.PORTABLE, context)
    wanted = ((x @ (weight * scale)).relu().half(),)
    torch.testing.assert_close(interpret(program, (x, weight, scale)), wanted)
    torch.testing.assert_close(Executable(*driver._emit(program, context)).function()(x, weight, scale), wanted)
