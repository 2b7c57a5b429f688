"""Matmul, convolution and attention, called directly and held against torch in float64."""

import ctypes
import itertools
import math
import platform

import pytest
import torch
import torch.nn.functional as F

from benchmarks.dense_calls import Dense, Epilogue

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
ON_X86 = platform.machine() == "x86_64"
# Register blocking differs with the instruction set, so the narrower one runs too where the CPU has both.
BUILDS = [["-march=native" if ON_X86 else "-mcpu=native"]]
if torch.backends.cpu.get_cpu_capability() == "AVX512":
    BUILDS.append(["-march=haswell"])


@pytest.fixture(scope="module", params=BUILDS, ids=" ".join)
def dense(request, tmp_path_factory):
    return Dense(tmp_path_factory.mktemp("dense"), "c++", request.param, threads=3)


@pytest.fixture(autouse=True)
def seeded_and_serial():
    """The kernels get their own thread count. torch's small reference ops are quickest on one."""
    torch.manual_seed(0)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def among_nans(values, order=None, gap=3, step=1):
    """The same values with their axes stored in `order`. Whatever reads between the rows meets NaN."""
    order = order or range(values.ndim)
    stored = values.permute(*order)
    width = stored.shape[-1] * step
    view = torch.full((*stored.shape[:-1], width + gap), math.nan, dtype=values.dtype)[..., :width:step]
    return view.copy_(stored).permute(*torch.tensor(order).argsort().tolist())


LAYOUTS = [
    lambda x: x,
    lambda x: x.mT.contiguous().mT,
    among_nans,
    lambda x: among_nans(x, (0, 2, 1)),
    lambda x: among_nans(x, step=2),
]


def assert_sums_close(actual, exact, magnitude):
    """`magnitude` is the sum of the terms' absolute values, which is what rounding errors scale with."""
    assert actual.shape == exact.shape
    assert ((actual - exact).abs() <= 5e-7 * magnitude).all()


def assert_product(actual, a, b):
    assert_sums_close(actual, a.double() @ b.double(), a.double().abs() @ b.double().abs())


class Recorder:
    """An epilogue that keeps what it is handed."""

    def __init__(self, *shape):
        self.values, self.visits = torch.zeros(shape), torch.zeros(shape, dtype=torch.int32)
        self.aligned = True
        self.epilogue = Epilogue(self.receive)

    def receive(self, _, batch, m0, m1, n0, n1, tile, ld):
        self.aligned &= n0 % 16 == 0 and ld % 16 == 0 and tile % 64 == 0 and m0 < m1 and n0 < n1
        words = (ctypes.c_float * ((m1 - m0) * ld)).from_address(tile)
        self.values[batch, m0:m1, n0:n1] = torch.frombuffer(words, dtype=torch.float32).view(-1, ld)[:, : n1 - n0]
        self.visits[batch, m0:m1, n0:n1] += 1

    def assert_complete(self, expected):
        assert self.aligned
        assert (self.visits == 1).all()
        assert torch.equal(self.values, expected)


MATMULS = [
    (1, 1, 1, 1), (0, 3, 4, 5), (2, 0, 4, 5), (2, 3, 0, 5), (2, 3, 4, 0), (1, 70, 90, 1), (5, 2, 17, 3), (1, 1, 64, 64),
    (1, 1, 2101, 131), (1, 3, 70, 4200), (2, 7, 130, 97), (1, 12, 300, 150), (1, 13, 48, 33), (1, 100, 1, 77),
    (1, 40, 3, 130), (3, 29, 83, 401), (1, 530, 70, 40), (1, 200, 401, 50), (1, 31, 150, 801), (1, 5, 19, 9001),
]  # fmt: skip


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", MATMULS, ids=str)
def test_matmul_in_every_layout(dense, shape, dtype):
    batch, m, n, k = shape
    a, b = torch.randn(batch, m, k).to(dtype), torch.randn(batch, k, n).to(dtype)
    exact, magnitude = a.double() @ b.double(), a.double().abs() @ b.double().abs()
    rights = [layout(b) for layout in LAYOUTS]
    for left in (layout(a) for layout in LAYOUTS):
        assert_sums_close(dense.matmul(left, b, packed=True)(), exact, magnitude)
        for right in rights:
            assert_sums_close(dense.matmul(left, right)(), exact, magnitude)


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_matmul_with_every_tile_shape(dense, dtype):
    for m, n in itertools.product(range(1, 14), (5, 32, 41, 64)):
        a, b = torch.randn(1, m, 10).to(dtype), torch.randn(1, 10, n).to(dtype)
        assert_product(dense.matmul(a, b, packed=True)(), a, b)


def test_matmul_of_broadcast_operands(dense):
    for axis in range(3):
        a, b = (x.narrow(axis, 0, 1).expand(x.shape) for x in (torch.randn(4, 20, 33), torch.randn(4, 33, 18)))
        assert_product(dense.matmul(a, b)(), a, b)


