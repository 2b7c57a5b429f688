"""Prints the IR as a program that one can read."""

import dataclasses
import re
from collections.abc import Iterator, Sequence

import torch

from npu_inductor.ir import nodes
from npu_inductor.ir.buffers import Buffer, Opaque, View
from npu_inductor.ir.contractions import Attention, Blocks, Contraction, KeySpans, Lambda, Matmuls, Product
from npu_inductor.ir.index import Index
from npu_inductor.ir.kernel import Kernel, Origin
from npu_inductor.ir.values import Access, Checked, Const, Load, Op, Parameter, Position, Reduce, Scan, Value


def show(program: nodes.Program) -> str:
    inputs = ", ".join(map(declaration, program.inputs))
    lines = [f"{b.symbol} = {b.tensor.name}.{b.source}({b.dim})" for b in program.bindings]
    lines += [f"constant {declaration(constant)}" for constant in program.constants]
    lines += [*_region(program.steps), f"return {_argument(program.outputs)}"]
    return "\n".join([f"program({inputs}):", *_indent(lines)])


def show_kernel(kernel: nodes.Step) -> str:
    return "\n".join(_step(kernel))


def provenance(origins: Sequence[Origin]) -> list[str]:
    """Says which ops came from which of the user's lines. Safe to put after a comment mark in C++ or Python."""
    by_line: dict[str, dict[str, None]] = {}
    for origin in origins:
        by_line.setdefault(origin.location, {})[origin.op] = None
    lines = [", ".join(ops) + (f" at {location}" if location else "") for location, ops in by_line.items()]
    # Besides line breaks: a backslash or trigraph would continue the line, and "coding:" would set Python's encoding.
    return [re.sub(r"[^ -~]|\\|\?(?=\?)|(?<=coding)[:=]", "_", line) for line in lines]


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _indent(lines: Sequence[str]) -> list[str]:
    return [f"  {line}" for line in lines or ["pass"]]


def declaration(value: object) -> str:
    if isinstance(value, Buffer):
        return f"{value.name}: {dtype_name(value.dtype)}{list(value.shape)}"
    return _argument(value)


def _argument(value: object) -> str:
    if isinstance(value, View):
        if value == value.buffer.whole:
            return value.buffer.name
        return f"{value.buffer.name}.view({list(value.shape)}, {list(value.strides)}, {value.offset})"
    if isinstance(value, Buffer | Opaque):
        return value.name
    if isinstance(value, KeySpans):
        return f"{_argument(value.first)} to {_argument(value.end)}"
    if isinstance(value, Blocks):
        return f"{value.queries} by {value.keys} where {_argument(value.visible)}"
    if isinstance(value, Lambda):
        captured = "".join(f", x{number}={_argument(view)}" for number, view in enumerate(value.captured, 1))
        return f"(lambda x0{captured}: {_expression(value.result)})"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_argument, value))}]"
    return repr(value)


def _region(region: nodes.Region) -> list[str]:
    return [line for step in region for line in _step(step)]


def _step(step: nodes.Step) -> list[str]:
    match step:
        case nodes.LoopKernel():
            flags = ", ".join(load.access.buffer.name for load in Kernel((), 0, (), when=step.when).loads)
            how = " on one core" * step.on_one_core + f", predicated on {flags}" * bool(flags)
            return [f"in one launch{how}:", *_indent(_step(step.loop))]
        case nodes.Step(forms=forms) if forms:
            return [line for caption, form in forms for line in (f"{caption}:", *_indent(_step(form)))]
        case Kernel():
            return list(_kernel(step))
        case Contraction():
            return _contraction(step)
        case nodes.Call():
            args = [*map(_argument, step.args), *(f"{key}={_argument(value)}" for key, value in step.kwargs.items())]
            how = f"eager, as {step.reason.text}" if step.reason else step.kind.name.lower().replace("_", " ")
            return [f"{_argument(step.results)} = {step.op}({', '.join(args)})  # {how}"]
        case nodes.Assign():
            return [f"{step.symbol} = {_argument(step.value)}"]
        case nodes.Assert():
            return [f"assert {step.condition}"]
        case nodes.If():
            then, otherwise = (_indent(_region(region)) for region in step.regions)
            return [f"if {_argument(step.predicate)}:", *then, "else:", *otherwise]
        case nodes.Switch():
            cases = ([f"case {number}:", *_indent(_region(region))] for number, region in enumerate(step.regions))
            return [f"switch {_argument(step.selector)}:", *_indent([line for case in cases for line in case])]
        case nodes.For():
            return [f"for {step.index} < {step.count}:", *_indent(_region(step.body))]
        case nodes.While():
            history = [f"{buffer.name}.append({_argument(view)})" for view, buffer in step.history]
            leave = f"break unless {_argument(step.predicate)}"
            return ["loop:", *_indent([*_region(step.test), leave, *_region(step.body), *history])]
    raise TypeError(f"not a step: {step!r}")


