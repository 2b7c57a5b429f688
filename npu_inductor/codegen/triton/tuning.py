"""The constants that a kernel is first built with, and the others that are worth timing on a device."""

import itertools
import math

from npu_inductor.codegen.triton.passes.tiling import Tiling
from npu_inductor.ir import sizes as sz
from npu_inductor.ir.kernel import Kernel
from npu_inductor.ir.values import Reduce, Scan
from npu_inductor.plan.triton_abi import WARPS, smaller_tiles
from npu_inductor.targets.triton import TritonTarget

Constants = dict[str, int]

_WARP = 32  # threads
# Elements for each thread. Eight fill a 16-byte load of 16-bit values. A reduction has fewer warps to join with more.
_POINTWISE_LANES, _REDUCTION_LANES = 8, 16
_THREAD_BYTES = 256  # of live values; with more, few programs fit a core's registers
_PREDICATED_WAVES = 4
_WORTH_TIMING = 1 << 23  # bytes moved; a GPU is done with fewer before the next launch arrives


def first_constants(kernel: Kernel, tile: Tiling, target: TritonTarget) -> Constants:
    constants = {f"TILE{axis}": n for axis, n in tile.extents.items() if axis not in tile.whole}
    if not target.max_warps:
        return constants
    reduces = any(isinstance(value, Reduce | Scan) for value in kernel.values)
    threads = math.prod(tile.extents.values()) // (_REDUCTION_LANES if reduces else _POINTWISE_LANES)
    warps = max(1, max(threads, tile.buffer_bytes // _THREAD_BYTES) // _WARP)
    return constants | {WARPS: min(target.max_warps, sz.next_power_of_two(warps))}


def max_programs(kernel: Kernel, target: TritonTarget) -> int:
    """Gives the most programs of a launch. Under a predicate they are few, since all start even if it fails."""
    few = _PREDICATED_WAVES * target.cores * target.programs_per_core
    return target.max_programs if kernel.when is None else min(target.max_programs, few)


def candidates(
    kernel: Kernel, first: Constants, bytes_moved: int, target: TritonTarget, autotune: bool
) -> tuple[Constants, ...]:
    """Lists a few other constants, or with `autotune` more of them, and for small kernels too."""
    # Timing runs a kernel many times, which only one that overwrites its results can bear.
    if kernel.when is not None or kernel.reads & kernel.writes:
        return ()
    if not target.max_warps:
        return tuple(itertools.islice(smaller_tiles(first), 5 if autotune else 2))
    if bytes_moved < _WORTH_TIMING and not sz.symbols(kernel.sizes) and not autotune:
        return ()
    tile, warps = {name: n for name, n in first.items() if name != WARPS}, first[WARPS]
    # Less work for each thread, more work for each, and a smaller program.
    found = [first | {WARPS: warps * 2}]
    found.append(first | next(({name: n * 2} for name, n in tile.items()), {WARPS: warps // 2}))
    found += [smaller | {WARPS: max(1, warps // 2)} for smaller in itertools.islice(smaller_tiles(tile), 1)]
    if autotune:
        wider = [first | {WARPS: warps // 2}, first | {WARPS: warps * 4}]
        wider += [first | smaller for smaller in itertools.islice(smaller_tiles(tile), 3)]
        found += [one for one in wider if one not in found]
    return tuple(one for one in found if 1 <= one[WARPS] <= target.max_warps)
