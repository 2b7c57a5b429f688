"""Gives the library matrices whose rows are aligned, as its fast 16-bit kernels need.

Operands are copied into zero-padded buffers and the result is copied out, by kernels that fusion then takes. Columns
of the result that come from rows of a weight need no padding: the aligned ones and the rest are two products.
"""

from dataclasses import replace

from npu_inductor.ir import dependence, sizes
from npu_inductor.ir.buffers import Buffer, View
from npu_inductor.ir.contractions import IDENTITY, Lambda, Matmul
from npu_inductor.ir.nodes import Call, Program
from npu_inductor.ir.rewriting import BufferCloner
from npu_inductor.ir.scalar_ops import F32
from npu_inductor.ir.sizes import Size
from npu_inductor.ir.steps import Origin, Region, Step
from npu_inductor.ir.values import Const
from npu_inductor.passes import Context

_OPS = ("aten.mm.default", "aten.addmm.default")
# On an H100 an unaligned product loses about a microsecond in 150 million operations, in which time memory moves 3 MB.
# Twice that is asked of each byte that is copied, and 25 microseconds in all for the added launches.
_FLOPS_PER_BYTE, _LAUNCH_FLOPS = 100, 4e9


def align_matmuls(program: Program, context: Context) -> Program:
    """Aligns the products where that pays. Outside training it copies no input or constant, as that may be a weight."""
    if context.target.matmul_align_bytes == 1 or context.options.matmul == "kernel":
        return program
    cloner, writers = BufferCloner(program), dependence.writers(program)
    unchanging = set() if dependence.has_aliases(program) else {made for made, count in writers.items() if count == 1}

    def align(region: Region) -> Region:
        aligner = _Aligner(program, context.target.matmul_align_bytes, cloner)
        for step in region:
            if not (isinstance(step, Matmul) and step.library and aligner.align(step.library)):
                aligner.steps.append(step)
            aligner.padded = {key: copy for key, copy in aligner.padded.items() if key[0].buffer in unchanging}
        return tuple(aligner.steps)

    return program.map_regions(align)


class _Aligner:
    """Collects the steps of one region, in which products that share an operand share its padded copy."""

    def __init__(self, program: Program, align_bytes: int, cloner: BufferCloner) -> None:
        self.program, self.align_bytes, self.cloner = program, align_bytes, cloner
        self.steps: list[Step] = []
        self.padded: dict[tuple[View, tuple[Size, ...]], View] = {}

    def align(self, call: Call) -> bool:
        """Adds the steps that stand for a product, if it should be aligned."""
        if call.op not in _OPS or not isinstance(call.results, Buffer) or call.results.dtype.itemsize != 2:
            return False
        (*biases, a, b), out = call.args, call.results.whole
        (rows, depth), columns, multiple = a.shape, b.shape[1], self.align_bytes // out.dtype.itemsize

        def aligned(size: Size, is_contiguous: bool) -> Size:
            return size + -size % multiple if is_contiguous and isinstance(size, int) else size

        m = aligned(rows, _is_transposed(a))
        k = aligned(depth, not _is_transposed(a) or _is_transposed(b))
        n = aligned(columns, True)
        cuts = [(0, n)]
        if n != columns and _is_transposed(b) and k == depth and columns > multiple:
            cuts, n = [(0, n - multiple), (n - multiple, columns % multiple)], columns
        copied = [view for view, shape in ((a, (m, k)), (b, (k, n))) if view.shape != shape]
        if not (copied or len(cuts) > 1) or any(bias.shape != (columns,) for bias in biases):
            return False
        if not self.program.trains and any(view.buffer in self.program.given for view in copied):
            return False
        copied += [out] if cuts != [(0, columns)] or m != rows else []
        moved = sum(2 * sizes.hint(view.numel) * view.dtype.itemsize for view in copied)
        if 2 * sizes.hint(sizes.product((rows, depth, columns))) < _FLOPS_PER_BYTE * moved + _LAUNCH_FLOPS:
            return False

        a, b = self._pad(a, (m, k), call.origin), self._pad(b, (k, n), call.origin)
        biases = [self._pad(bias, (n,), call.origin) for bias in biases]
        copies = []
        for start, width in cuts:
            product = out if (m, width) == out.shape else self.cloner.dense(out.dtype, (m, width), out.buffer.device)
            args = (*(bias.narrow(0, start, width) for bias in biases), a, b.narrow(1, start, width))
            self.steps.append(replace(call, args=args, results=product.buffer))
            if product is not out:
                part = out.narrow(1, start, sizes.apply("min", width, columns))
                copies.append(IDENTITY.over(replace(product, shape=part.shape), part, (call.origin,)))
        self.steps += copies
        return True

    def _pad(self, view: View, shape: tuple[Size, ...], origin: Origin) -> View:
        """Returns the view with zeros after its elements, and the same dim contiguous."""
        if view.shape == shape:
            return view
        if view.rank == 2 and _is_transposed(view):
            return self._pad(view.permute([1, 0]), shape[::-1], origin).permute([1, 0])
        if (view, shape) not in self.padded:
            inside = self.padded[view, shape] = self.cloner.dense(view.dtype, shape, view.buffer.device)
            for dim, size in enumerate(view.shape):
                if size != shape[dim]:
                    margin = inside.narrow(dim, size, shape[dim] - size)
                    self.steps.append(Lambda(Const(0, F32)).over(margin, margin, (origin,)))
                    inside = inside.narrow(dim, 0, size)
            self.steps.append(IDENTITY.over(view, inside, (origin,)))
        return self.padded[view, shape]


def _is_transposed(matrix: View) -> bool:
    return matrix.strides[0] == 1 != matrix.strides[1]
