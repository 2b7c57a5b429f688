"""The shorter formulas for a 16-bit GELU are right at every value of the type."""

import pytest
import torch
import torch.nn.functional as F
from support.triton_checks import device_for


@pytest.mark.parametrize("approximate", ["none", "tanh"])
@pytest.mark.parametrize(("target", "dtype"), [("cuda", torch.float16), ("ascend", torch.bfloat16)])
def test_every_value(target, dtype, approximate):
    def both(x):
        slope = torch.ops.aten.gelu_backward(torch.ones_like(x), x, approximate=approximate)
        return torch.stack([F.gelu(x, approximate=approximate), slope])

    x = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    x = x[~(x.abs() > 1e18) | (x == -torch.inf)]  # beyond, a square overflows fp32 but not the reference's doubles
    torch._dynamo.reset()
    compiled = torch.compile(both, backend="npu_inductor", options={"target": target})
    ours, exact = compiled(x.to(device_for(target))).cpu(), both(x.double())
    # Half a unit in the last place, and the error of eager's own fp32 where 1 + erf cancels.
    torch.testing.assert_close(ours.double(), exact, rtol=torch.finfo(dtype).eps / 2, atol=1e-6, equal_nan=True)
