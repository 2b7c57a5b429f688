"""Has a lookup in a quantised table, such as an embedding, dequantise only the rows that it takes."""

from dataclasses import replace

from npu_inductor.ir import index, sizes
from npu_inductor.ir.buffers import View
from npu_inductor.ir.index import Index
from npu_inductor.ir.kernel import Kernel
from npu_inductor.ir.values import Load, Position, Value
from npu_inductor.passes.quantisation.weights import COLUMNS, DEPTH, Producers


def fuse_lookup(kernel: Kernel, producers: Producers) -> Kernel | None:
    """Returns a pointwise kernel with its one gather of rows replaced by their dequantisation, if they have one."""
    gathers = [load for load in kernel.loads if load.access.gathers]
    if len(gathers) != 1 or kernel.inner_axes or kernel.scatters:
        return None
    (load,), access = gathers, gathers[0].access
    if len(access.gathers) > 1 or len(access.index.axes) != 1 or access.index.offset != 0 or access.mask:
        return None
    ((_, pitch),), (axis,) = access.gathers, access.index.axes
    if (rows := sizes.divide(access.buffer.span, pitch)) is None:
        return None
    table = View(access.buffer, access.dtype, (1, rows, kernel.sizes[axis]), (0, pitch, access.index.strides[axis]))
    *_, weight = producers.expansions(table, kernel)
    row, columns = weight.axes(DEPTH), weight.axes(COLUMNS)
    counts_rows = any(isinstance(value, Position) and row[0] in value.index.axes for value in weight.kernel.values)
    if len(row) > 1 or counts_rows or not weight.words or weight.words.access.buffer is access.buffer:
        return None

    pieces = [weight.kernel.sizes[column] for column in columns]
    domain = index.split([pieces if own == axis else [size] for own, size in enumerate(kernel.sizes)])
    rank = len(domain.sizes)
    kernel = kernel.over(domain.sizes, rank, domain.mapping)
    (load,) = (load for load in kernel.loads if load.access.gathers)
    mapping = [Index.axis(axis + columns.index(own) if own in columns else -1, rank) for own in range(len(weight.dims))]
    moved: dict[Value, Value] = {}
    for value in weight.kernel.values:
        moved[value] = value.rebuild([moved[arg] for arg in value.args], lambda at: at.substitute(mapping, rank))
        if isinstance(value, Load) and (stride := value.access.index.strides[row[0]]) != 0:
            address, taken = value.access.index.substitute(mapping, rank), ((load.access.gathers[0][0], stride),)
            moved[value] = Load(value.access._replace(index=address, gathers=taken))
    origins = tuple(dict.fromkeys(weight.kernel.origins + kernel.origins))
    return replace(kernel.substitute({load: moved[weight.value]}), origins=origins).simplified()
