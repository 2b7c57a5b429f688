"""Makes Python's control flow on tensors traceable, by rewriting source ahead of Dynamo.

`source` finds a function's syntax tree, and `statements` and `expressions` rewrite it into calls of `operators`. Those
are plain Python for a Python value. For a traced one they go to `dynamo/`, which builds a `cond` or a `while_loop`.
"""

from collections.abc import Callable
from typing import Any, TypeVar

_Target = TypeVar("_Target", bound=Callable[..., Any])


def autograph(function_or_module: _Target) -> _Target:
    """Returns a function or module whose branches and loops on tensors stay in the graph when it is compiled.

    It runs eagerly as the original does, and a module shares all its state with the original.
    """
    from npu_inductor.autograph import wrappers  # it imports torch

    return wrappers.wrap(function_or_module)
