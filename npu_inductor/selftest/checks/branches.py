"""Checks each strategy for `torch.cond`, and loops, as they run directly, are captured and are replayed."""

import functools

import torch
from torch import Tensor, randn

from npu_inductor.runtime.device_graphs import capture
from npu_inductor.runtime.triton.faults import check_faults
from npu_inductor.selftest.harness import Check, Function, Harness, Outputs, Skip, cond, while_loop

# The first call runs directly and the second captures, so each side is also replayed after the other.
_SIGNS = (1, -1, 1, -1, -1, 1)
_LIBRARY = 2e-2  # vendors' libraries may multiply fp32 at a lower precision


def needs_nodes(harness: Harness) -> None:
    harness.needs_graphs()
    if not capture.probe_nodes(harness.device):
        raise Skip("a trial capture of a conditional node fails, so a branch with library calls costs a sync")


def _kernels(x: Tensor, w: Tensor) -> Tensor:
    return cond(x.sum() > 0, lambda x: x.softmax(-1), lambda x: x - x.mean(0), x)


def _matmul(x: Tensor, w: Tensor) -> Tensor:
    return cond(x.sum() > 0, lambda x, w: (x @ w).relu(), lambda x, w: x.softmax(-1), x, w)


def _nested(x: Tensor, w: Tensor) -> Tensor:
    def inner(x: Tensor, w: Tensor) -> Tensor:
        return cond(w[0, 0] > 0, lambda x, w: x @ w, lambda x, w: x.softmax(0), x, w)

    return cond(x.sum() > 0, inner, lambda x, w: (x @ w).tanh(), x, w)


def _select(x: Tensor, w: Tensor) -> Tensor:
    return cond(x.sum() > 0, lambda x: x.abs().sqrt(), lambda x: x * 2, x)


def _strategy(strategy: str, function: Function, harness: Harness) -> None:
    if strategy == "node":
        needs_nodes(harness)
    elif strategy == "kernel":
        harness.needs_graphs()
    calls = [(randn(33, 64) + sign, randn(64, 64) / 8) for sign in _SIGNS]
    tolerance = None if function in (_kernels, _select) else _LIBRARY
    report = harness.compare(function, *calls, tolerance=tolerance, options={"branches": strategy})
    used = {branch["strategy"] for branch in report.to_dict()["branches"]}
    if strategy != "auto" and used != {strategy}:
        raise AssertionError(f"the strategy {strategy} was asked for, and the report has {used}")


def _side_not_taken(harness: Harness) -> None:
    """Asserts that a bad index raises nothing on the side that is not taken."""

    def lookup(table: Tensor, ids: Tensor) -> Tensor:
        return cond(ids.amax() < 9, lambda t, i: t[i], lambda t, i: t[:3].softmax(-1), table, ids)

    harness.compare(lookup, *[(randn(9, 64), torch.tensor([1, 4 if sign > 0 else 10**9, 3])) for sign in _SIGNS])
    check_faults()


def _backward(harness: Harness) -> None:
    def function(x: Tensor) -> Tensor:
        return cond(x.sum() > 0, lambda x: x.log_softmax(-1), lambda x: x * x.mean(0), x)

    harness.compare(function, *[((randn(33, 64) + sign).requires_grad_(),) for sign in _SIGNS])


def _loop(harness: Harness) -> None:
    def halve(x: Tensor, trips: Tensor) -> Outputs:
        return while_loop(lambda x, n: x.amax() > 1, lambda x, n: (x / 2, n + 1), x, trips)

    harness.compare(halve, *[(torch.rand(33, 64) * top, torch.tensor(0)) for top in (6, 0.5, 100, 3)])


def _replayed_loop(harness: Harness) -> None:
    """Checks a loop that is no one kernel: a while node, or several trips to a replay."""

    def power(x: Tensor, w: Tensor, trips: Tensor) -> Outputs:
        return while_loop(lambda x, n: n > 0, lambda x, n: ((x @ w).tanh(), n - 1), x, trips)

    calls = [(randn(33, 64), randn(64, 64) / 8, torch.tensor(trips)) for trips in (3, 0, 11, 8)]
    harness.compare(power, *calls, tolerance=_LIBRARY, options={"matmul": "library"})


CHECKS: dict[str, Check] = {
    "select": functools.partial(_strategy, "auto", _select),
    "kernel": functools.partial(_strategy, "kernel", _kernels),
    "node": functools.partial(_strategy, "node", _matmul),
    "nested nodes": functools.partial(_strategy, "node", _nested),
    "host": functools.partial(_strategy, "host", _matmul),
    "side not taken": _side_not_taken,
    "backward": _backward,
    "loop": _loop,
    "replayed loop": _replayed_loop,
}
