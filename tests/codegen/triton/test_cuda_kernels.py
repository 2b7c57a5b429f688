"""The same kernels with a GPU's tiles. They run on a GPU if there is one, and otherwise in the interpreter."""

import pytest
import torch
import triton
from support.kernel_cases import CASES, DYNAMIC, randn
from support.triton_checks import assert_compiles_for_sm90, run
from triton.backends.compiler import GPUTarget

from npu_inductor.errors import BufferOverflow
from npu_inductor.runtime import torch_internals
from npu_inductor.runtime.triton import compiler, cuda

# Compiling for sm_90 is slow, so without a GPU one case stands for each form of the emitter's code.
FORMS = (
    "scalar transposed_flags padded_column bfloat bytes int32_division shifts masked_softmax sum_of_all empty_rows "
    "extremes counts max_pool long_scan column_scan rows_added elements_added last_write_wins"
)


@pytest.mark.parametrize("name", CASES if torch.cuda.is_available() else FORMS.split())
def test_static_sizes(name):
    case = CASES[name]
    plan, _ = run(case.function, case.args, target="cuda", **case.tolerances or {})
    assert_compiles_for_sm90(plan)


@pytest.mark.parametrize("name", ["softmax", "gathered"])
def test_dynamic_sizes(name):
    function, calls = DYNAMIC[name]
    assert_compiles_for_sm90(run(function, *calls, target="cuda", dynamic=True)[0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("reduce", ["amax", "amin"])
def test_atomic_extremes_keep_a_nan_of_either_sign(reduce, dtype):
    x, source = randn(9, 5).to(dtype), randn(60, 5).to(dtype)
    x[:4, 0] = source[:4, 1] = torch.tensor([torch.nan, -torch.nan, torch.inf, -torch.inf])
    index = (torch.arange(60) % 8)[:, None].expand(60, 5)
    plan, _ = run(lambda x, i, s: x.scatter_reduce(0, i, s, reduce), (x, index, source), target="cuda", rtol=0, atol=0)
    assert "atomic" in plan.kernels[-1].source
    assert_compiles_for_sm90(plan)


def test_a_launch_hands_tritons_launcher_what_triton_itself_would(monkeypatch):
    """We call it directly, which is faster. A stand-in for it records both calls."""
    (spec,) = run(lambda x: x * 2, (randn(99),), target="cuda", dynamic=True)[0].kernels
    built, calls, build = [], [], compiler.build

    def build_unloaded(*args):
        kernel, tail = build(*args, target=GPUTarget("cuda", 90, 32))
        kernel.module, kernel.function, kernel._run = 1, 77, lambda *given: calls.append(given)
        built.append((kernel, tail))
        return kernel, tail

    monkeypatch.setattr(compiler, "build", build_unloaded)
    monkeypatch.setattr(torch_internals, "cuda_queries", lambda: (lambda: 0, lambda index: 55))
    launch, x = cuda.build(spec.source, spec.name, spec.signature, spec.constants, 0, 2048), randn(99)
    for start, length in [(0, 96), (1, 96), (0, 97), (0, 32)]:
        launch(3, [x[start:], x, length])
    assert [kernel.asm["ttir"].split("tt.func")[1].count("divisibility") for kernel, _ in built] == [3, 2, 2]
    kernel, tail = built[0]
    kernel[3, 1, 1](x.data_ptr(), x.data_ptr(), 32, *tail, stream=55)
    ours, theirs = calls[-2:]
    assert (ours[:6], ours[9:]) == (theirs[:6], theirs[9:]) and kernel.metadata.num_warps == spec.constants[
        "WARPS"
    ] == 4


def test_a_product_too_large_for_this_gpu_is_an_overflow(monkeypatch):
    """The launcher then tries smaller tiles, and tuning leaves it out."""

    class TooLarge:
        @property
        def run(self):
            raise triton.OutOfResources(200 << 10, 99 << 10, "shared memory")

    monkeypatch.setattr(compiler, "build", lambda *args: (TooLarge(), ()))
    monkeypatch.setattr(torch_internals, "cuda_queries", lambda: (lambda: 0, lambda index: 55))
    with pytest.raises(BufferOverflow, match="shared memory"):
        cuda.build("tl.dot", "product", {"a": "*fp16"}, {}, -1, 2048)


def test_doubles_and_the_math_library():
    def function(x, y):
        return torch.erfc(x) + torch.lgamma(y) * 0.1 + x.fmod(y) + x.round() + torch.where(x > 1e-300, -0.0, x).sqrt()

    plan, _ = run(function, (randn(99).double(), randn(99).double()), target="cuda", rtol=1e-13, atol=1e-13)
    assert_compiles_for_sm90(plan)
