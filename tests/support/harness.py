"""Compiles a function and holds it against eager in all that a caller can see."""

import copy
import functools

import torch
from torch._dynamo.backends.common import aot_autograd
from torch.utils import _pytree as pytree

import npu_inductor
from npu_inductor import driver
from npu_inductor.frontend.dynamo import torch_api
from npu_inductor.ir.tools.interpreter import interpret
from npu_inductor.options import Options
from npu_inductor.targets import host

# On CPU tensors the cuda target shares all but its tiles with ascend, so it joins in only where there is a GPU.
TARGETS = ("host", "ascend", *["cuda"] * torch.cuda.is_available())


def interpreted(module, example_inputs, options=None):
    """A backend that runs the optimised IR in the interpreter."""

    def compile_graph(graph, inputs):
        with torch_api.outside_tracing():
            program = driver.optimise(graph, host.describe(), Options.parse(options))

        def run(args):
            return interpret(program, args)

        run._boxed_call = True
        return run

    return aot_autograd(fw_compiler=compile_graph, keep_inference_input_mutations=True)(module, example_inputs)


def compile_for(function, target="host", options=None, dynamic=None):
    """`target` may also be "interpreter"."""
    if target == "interpreter":
        return torch.compile(function, backend=interpreted, options=options, fullgraph=True, dynamic=dynamic)
    options = {"target": target, **(options or {})}
    return torch.compile(function, backend="npu_inductor", options=options, fullgraph=True, dynamic=dynamic)


def tensors_in(tree):
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def moved(tree, device):
    """Copies with the same strides, which share memory as the originals do."""
    storages = {}

    def move(tensor):
        storage = tensor.untyped_storage()
        if storage not in storages:
            storages[storage] = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage.cpu()).to(device)
        there = storages[storage].untyped_storage()
        empty = torch.empty(0, dtype=tensor.dtype, device=device)
        return empty.set_(there, tensor.storage_offset(), tensor.shape, tensor.stride()).requires_grad_(
            tensor.requires_grad
        )

    return pytree.tree_map_only(torch.Tensor, move, tree)


def observe(function, args, backward, send=copy.deepcopy):
    """Calls it on copies. Returns the results, the arguments afterwards, gradients, and which tensors share memory."""
    args = send(args)
    leaves = [t.requires_grad_() for t in tensors_in(args) if backward and t.is_floating_point()]
    leaves += list(function.parameters()) if backward and isinstance(function, torch.nn.Module) else []
    results = function(*args)
    gradients = []
    if backward:
        outputs = [t for t in tensors_in(results) if t.requires_grad]
        generator = torch.Generator().manual_seed(1)
        seeds = [torch.randn(t.shape, generator=generator, device="cpu").to(t) for t in outputs]
        gradients = torch.autograd.grad(outputs, leaves, seeds, allow_unused=True, materialize_grads=True)
    storages = [t.untyped_storage().data_ptr() for t in tensors_in((args, results)) if t.numel()]
    return results, args, gradients, [storages.index(storage) for storage in storages]


def assert_same(got, wanted, exact=False, **tolerance):
    assert pytree.tree_structure(got) == pytree.tree_structure(wanted)
    for mine, theirs in zip(pytree.tree_leaves(got), pytree.tree_leaves(wanted)):
        if not isinstance(theirs, torch.Tensor):
            assert type(mine) is type(theirs) and mine == theirs
        elif exact or not (theirs.is_floating_point() or theirs.is_complex()):
            torch.testing.assert_close(mine, theirs, rtol=0, atol=0, equal_nan=True)
            if theirs.is_floating_point():
                assert ((mine.signbit() == theirs.signbit()) | theirs.isnan()).all(), "the sign of a zero differs"
        else:
            torch.testing.assert_close(mine, theirs, equal_nan=True, **tolerance)


def _strides(tree):
    return [[s for s, size in zip(t.stride(), t.shape) if size > 1] for t in tensors_in(tree) if t.numel()]


def copies_on(device, tree):
    """Copies each tensor apart, so that no two share memory."""
    return pytree.tree_map_only(
        torch.Tensor, lambda t: t.detach().to(device, copy=True).requires_grad_(t.requires_grad), tree
    )


def compare(compiled, function, calls, backward=False, sent_to=None, **tolerance):
    """Holds a compiled function against eager on each tuple of arguments, and returns the report.

    With `sent_to`, the compiled function runs on that device and eager on the CPU.
    """
    ours, theirs = (functools.partial(copies_on, device) if sent_to else copy.deepcopy for device in (sent_to, "cpu"))
    with npu_inductor.record() as report:
        # All compiled calls come first, so that a result which a later call overwrites shows up.
        observed = [observe(compiled, call, backward, ours) for call in calls]
    for call, got in zip(calls, observed):
        wanted = observe(function, call, backward, theirs)
        assert_same(theirs(got) if sent_to else got, wanted, **tolerance)
        assert _strides(got[0]) == _strides(wanted[0])
    return report


def check(function, *args, more=(), target="host", options=None, dynamic=None, backward=False, device=None, **expect):
    """Compares with eager on `args`, and on each tuple in `more`. Returns the report.

    `expect` takes `kernels` (distinct ones), `launches` (runs of kernels and calls), `graphs`, `fallbacks` (a list of
    op names; none by default), `exact`, `rtol` and `atol`.
    """
    if device := device or ("cuda" if target == "cuda" and torch.cuda.is_available() else None):
        args, more = moved((args, more), torch.device(device))
        target = {"npu": "ascend"}.get(device, target)
        function = copy.deepcopy(function).to(device) if isinstance(function, torch.nn.Module) else function
    kernels, graphs, fallbacks = expect.pop("kernels", None), expect.pop("graphs", None), expect.pop("fallbacks", [])
    launches = expect.pop("launches", None)
    torch._dynamo.reset()
    report = compare(compile_for(function, target, options, dynamic), function, (args, *more), backward, **expect)
    if target != "interpreter":
        assert report.plans, "nothing was compiled"
        assert fallbacks is None or [fallback.op for fallback in report.fallbacks] == fallbacks, str(report)
        assert kernels is None or len(report.kernels) == kernels, [kernel.name for kernel in report.kernels]
        assert launches is None or report.launches_after == launches, str(report)
        assert graphs is None or len(report.plans) == graphs
    return report
