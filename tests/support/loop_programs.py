"""Recurrences and small loops. Outside `torch.compile` they are plain Python: eager's ops compile at each call."""

import torch
from torch._higher_order_ops import map as map_module
from torch._higher_order_ops.associative_scan import associative_scan_op
from torch._higher_order_ops.scan import scan as torch_scan
from torch.utils import _pytree as pytree


def scan(body, state, xs, reverse=False):
    if torch.compiler.is_compiling():
        return torch_scan(body, state, xs, reverse=reverse)
    order, history = slice(None, None, -1 if reverse else 1), []
    for k in range(len(pytree.tree_leaves(xs)[0]))[order]:
        state, result = body(state, pytree.tree_map(lambda x, k=k: x[k], xs))
        history.append(result)
    return state, pytree.tree_map(lambda *rows: torch.stack(rows), *history[order])


def while_loop(test, body, state):
    if torch.compiler.is_compiling():
        return torch.while_loop(test, body, state)
    while test(*state):
        state = body(*state)
    return state


def cond(predicate, then, otherwise, *operands):
    if torch.compiler.is_compiling():
        return torch.cond(predicate, then, otherwise, operands)
    return then(*operands) if predicate else otherwise(*operands)


def selective_scan(decay, drive, readout, start):
    def trip(h, rows):
        h = rows[0].exp() * h + rows[1]
        return h.clone(), (h * rows[2]).sum(-1)

    return scan(trip, start, (decay, drive, readout))


def recurrence(decay, drive, reverse=False):
    def trip(h, rows):
        h = rows[0].sigmoid() * h + rows[1]
        return h, h * 2

    return scan(trip, torch.zeros_like(drive[0]), (decay, drive), reverse)


def mamba(x, step, b, c, a):
    """`x` and `step` are [time, batch, channels], `b` and `c` [time, batch, state], and `a` is [channels, state]."""

    def trip(h, rows):
        x, step, b, c = rows
        h = (step[..., None] * a).exp() * h + (step * x)[..., None] * b[:, None]
        return h, torch.einsum("bdn,bn->bd", h, c)

    return scan(trip, x.new_zeros(x.shape[1], *a.shape), (x, step, b, c))[1]


def linear_attention(q, k, v):
    def trip(memory, rows):
        memory = memory * 0.9 + rows[1][:, :, None] @ rows[2][:, None]
        return memory, (rows[0][:, None] @ memory)[:, 0]

    return scan(trip, q.new_zeros(*q.shape[1:], v.shape[2]), (q, k, v))[1]


def map_rows(body, xs, *extra):
    if torch.compiler.is_compiling():
        return getattr(map_module, "map", map_module)(body, xs, *extra)
    return scan(lambda _, rows: (None, body(rows, *extra)), None, xs)[1]


def affine_scan(decay, drive):
    """torch's own `associative_scan` lets only a GPU's tensors through to this op."""
    if torch.compiler.is_compiling():
        return associative_scan_op(lambda a, b, c, d: [a * c, b * c + d], [decay, drive], ())[1].contiguous()
    return scan(lambda h, rows: (h := h * rows[0] + rows[1], h), 0, (decay, drive))[1]


def conjugate_gradient(a, b):
    def step(x, residual, direction, squared):
        image = a @ direction
        length = squared / direction.dot(image)
        residual = residual - length * image
        smaller = residual.dot(residual)
        return x + length * direction, residual, residual + smaller / squared * direction, smaller

    return while_loop(lambda *state: state[3] > 1e-9, step, (torch.zeros_like(b), b.clone(), b.clone(), b.dot(b)))[0]


def system(scale):
    root = torch.randn(24, 24) / 10
    return root @ root.T + 2 * torch.eye(24), torch.randn(24) * scale


def _halving(x):
    return while_loop(lambda x: x.abs().amax() > 1, lambda x: (x / 2,), (x.clone(),))[0]


def _with_a_branch(x):
    def step(x, count):
        return cond(count % 2 == 0, lambda x: x.softmax(0) * x, lambda x: x / 3, x), count + 1

    return while_loop(lambda x, count: x.abs().sum() > 1, step, (x.clone(), x.new_zeros((), dtype=torch.int64)))


def _in_branches(x):
    def inner(x):
        return cond(x.abs().sum() < 20, lambda x: scan(lambda h, r: (h * r + 1, h * 1), x[0], x)[1], _halving, x)

    return cond(x.abs().sum() < 3, lambda x: x + 1, inner, x)


def _layer(x, w, bias):
    return scan(lambda h, row: (torch.addmm(bias, h, w).tanh() + row, h.mean()), x[0], x)


def _rows(scale):
    return ((torch.rand(4, 3) + 0.5) * scale,)


# Each function, and what makes its arguments at some scale.
SMALL_LOOPS = {
    "conjugate gradient": (conjugate_gradient, system),
    "a branch inside": (_with_a_branch, _rows),
    "inside branches": (_in_branches, _rows),
    "a loop in a scan": (lambda x: scan(lambda h, row: (_halving(h + row), h * 2), x[0], x), _rows),
    "a recurrent layer": (_layer, lambda scale: (torch.randn(4, 2, 5) * scale, torch.randn(5, 5) / 4, torch.randn(5))),
}
