"""What differs for a kernel that stands in a loop: integers that move with the trips, and loads of its own stores."""

from collections.abc import Callable, Collection, Mapping

import torch

from npu_inductor.codegen.triton.expressions import ExpressionWriter
from npu_inductor.codegen.triton.memory import Address, Memory
from npu_inductor.codegen.triton.passes.variants import KernelVariant
from npu_inductor.codegen.triton.scope import TYPES, Scope, Tile
from npu_inductor.ir import sizes as sz
from npu_inductor.ir.scalar_ops import BOOL, F32, I32, I64, STORAGE
from npu_inductor.ir.steps import Resource
from npu_inductor.ir.values import Access, Fault
from npu_inductor.passes.loops.trips import per_trip
from npu_inductor.targets.triton import TritonTarget

_ONE_LANE = " + tl.arange(0, 1)"


class TripScope(Scope):
    """Scopes a kernel inside loops. `trips` names the variable that holds the index of each loop."""

    def __init__(self, variant: KernelVariant, target: TritonTarget, trips: Mapping[sz.Symbol, str]) -> None:
        assert variant.tiling is not None
        super().__init__(variant.kernel, variant.tiling, target, variant.index_type)
        self.trips = trips

    def scalar(self, value: sz.Scalar, dtype: torch.dtype) -> str:
        if sz.symbols([value]).isdisjoint(self.trips):
            return super().scalar(value, dtype)
        integer, terms = I32 if dtype == I32 else I64, []
        for index, name in self.trips.items():
            if (step := per_trip(value, index)) != 0:
                assert step is not None
                trip, value = f"{name}.to({TYPES[integer][1]})", sz.normal(value - step * index)
                terms.append(trip if step == 1 else f"{trip} * {self._integer(step, integer)}")
        total = f"({' + '.join(terms if value == 0 else [*terms, self._integer(value, integer)])})"
        return total if dtype in (integer, BOOL) else f"{total}.to({TYPES[dtype][1]})"

    def _integer(self, value: sz.Size, dtype: torch.dtype) -> str:
        return str(value) if isinstance(value, int) and abs(value) < 2**31 else super().scalar(value, dtype)


class _LoopMemory(Memory):
    """Reads one element of what the loop writes as a tile, by DMA.

    Ascend would read it through its scalar cache, while all stores go by DMA.
    """

    def __init__(self, scope: Scope, written: Collection[Resource]) -> None:
        super().__init__(scope)
        self.written = written

    def load(self, access: Access, address: Address) -> Tile:
        if address.dims or access.buffer not in self.written or not self.scope.target.has_dma:
            return super().load(access, address)
        lane = super().load(access, address._replace(offset=address.offset + _ONE_LANE))
        return self.scope.let(_only_lane(lane.text, STORAGE[access.dtype][0]))


def _only_lane(tile: str, dtype: torch.dtype) -> str:
    if dtype == F32:  # a sum of floats may lose the sign of a zero
        return f"tl.sum({tile}.to(tl.int32, bitcast=True), 0).to(tl.float32, bitcast=True)"
    return f"tl.sum({tile}.to(tl.int32), 0) != 0" if dtype == BOOL else f"tl.sum({tile}, 0)"


def is_set(pointer: str, target: TritonTarget) -> str:
    """Spells the test of a flag that the kernel may have written."""
    return _only_lane(f"tl.load({pointer}{_ONE_LANE})", BOOL) if target.has_dma else f"tl.load({pointer}) != 0"


def writer_in_loop(scope: Scope, fault_code: Callable[[Fault], int], written: Collection[Resource]) -> ExpressionWriter:
    writer = ExpressionWriter(scope, fault_code)
    writer.memory = _LoopMemory(scope, written)
    return writer