def _contraction(step: Contraction) -> list[str]:
    if step.when is not None:
        predicate = Kernel((), 0, (), when=step.when)
        flags = ", ".join(load.access.buffer.name for load in predicate.loads)
        return [f"predicated on {flags}:", *_indent(_contraction(dataclasses.replace(step, when=None)))]
    if isinstance(step, Matmuls):
        return ["in one launch:", *_indent(_region((*step.parts, step.consumer) if step.consumer else step.parts))]
    fields = {field.name: getattr(step, field.name) for field in dataclasses.fields(step)}
    hidden = ("origins", "library", "consumer", "score_mod")
    given = [f"{name}={_argument(value)}" for name, value in fields.items() if value and name not in hidden]
    call = f"{type(step).__name__}({', '.join(given)})"
    if isinstance(step, Product) and step.consumer:
        return [f"{call}, then:", *_indent(list(_kernel(step.consumer)))]
    if isinstance(step, Attention) and step.score_kernel:
        return [f"{call}, with:", *_indent(list(_kernel(step.score_kernel)))]
    return [call]


def _expression(value: Value) -> str:
    if isinstance(value, Position):
        return _index(value.index)
    if isinstance(value, Op):
        return f"{value.name}({', '.join(map(_expression, value.args))})"
    return f"x{value.position}" if isinstance(value, Parameter) else str(getattr(value, "value", value))


def _index(index: Index) -> str:
    terms = []
    for axis in sorted(index.axes):
        stride = str(index.strides[axis])
        terms.append(f"i{axis}" if stride == "1" else f"({stride})*i{axis}" if " " in stride else f"{stride}*i{axis}")
    return " + ".join(terms if terms and index.offset == 0 else [*terms, str(index.offset)])


def _kernel(kernel: Kernel) -> Iterator[str]:
    names: dict[Value, str] = {}

    def element(access: Access) -> str:
        address = " + ".join([_index(access.index), *(f"{stride}*{names[value]}" for value, stride in access.gathers)])
        return f"{access.buffer.name}[{address}{'' if access.mask is None else f' if {names[access.mask]}'}]"

    axes = [f"i{axis} < {size}" for axis, size in enumerate(kernel.sizes)]
    inner = f" over ({', '.join(axes[kernel.outer :])})" if kernel.inner_axes else ""
    yield f"kernel ({', '.join(axes[: kernel.outer])}){inner}:"
    for value in kernel.values:
        args = ", ".join(names[arg] for arg in value.args)
        if isinstance(value, Const):
            names[value] = str(value.value)
            continue
        if isinstance(value, Load):
            text = element(value.access)
        elif isinstance(value, Position):
            text = _index(value.index)
        elif isinstance(value, Reduce | Scan):
            text = f"{type(value).__name__.lower()}_{value.combiner}({args})"
        else:
            assert isinstance(value, Op | Checked)
            text = f"{value.name if isinstance(value, Op) else 'checked'}({args})"
        names[value] = f"v{len(names)}"
        yield f"  {names[value]}: {dtype_name(value.dtype)} = {text}"
    when = "" if kernel.when is None else f" when {names[kernel.when]}"
    for store in kernel.stores:
        yield f"  {element(store.access)} {store.combiner or ''}= {names[store.value]}{when}"
