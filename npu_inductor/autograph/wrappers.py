"""Wraps the function or module that `autograph` is given. Rewritten code runs only while a graph is being traced."""

import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from npu_inductor.autograph.dynamo import calls, exporting

_Function = Callable[..., object]
_wrappers: weakref.WeakSet[_Function] = weakref.WeakSet()


def wrap(target: Any) -> Any:
    if isinstance(target, staticmethod | classmethod):
        return type(target)(wrap(target.__func__))
    if isinstance(target, type) or not callable(target):
        given = f"the class {target.__name__}" if isinstance(target, type) else f"a {type(target).__name__}"
        raise TypeError(f"autograph takes a function or an instance of a Module, not {given}")
    if calls.is_compiled(target):
        raise TypeError("autograph comes first: write torch.compile(npu_inductor.autograph(model))")
    if isinstance(target, nn.Module):
        kind: Any = type(target)
        return target if original(kind.forward) else _twin(target, _subclass(kind))
    return target if original(target) else _wrapper(target)


def original(function: object) -> _Function | None:
    """Returns the function that `autograph` made this one from, if it did."""
    return vars(function)["__wrapped__"] if inspect.isfunction(function) and function in _wrappers else None


def _wrapper(function: _Function) -> _Function:
    def wrapper(*args: object, **kwargs: object) -> object:
        if torch.compiler.is_dynamo_compiling():
            return calls.callee(function)(*args, **kwargs)
        if torch.compiler.is_exporting():
            return exporting.call(function, args, kwargs)
        return function(*args, **kwargs)

    # Dynamo keeps its graphs, and counts recompilations, for each code object.
    wrapper.__code__ = wrapper.__code__.replace(co_name=getattr(function, "__name__", type(function).__name__))
    _wrappers.add(functools.update_wrapper(wrapper, function, updated=()))
    return wrapper


@functools.cache
def _subclass(kind: type[nn.Module]) -> type[nn.Module]:
    def reduce(module: nn.Module, protocol: int) -> object:
        return wrap, (_twin(module, kind),)

    members = {"forward": _wrapper(kind.forward), "__reduce_ex__": reduce, "__doc__": kind.__doc__}
    return type(kind.__name__, (kind,), members | {"__module__": kind.__module__})


def _twin(module: nn.Module, kind: type[nn.Module]) -> nn.Module:
    """Makes an instance of another class that has the very same attributes, so that a change shows in both."""
    twin = object.__new__(kind)
    object.__setattr__(twin, "__dict__", vars(module))
    return twin
