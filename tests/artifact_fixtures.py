"""The artifacts that every later release must open, and the models that they hold.

    python tests/artifact_fixtures.py

writes those of the current format version. Never run it for a version that has been released.
"""

import linecache
import os
from pathlib import Path

import torch

import npu_inductor
from npu_inductor.plan import FORMAT_VERSION

FOLDER = Path(__file__).parent / "artifacts" / "fixtures"
OPTIONS = {
    "host": {"target": "host"},
    "ascend": {"target": "ascend", "soc": "Ascend910B3", "cann_version": "9.1.0"},
    "cuda": {"target": "cuda"},
}
# This CANN has no conditional nodes, so Ascend's file has predicated kernels where CUDA's has trips in nodes.
DECODER_OPTIONS = OPTIONS | {"ascend": OPTIONS["ascend"] | {"cann_version": "8.5.0"}}
# As text with a made-up file name, because an artifact records the paths that its code came from.
SOURCE = """\
class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Parameter(torch.arange(80.0).view(10, 8).sin())
        self.weight = torch.nn.Parameter(torch.arange(64.0).view(8, 8).cos())
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, ids, *, shift):
        self.calls += 1
        x = torch.nn.functional.embedding(ids, self.table) + shift["by"]
        x = torch.cond(x.mean() > 0, lambda x: (x @ self.weight).softmax(-1), lambda x: x.tanh(), (x,))
        start = (torch.zeros((), dtype=torch.int64), x)
        _, x = torch.while_loop(lambda i, x: i < 3, lambda i, x: (i + 1, x * 0.5 + 1), start)
        return {"scores": x * self.calls, "ranked": [x.sum(-1).sort().values]}
"""
# From version 2 on. One step of decoding, with int8 weights, a cache that is updated in place, and each kind of loop.
DECODER_SOURCE = """\
from torch._higher_order_ops import scan


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("codes", (torch.arange(768.0).view(3, 16, 16).sin() * 127).to(torch.int8))
        self.register_buffer("scales", torch.linspace(0.001, 0.004, 48).view(3, 16, 1))
        self.register_buffer("keys", torch.zeros(1, 1, 48, 16))
        self.register_buffer("values", torch.zeros(1, 1, 48, 16))
        self.filter = torch.nn.Parameter(torch.arange(48.0).view(4, 4, 3).cos() / 4)

    def forward(self, x, position, trips):
        functional, zero = torch.nn.functional, torch.zeros((), dtype=torch.int64)
        q, k, v = (functional.linear(x, self.codes[n] * self.scales[n]).view(1, 1, 1, 16) for n in range(3))
        self.keys.index_copy_(2, position, k)
        self.values.index_copy_(2, position, v)
        visible = (torch.arange(48) <= position).view(1, 1, 1, 48)
        x = functional.scaled_dot_product_attention(q, self.keys, self.values, visible).view(4, 4)

        def decay(state, row):
            state = state * 0.5 + row
            return state, state.clone()

        def filtered(x):
            return functional.conv1d(x[None], self.filter, padding=1)[0].tanh()

        _, recurrence = scan(decay, torch.zeros(4), x)
        _, in_one_kernel = torch.while_loop(lambda i, x: i < trips, lambda i, x: (i + 1, x.cos()), (zero, x))
        _, predicated = torch.while_loop(lambda i, x: i < trips, lambda i, x: (i + 1, filtered(x)), (zero, x))
        counted, _ = scan(lambda state, row: (filtered(state + row), state.sum()), torch.zeros(4, 4), x)
        return recurrence, in_one_kernel, predicated, counted
"""


def model(source=SOURCE):
    linecache.cache["model.py"] = (len(source), None, source.splitlines(keepends=True), "model.py")
    scope = {"torch": torch, "__name__": __name__}
    exec(compile(source, "model.py", "exec"), scope)
    return scope["Model"]()


def main():
    os.environ["NPU_INDUCTOR_ISA"] = "sse2"  # so that any x86-64 machine runs the stored library itself
    shapes = {"ids": {0: torch.export.Dim("count", min=1, max=100)}, "shift": {"by": None}}
    step = (torch.ones(1, 16), torch.tensor([0]), torch.tensor(2))
    for target, options in OPTIONS.items():
        first, second = (FOLDER / f"v{FORMAT_VERSION}_{name}.npuz" for name in (target, f"decoder_{target}"))
        npu_inductor.export(model(), (torch.arange(4),), first, shapes, options, {"shift": {"by": torch.ones(8)}})
        npu_inductor.export(model(DECODER_SOURCE), step, second, options=DECODER_OPTIONS[target])
        for path in (first, second):
            print(path.name, path.stat().st_size, "bytes")


if __name__ == "__main__":
    main()
