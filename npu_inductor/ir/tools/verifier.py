"""Checks the invariants that passes and emitters rely on. With `NPU_INDUCTOR_VERIFY` set it runs after every pass."""

from collections.abc import Iterator

from npu_inductor.errors import InternalError
from npu_inductor.ir import nodes, sizes
from npu_inductor.ir.contractions import Attention, Matmul, Matmuls, Product
from npu_inductor.ir.kernel import Kernel
from npu_inductor.ir.scalar_ops import BOOL, COMBINERS, INTS, OPS, STORAGE
from npu_inductor.ir.tools import printer
from npu_inductor.ir.values import Checked, Op, Reduce, Scan, Value


def verify(program: nodes.Program, stage: str) -> None:
    defined = set(program.given)
    problems = list(_region(program, program.steps, defined))
    problems += [
        f"output {missing.name} is never written" for missing in _undefined(nodes.resources(program.outputs), defined)
    ]
    if problems:
        raise InternalError(f"the IR is invalid after {stage}: {problems[0]}\n{printer.show(program)}")


def _undefined(read: frozenset[nodes.Resource], defined: set[nodes.Resource]) -> list[nodes.Resource]:
    return [resource for resource in read - defined if 0 not in getattr(resource, "shape", ())]


def _region(program: nodes.Program, region: nodes.Region, defined: set[nodes.Resource]) -> Iterator[str]:
    for step in region:
        if isinstance(step, nodes.While):
            yield from _region(program, step.test, defined)
        if isinstance(step, nodes.Call):
            defined.update(step.mutates)
        for missing in _undefined(step.own_reads, defined):
            yield f"{missing.name} is read before it is written"
        if isinstance(step, nodes.If | nodes.While) and getattr(step.predicate, "dtype", BOOL) != BOOL:
            yield "a predicate is no bool"
        match step:
            case nodes.Switch():
                after = [set(defined) for _ in step.regions]
                for inner, known in zip(step.regions, after):
                    yield from _region(program, inner, known)
                # A branch whose result is empty writes nothing, but it does set the result's size.
                sized_inside = {made for made in step.writes if sizes.symbols(getattr(made, "shape", ())) & step.writes}
                defined |= set.intersection(*after) | sized_inside
            case nodes.While():
                yield from _region(program, step.body, set(defined))
            case nodes.For():  # the trips fill its results, which have no elements if there are none
                defined |= step.own_writes
                yield from _region(program, step.body, defined)
            case Matmul(a=a, b=b, out=out, packed=False) if (a.rank, min(b.rank, 3), out.rank) != (3, 3, 3):
                yield "a matmul has an operand of the wrong rank"
            case Attention(score_kernel=Kernel() as modifying):
                yield from _kernel(modifying.simplified(), program)
        inside = [form for _, form in step.forms] or [(isinstance(step, Product | Matmuls) and step.consumer) or step]
        for kernel in inside:
            if isinstance(kernel, Kernel):
                yield from _kernel(kernel, program)
        defined |= step.own_writes


def _kernel(kernel: Kernel, program: nodes.Program) -> Iterator[str]:
    if not kernel.stores or any(len(index.strides) != kernel.rank for index in kernel.indices):
        yield "a kernel stores nothing, or has an index of another rank"
    combines = kernel.scatters and any(store.combiner for store in kernel.stores)
    for value in kernel.values:
        if not _well_typed(value):
            yield f"{getattr(value, 'name', type(value).__name__)} has operands of the wrong type"
        if isinstance(value, Reduce | Scan) and (combines or not kernel.inner_axes):
            yield "a reduction has no axes to run over"
        if isinstance(value, Scan) and len(kernel.inner_axes) > 1:
            yield "a scan has several axes"
    for store in kernel.stores:
        access = store.access
        if store.value.dtype != STORAGE[access.dtype][0] or store.combiner not in (None, *COMBINERS):
            yield f"a store to {access.buffer.name} has the wrong type"
        varying = {axis for axis in kernel.axes_of[store.value] if kernel.sizes[axis] != 1}
        if not store.scatters and not varying | set(range(kernel.outer)) <= access.index.axes:
            yield f"several points write one element of {access.buffer.name}"
        if any(load.access.buffer is access.buffer and load.access != access for load in kernel.loads):
            yield f"{access.buffer.name} is read where another point may have written it"
    for access in kernel.accesses:
        if any(value.dtype not in INTS for value, _ in access.gathers) or (access.mask and access.mask.dtype != BOOL):
            yield f"an access to {access.buffer.name} has a gather or mask of the wrong type"
        extent = access.index.extent(kernel.sizes)
        # A view of an input may reach other parts of its storage.
        if access.is_plain and extent and 0 not in kernel.sizes and access.buffer not in program.given:
            end = access.buffer.span * access.buffer.dtype.itemsize
            if sizes.known_le(extent[0], -1) or sizes.known_le(end, extent[1] * access.dtype.itemsize):
                yield f"an access to {access.buffer.name} is out of bounds"


def _well_typed(value: Value) -> bool:
    types = [arg.dtype for arg in value.args]
    if isinstance(value, Checked):
        return types == [value.dtype, BOOL, value.dtype]
    if isinstance(value, Reduce | Scan):
        return value.combiner in COMBINERS and value.dtype in OPS[value.combiner].types
    if not isinstance(value, Op):
        return value.dtype in STORAGE
    row = OPS[value.name]
    operands = types[1:] if value.name == "where" and types[0] == BOOL else types
    result_fits = value.name in ("cast", "bitcast") or value.dtype == (row.gives or types[-1])
    return len(types) == row.arity and len(set(operands)) == 1 and operands[0] in row.types and result_fits
