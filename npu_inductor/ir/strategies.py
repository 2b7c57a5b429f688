"""Names how a branch or a loop runs, and why, for the passes that decide it and for the report."""

import enum
from typing import NamedTuple

from npu_inductor.plan.steps import TRIPS_PER_REPLAY


class Strategy(enum.Enum):
    HOST = "host"  # the host evaluates the predicate, or the cond is gone
    KERNEL = "kernel"  # generated code reads the predicate
    NODE = "node"  # each side is a conditional node of a device graph, or the loop is a while node
    PREDICATED = "predicated"  # a replay makes several trips of a loop, and those past its end have no effect
    UNROLLED = "unrolled"  # a device graph holds every trip of a counted loop


class InCapture(enum.Enum):
    """Says what serves inside the user's own capture, where the host cannot read a predicate."""

    NOTHING = ""
    BOTH = "both"  # both sides run, and their kernels are predicated
    NODE = "node"


_SYNC = "so the host must read the predicate"
_TRIPS = f"a replay makes {TRIPS_PER_REPLAY} trips for one sync"
_GRAPHS_OFF = "graphs is off, so it is a node only in your own capture"


class Why(enum.Enum):
    """Gives a reason for a strategy. Its text may have a place for a detail."""

    DEAD = Strategy.HOST, "it was removed: it is never reached, or nothing that is used differs between its sides"
    KNOWN = Strategy.HOST, "only one side is compiled: the predicate is known, since {}"
    HOST_VALUE = Strategy.HOST, "the predicate is a Python or symbolic value, so there is no sync"
    NATIVE = Strategy.HOST, "on the host it is a native branch, with no sync"
    NO_GRAPHS = Strategy.HOST, "the host has no device graphs, and so no conditional nodes"
    PYTHON_CALL = Strategy.HOST, "{} is not a generated kernel, so Python takes the branch"
    PYTHON_NUMBER = Strategy.HOST, "it needs Python, for a number or for a loop's gradient, so Python takes the branch"
    OPTION = Strategy.HOST, "the option branches asks for it, so the host reads the predicate once"
    NEEDS_HOST = Strategy.HOST, f"{{}}, {_SYNC}"
    NOT_GENERATED = Strategy.HOST, "{} is not a generated kernel"
    WRITES_PREDICATE = Strategy.HOST, "it writes its predicate"
    NO_NODES = Strategy.HOST, f"{{}}this runtime has no conditional nodes, {_SYNC}"
    CAPTURE_REFUSED = Strategy.HOST, f"the device refuses to capture graphs, {_SYNC}"
    GRAPHS_OFF = Strategy.HOST, _GRAPHS_OFF
    SELECT = Strategy.KERNEL, "it is small and safe, so one kernel computes both sides and selects"
    NATIVE_KERNEL = Strategy.KERNEL, "generated code reads the predicate and skips the side not taken"
    PREDICATED = Strategy.KERNEL, "its sides are generated kernels, which load the predicate and run or skip"
    BOTH_SIDES = Strategy.KERNEL, "its kernels run or skip, and both sides' library calls run, to spare its loop syncs"
    NODES = Strategy.NODE, "each side is captured into a conditional node"
    NODES_IF_CAPTURED = Strategy.NODE, _GRAPHS_OFF
    # Loops
    ONE_CORE = Strategy.KERNEL, "it fits one core, so it is one kernel with the loop inside"
    RECURRENCE = Strategy.KERNEL, "its elements are independent, so each core takes its own through all the trips"
    NATIVE_LOOP = Strategy.HOST, "on the host it is a native loop, with no sync"
    PYTHON_LOOP = Strategy.HOST, "{}, so Python runs the loop"
    COUNTED_BY_HOST = Strategy.HOST, "{}, so the host starts each trip"
    SYNC_A_TRIP = Strategy.HOST, "{}, so the host reads the condition after each trip"
    WHILE_NODE = Strategy.NODE, "it is captured into a while node"
    TRIPS_IN_NODES = Strategy.PREDICATED, f"{_TRIPS}, each in a conditional node"
    PREDICATED_TRIPS = Strategy.PREDICATED, f"{_TRIPS}, and their kernels load the condition and run or skip"
    UNROLLED = Strategy.UNROLLED, "its trips are counted, so the device graph holds them all"

    def __init__(self, strategy: Strategy, text: str) -> None:
        self.strategy, self.text = strategy, text


class Decision(NamedTuple):
    why: Why
    detail: str = ""
    in_capture: InCapture = InCapture.NOTHING

    @property
    def strategy(self) -> Strategy:
        return self.why.strategy

    @property
    def reason(self) -> str:
        return self.why.text.format(self.detail)


class Cond(NamedTuple):
    """Records one cond of the user's, and what has become of it."""

    location: str
    decision: Decision = Decision(Why.DEAD)
    merged: int = 1  # how many conds on its predicate have become one