@pytest.mark.parametrize("shape", [(1, 515, 700, 200), (1, 2, 4200, 1003)], ids=str)
def test_matmul_with_large_weights(dense, shape):
    batch, m, n, k = shape
    a, b = torch.randn(batch, m, k), torch.randn(batch, k, n)
    for packed in (False, True):
        assert_product(dense.matmul(a, b, packed)(), a, b)


@pytest.mark.parametrize("packed", [False, True])
def test_long_sums_are_blocked(dense, packed):
    a, b = torch.full((1, 16, 300_000), 0.1), torch.ones(1, 300_000, 16)
    torch.testing.assert_close(dense.matmul(a, b, packed)(), torch.full((1, 16, 16), 30_000.0), rtol=1e-5, atol=0)


@pytest.mark.parametrize("shape", [(2, 3, 4, 0), (1, 1, 2101, 131), (2, 530, 201, 140), (1, 5, 19, 9001)], ids=str)
@pytest.mark.parametrize("packed", [False, True])
def test_matmul_hands_over_each_element_once(dense, shape, packed):
    batch, m, n, k = shape
    a, b, recorder = torch.randn(batch, m, k), torch.randn(batch, k, n), Recorder(batch, m, n)
    dense.matmul(a, b, packed, recorder.epilogue)()
    recorder.assert_complete(dense.matmul(a, b, packed)())


# method, input, output channels, kernel, stride, padding, dilation
CONVOLUTIONS = [
    ("direct", (2, 3, 37, 41), 64, (7, 7), (2, 2), (3, 3), (1, 1)),
    ("direct", (1, 70, 9, 11), 300, (3, 3), (1, 1), (1, 1), (1, 1)),
    ("direct", (3, 19, 12, 7), 21, (2, 4), (3, 1), (0, 5), (2, 3)),
    ("direct", (2, 400, 9, 9), 130, (1, 1), (1, 1), (0, 0), (1, 1)),
    ("direct", (2, 33, 9, 8), 17, (1, 1), (2, 2), (0, 0), (1, 1)),
    ("direct", (1, 5, 4, 4), 3, (1, 1), (1, 1), (2, 1), (1, 1)),
    ("direct", (1, 1, 1, 1), 1, (5, 5), (1, 1), (4, 4), (1, 1)),
    ("direct", (1, 3, 32, 48), 40, (16, 16), (16, 16), (0, 0), (1, 1)),
    ("direct", (0, 3, 8, 8), 4, (3, 3), (1, 1), (1, 1), (1, 1)),
    ("direct", (2, 64, 14, 14), 64, (3, 3), (1, 1), (1, 1), (1, 1)),
    ("direct", (3, 37, 7, 9), 150, (3, 3), (1, 1), (1, 1), (1, 1)),
    ("direct", (1, 20, 5, 131), 9, (3, 3), (1, 1), (0, 3), (1, 1)),
    ("direct", (1, 800, 1, 3), 70, (3, 3), (1, 1), (1, 1), (1, 1)),
    ("depthwise", (2, 115, 13, 10), 115, (3, 3), (1, 1), (1, 1), (1, 1)),
    ("depthwise", (1, 7, 20, 21), 7, (5, 2), (2, 3), (4, 0), (2, 1)),
    ("depthwise", (1, 20, 9, 37), 20, (3, 3), (2, 2), (1, 1), (1, 1)),
    ("depthwise", (2, 33, 6, 150), 33, (2, 10), (1, 1), (1, 4), (3, 1)),
    ("depthwise", (1, 1100, 4, 5), 1100, (7, 7), (1, 1), (3, 3), (1, 1)),
]


