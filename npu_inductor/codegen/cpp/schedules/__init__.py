"""Chooses a kernel's loops: which axis is the vector, what is hoisted or kept, and how threads share the work.

No choice goes by the example that a dynamic size was traced with: the size is taken as ample where that costs a short
one little, and otherwise the generated code tests it.
"""

from collections.abc import Callable

from npu_inductor.codegen.cpp.forms import Form
from npu_inductor.codegen.cpp.schedules import gathers, pointwise, reductions
from npu_inductor.codegen.cpp.schedules.nest import NestBuilder, vector_axis
from npu_inductor.codegen.cpp.statements import Statements
from npu_inductor.ir.kernel import Kernel
from npu_inductor.ir.nodes import For
from npu_inductor.ir.values import Fault


class Scheme:
    """Schedules one kernel. After `form`, `text` knows its parameters.

    With `loop`, a recurrence of this kernel, each thread takes its share through all the trips.
    """

    def __init__(self, kernel: Kernel, lanes: int, fault_code: Callable[[Fault], int], loop: For | None = None) -> None:
        kernel = gathers.with_short_rows_joined(kernel, lanes)
        self.text, self.lanes = Statements(kernel, vector_axis(kernel, lanes), fault_code), lanes
        self.trips = loop.count if loop else None
        if loop:
            self.text.size.indices[loop.index] = "trip"

    def form(self) -> Form:
        kernel, builder = self.text.kernel, NestBuilder(self.text, self.lanes, self.trips)
        if kernel.scatters:
            return pointwise.scatter(builder)
        if not kernel.inner_axes:
            return gathers.column_gather(builder) or pointwise.pointwise(builder)
        if builder.axis is not None and builder.axis < kernel.outer:
            return reductions.columns(builder, builder.axis)
        return reductions.rows(builder)
