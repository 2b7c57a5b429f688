"""Orders the work inside a kernel with inner axes, for both emitters.

A softmax sweeps its row three times: for the maximum, for the sum, and to store. Values that vary along the row are
computed in the sweeps that need them; the others stand between sweeps.
"""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from npu_inductor.ir.kernel import Kernel, Store
from npu_inductor.ir.values import Reduce, Value


class Sweep(NamedTuple):
    before: list[Value]  # constant along the row, and first computable now
    reduces: list[Reduce]
    stores: list[Store]

    @property
    def roots(self) -> list[Value]:
        stored = [value for store in self.stores for value in (store.value, *store.access.args)]
        return [reduce.args[0] for reduce in self.reduces] + stored


class Schedule(NamedTuple):
    sweeps: list[Sweep]
    after: list[Value]
    stores: list[Store]  # one element a row; in a pointwise kernel, all of them


def schedule(kernel: Kernel) -> Schedule:
    """Orders a kernel's work into sweeps. Within one, emitters do all of a point's loads before its stores."""
    inner = kernel.inner_axes
    level = kernel.depth_of
    reduces = [value for value in kernel.values if isinstance(value, Reduce)]
    along = [store for store in kernel.stores if inner and (store.scatters or store.access.index.axes & inner)]
    ready = [max(level[value] for value in (store.value, *store.access.args)) for store in along]
    count = max([level[reduce] for reduce in reduces] + [when + 1 for when in ready], default=0)
    # A buffer that is updated in place must stay intact for every sweep that reads it.
    ready = [count - 1 if store.access.buffer in kernel.reads else when for store, when in zip(along, ready)]

    fixed = [value for value in kernel.values if not (kernel.axes_of[value] & inner or isinstance(value, Reduce))]
    sweeps = [
        Sweep(
            [value for value in fixed if level[value] == number],
            [reduce for reduce in reduces if level[reduce] == number + 1],
            [store for store, when in zip(along, ready) if when == number],
        )
        for number in range(count)
    ]
    after = [value for value in fixed if level[value] == count]
    return Schedule(sweeps, after, [store for store in kernel.stores if store not in along])


def is_taken_each_trip(kernel: Kernel, value: Value) -> bool:
    """Tells whether a reduction shares its sweep with one that it depends on, as in an online softmax."""
    return isinstance(value, Reduce) and kernel.depth_of[value] == kernel.depth_of[value.args[0]]


def needed(kernel: Kernel, roots: Iterable[Value], known: Collection[Value] = ()) -> list[Value]:
    """Returns the values along the row that the roots need, in order. Nothing under a known value is listed."""
    wanted = set(roots)
    order = []
    for value in reversed(kernel.values):
        if value in wanted and kernel.axes_of[value] & kernel.inner_axes:
            order.append(value)
            if value not in known:
                wanted.update(value.args)
    return order[::-1]
