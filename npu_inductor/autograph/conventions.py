"""What rewritten code and the operators agree on: the names of added variables, and the values that stand for none."""

from typing import NamedTuple

OPERATORS = "_ag"
RESULT = "_ag_result"  # what the function will return
FLAG = "_ag_flag"  # starts the name of a variable that is only ever tested, so that it may stay a tensor
DEAD = "<dead variable>"  # the value of a variable that nothing will read


class MaybeSet(NamedTuple):
    """Holds a variable that only some paths assign, or that is None on the others."""

    value: object
    is_set: object  # a bool, or a tensor


class NotConvertible(Exception):
    """Raised for code that has to stay Python. Its text completes "It stays Python, since"."""
