"""Loops stay on the device: unrolled, in a while node, or several predicated trips to a replay."""

import torch
from support.device_checks import capture, compile_it, cond, run, same, spent, to_npu
from torch._higher_order_ops.scan import scan as torch_scan


def scan(body, state, xs):
    if torch.compiler.is_compiling():
        return torch_scan(body, state, xs)
    rows = []
    for x in xs:
        state, row = body(state, x)
        rows.append(row)
    return state, torch.stack(rows)


def recurrent(h, xs, w, flag):
    def trip(h, x):
        h = cond(x.sum() > 0, lambda: (h @ w + x).tanh(), lambda: h.softmax(-1))
        return h, h.sum(-1)

    return cond(flag, lambda: scan(trip, h, xs)[1], lambda: xs.sum(-1))


def recurrent_call(length=3, flag=True):
    return torch.randn(2, 4), torch.randn(length, 2, 4), torch.randn(4, 4), torch.tensor(flag)


def test_a_scan_in_a_branch_and_around_one_is_one_replay(stack):
    compiled, _, costs = run(recurrent, [recurrent_call(flag=flag) for flag in (True, False, True)])
    assert {(cost.graph_replays, cost.host_syncs) for cost in costs} == {(1, 0)}
    args, later = to_npu(recurrent_call(flag=False)), recurrent_call()
    graph, out = capture(compiled, *args)
    for held, value in zip(args, later):
        held.copy_(value)
    graph.replay()
    same(out, recurrent(*later))


def test_a_scan_of_dynamic_length_is_one_replay():
    def function(h, xs, w):
        return scan(lambda h, x: ((h @ w + x).tanh(), h * 2), h, xs)

    compiled = compile_it(function, dynamic=True)
    for length in (3, 5):
        for _ in range(3):
            args = recurrent_call(length)[:3]
            got, cost = spent(compiled, *to_npu(args))
            same(got, function(*args))
        assert (cost.graph_replays, cost.host_syncs) == (1, 0)