@pytest.mark.parametrize("gap", [0, 3])
@pytest.mark.parametrize("case", CONVOLUTIONS, ids=str)
def test_convolution(dense, case, gap):
    method, shape, out_channels, kernel, *geometry = case
    groups = shape[1] if method == "depthwise" else 1
    x = among_nans(torch.randn(shape), (0, 2, 3, 1), gap)
    weight = torch.randn(out_channels, shape[1] // groups, *kernel)
    out = dense.convolution(x, weight, *geometry, method)()
    exact = F.conv2d(x.double(), weight.double(), None, *geometry, groups)
    magnitude = F.conv2d(x.abs(), weight.abs(), None, *geometry, groups)
    assert_sums_close(out, exact, magnitude)

    rows = out.permute(0, 2, 3, 1).reshape(1, -1, out_channels)
    recorder = Recorder(*rows.shape)
    dense.convolution(x, weight, *geometry, method, recorder.epilogue)()
    recorder.assert_complete(rows)


def test_pointwise_convolution_of_a_cropped_image(dense):
    x, weight = torch.randn(2, 9, 9, 20).permute(0, 3, 1, 2), torch.randn(8, 20, 1, 1)
    for crop in (x[:, :, :5], x[:, :, :, :5]):
        out = dense.convolution(crop, weight, (1, 1), (0, 0), (1, 1), "direct")()
        torch.testing.assert_close(out, F.conv2d(crop, weight))


def make_mask(kind, batch, heads, queries, keys):
    shapes = {"keys": (batch, 1, 1, keys), "queries": (1, heads, queries, 1), "full": (batch, heads, queries, keys)}
    mask = torch.randn(shapes[kind])
    mask[torch.rand_like(mask) < 0.3] = -math.inf
    mask[0, 0, 0] = -math.inf  # a whole row
    mask[-1, -1, -1, : keys * 2 // 3] = -math.inf  # whole blocks, before any key is seen
    return mask


# batch, heads, KV heads, queries, keys, features
ATTENTIONS = [
    (1, 1, 1, 1, 1, 1), (2, 4, 2, 1, 450, 64), (2, 2, 2, 5, 33, 21), (2, 3, 1, 7, 7, 32), (1, 2, 2, 197, 197, 64),
    (2, 2, 1, 70, 401, 19), (1, 2, 2, 260, 50, 80), (1, 1, 1, 3, 200, 130),
]  # fmt: skip
FLASH = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
FLASH_BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", ATTENTIONS, ids=str)
def test_attention_and_its_backward(dense, shape, dtype):
    batch, heads, kv_heads, queries, keys, features = shape
    sizes = [(heads, queries), (kv_heads, keys), (kv_heads, keys), (heads, queries)]
    q, k, v, upstream = (among_nans(torch.randn(batch, *size, features).to(dtype), (0, 2, 1, 3)) for size in sizes)
    # Sums are in fp32, so a narrower result is off by little more than its own rounding.
    close = {"rtol": torch.finfo(dtype).eps + 1e-5, "atol": 1e-5, "check_dtype": False}
    variants = [
        (None, False, None),
        (None, True, 0.2),
        ("keys", False, None),
        ("queries", False, None),
        ("full", True, -0.1),
    ]
    for kind, causal, scale in variants:
        mask = kind and make_mask(kind, batch, heads, queries, keys).to(torch.float32 if kind == "keys" else dtype)
        options = {"attn_mask": kind and mask.double(), "scale": scale}
        wide = [tensor.double() for tensor in (q, k, v)]
        out, logsumexp = dense.attention(q, k, v, mask, causal, scale)()
        # Eager scales after its causal mask, which a negative scale would turn into +inf.
        sign = -1 if scale and scale < 0 else 1
        options["scale"], wide[0] = scale and abs(scale), sign * wide[0]
        torch.testing.assert_close((out, logsumexp), FLASH(*wide, 0.0, causal, **options), **close)

        gradients = dense.attention_backward(upstream, q, k, v, out, logsumexp, mask, causal, scale)()
        exact = FLASH_BACKWARD(upstream.double(), *wide, out.double(), logsumexp.double(), 0.0, causal, **options)
        torch.testing.assert_close(gradients, [sign * exact[0], *exact[1:]], **close)


@pytest.mark.parametrize("hidden", [-math.inf, torch.finfo().min])
@pytest.mark.parametrize(("queries", "heads"), [(1, 8), (5, 14), (20, 2)])
def test_attention_never_reads_the_keys_that_a_mask_hides(dense, queries, heads, hidden):
    """With one head of keys, the threads share them. 14 heads of 5 queries are more than one block."""
    q, k, v = torch.randn(1, heads, queries, 40), torch.randn(1, 1, 2000, 40), torch.randn(1, 1, 2000, 40)
    mask = torch.randn(queries, 2000)
    mask[:, :48] = mask[:, 320:352] = mask[:, 1501:] = hidden
    wanted = FLASH(q, k, v, attn_mask=mask)
    for x in (k, v):
        x[:, :, :48] = x[:, :, 320:352] = x[:, :, 1504:] = math.nan
    torch.testing.assert_close(dense.attention(q, k, v, mask)(), wanted)


@pytest.mark.parametrize("queries", [2, 20])
def test_a_row_that_is_all_the_lowest_number_sees_every_key_as_in_eager(dense, queries):
    q, k, v = torch.randn(1, 1, queries, 8), torch.randn(1, 1, 300, 8), torch.randn(1, 1, 300, 8)
    mask = torch.full((queries, 300), torch.finfo().min)
    mask[1:, :5] = 0
    torch.testing.assert_close(dense.attention(q, k, v, mask)(), FLASH(q, k, v, attn_mask=mask))


@pytest.mark.parametrize("queries", [2, 20])
def test_attention_keeps_a_nan_in_its_own_row(dense, queries):
    q, k, v = torch.randn(1, 1, queries, 8), torch.randn(1, 1, 300, 8), torch.randn(1, 1, 300, 8)
    q[0, 0, 1, 3] = math.nan
    out, _ = dense.attention(q, k, v)()
    torch.testing.assert_close(out, torch.softmax(q @ k.mT * 8**-0.5, -1) @ v, equal_nan=True)


@pytest.mark.parametrize("queries", [2, 20])
def test_attention_to_no_keys_is_zero(dense, queries):
    nothing = torch.empty(1, 2, 0, 8)
    out, _ = dense.attention(torch.randn(1, 2, queries, 8), nothing, nothing)()
    assert (out == 0).all()
