"""Lowers the peak memory of a forward or a backward on the host."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace

from npu_inductor.ir import dependence, nodes, rewriting, sizes
from npu_inductor.ir.buffers import Buffer
from npu_inductor.ir.kernel import Kernel, Store
from npu_inductor.ir.nodes import Program
from npu_inductor.ir.steps import Resource, Step, buffers_in
from npu_inductor.passes import Context
from npu_inductor.passes.extents import ample

_LEAST_BYTES = 1 << 19  # smaller tensors hardly count


def free_before_allocating(program: Program, context: Context) -> Program:
    """Swaps independent neighbours where that needs less memory, as a weight's gradient ahead of its input's does."""
    if not program.trains or dependence.has_aliases(program):
        return program
    steps, left = list(program.steps), Counter(nodes.resources(program.outputs))
    left.update(program.given.difference(program.donated_inputs))
    left.update(used for step in steps for used in step.reads | step.writes)

    def size(resources: Iterable[Resource]) -> int:
        return sum(sizes.hint(buffer.span) * buffer.dtype.itemsize for buffer in buffers_in(resources))

    def peak(first: Step, second: Step) -> int:
        freed = size(used for used in first.reads if left[used] == 1)
        return size(first.writes) + max(size(second.writes) - freed, 0)

    for k in range(len(steps) - 1):
        first, second = pair = steps[k : k + 2]
        if all(step.is_generated and not (step.regions or step.effects) for step in pair):
            if peak(second, first) + _LEAST_BYTES <= peak(first, second) and not dependence.conflict(first, second):
                steps[k : k + 2] = second, first
        left.subtract(steps[k].reads | steps[k].writes)
    return replace(program, steps=tuple(steps))


def overwrite_dying_operands(program: Program, context: Context) -> Program:
    """Has a kernel write its result over an operand that dies in it: an intermediate, or a donated saved tensor.

    The call checks that nobody else holds a donated tensor, and otherwise passes a copy.
    """
    if not program.trains or context.options.check_numerics or dependence.has_aliases(program):
        return program
    users: dict[Resource, list[Step]] = defaultdict(list)
    for step in program.steps:
        for used in step.reads | step.writes:
            users[used].append(step)
    writers, results = dependence.writers(program), nodes.resources(program.outputs)
    # The buffers that have lain in one memory, by the last of them. A donated one can only be the first.
    chains: dict[Buffer, list[Buffer]] = {}

    def is_plain(buffer: Buffer) -> bool:
        """Tells whether a buffer is large and dense, and only generated code outside all regions touches it."""
        is_dense = sizes.drop_empty_guard(buffer.span) == buffer.whole.numel
        is_large = ample(buffer.span) * buffer.dtype.itemsize >= _LEAST_BYTES
        return is_dense and is_large and all(step.is_generated and not step.regions for step in users[buffer])

    def may_hold(old: Buffer, new: Buffer, kernel: Kernel) -> bool:
        first = chains.get(old, [old])[0]
        is_free = first not in program.given or (first in program.donated_inputs and new not in results)
        dies = users[old][-1] is kernel and old not in results and old not in kernel.writes
        return is_free and dies and (old.dtype, old.whole.numel) == (new.dtype, new.whole.numel) and is_plain(old)

    for kernel in program.steps:
        if not isinstance(kernel, Kernel) or kernel.scatters or kernel.when is not None:
            continue
        taken = set[Buffer]()
        for store in kernel.stores:
            new = store.access.buffer
            if writers[new] == 1 and new not in kernel.reads and is_plain(new):
                operands = (old for old in _read_in_step(kernel, store) if old not in taken)
                if old := next((old for old in operands if may_hold(old, new, kernel)), None):
                    taken.add(old)
                    chains[new] = [*chains.pop(old, [old]), new]
    homes = [(chain, chain[0] if chain[0] in program.given else chain[-1]) for chain in chains.values()]
    names = {buffer: home for chain, home in homes for buffer in chain if buffer is not home}
    return replace(program, steps=rewriting.rename(program.steps, names)) if names else program


def _read_in_step(kernel: Kernel, store: Store) -> list[Buffer]:
    """Lists the buffers that a kernel loads only at the element to which it makes this store."""
    own = store.access
    alike = [other for other in kernel.stores if other.access.buffer is own.buffer]
    if len(alike) > 1 or len(own.index.axes) < kernel.rank:
        return []
    loads = [load.access for load in kernel.loads]
    elsewhere = {access.buffer for access in loads if access._replace(buffer=own.buffer) != own}
    return [access.buffer for access in loads if access.buffer not in elsewhere]
