"""Follows a call into the user's functions, methods and modules, so that their rewritten code runs."""

import copy
import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch._dynamo import variables
from torch._dynamo.eval_frame import OptimizedModule
from torch.compiler import is_dynamo_compiling
from torch.nn.modules import module as module_globals

from npu_inductor.autograph import source
from npu_inductor.autograph.dynamo import tracing
from npu_inductor.autograph.dynamo.tracing import Translator, Variable, intrinsic

_MARKS = (
    "_torchdynamo_disable",
    "_dynamo_marked_constant",
    "_torchdynamo_inline",
)  # Dynamo has its own plans for these


def is_compiled(target: object) -> bool:
    return isinstance(target, OptimizedModule) or hasattr(target, "_torchdynamo_inline")


def callee(function: Any) -> Any:
    """Returns what to call in place of `function`. It can cross a graph break, as the rewritten function could not."""
    followed = _is_followed(function) if is_dynamo_compiling() else _follows(function)
    return functools.partial(_call, function) if followed else function


def _call(function: Any, /, *args: object, **kwargs: object) -> object:
    if isinstance(function, functools.partial):
        return callee(function.func)(*function.args, *args, **{**function.keywords, **kwargs})
    if isinstance(function, nn.Module) and type(function).__call__ is nn.Module.__call__:
        return _call_module(function, *args, **kwargs)
    if is_dynamo_compiling() and _is_bound(function):
        return callee(function.__func__)(function.__self__, *args, **kwargs)
    rewritten = _traced_twin(function) if is_dynamo_compiling() else _twin(function)
    return (callee(function.__call__) if rewritten is None else rewritten)(*args, **kwargs)


def _call_module(module: nn.Module, /, *args: object, **kwargs: object) -> object:
    has_hooks = (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or module_globals._global_forward_hooks
        or module_globals._global_forward_pre_hooks
        or module_globals._global_backward_hooks
        or module_globals._global_backward_pre_hooks
    )
    return callee(module._call_impl if has_hooks else module.forward)(*args, **kwargs)


def _converted(function: object) -> Callable[..., object] | None:
    if function is nn.Module.__call__:  # reached by `super().__call__`
        return _call_module
    return None if any(getattr(function, mark, False) for mark in _MARKS) else source.converted(function)


def _is_users(kind: type) -> bool:
    """Tells whether a call of an instance reaches code that is rewritten."""
    method = inspect.getattr_static(kind, "__call__", None)
    if method is nn.Module.__call__:
        is_special = issubclass(kind, torch.fx.GraphModule | nn.modules.lazy.LazyModuleMixin)
        return not is_special and _converted(inspect.getattr_static(kind, "forward")) is not None
    return kind is functools.partial or _converted(method) is not None


@torch.compiler.disable
def _follows(function: object) -> bool:
    if inspect.isroutine(function):
        return _converted(getattr(function, "__func__", function)) is not None
    return not isinstance(function, type) and _is_users(type(function))


@torch.compiler.disable
def _twin(function: object) -> object:
    if inspect.ismethod(function) and (twin := _converted(function.__func__)):
        return types.MethodType(twin, function.__self__)
    return _converted(function)


def _resolved(tx: Translator, function: Variable) -> Variable:
    """Looks up a method of `super()`, which Dynamo puts off until the call."""
    if isinstance(function, variables.GetAttrVariable) and isinstance(function.obj, variables.SuperVariable):
        found, origin = function.obj._resolved_getattr_and_source(tx, function.name)
        if inspect.isfunction(found) and function.name != "__init__":
            method = variables.UserFunctionVariable(found, source=origin)
            receiver: Variable = function.obj.objvar
            return variables.functions.FunctoolsPartialVariable(method, [receiver], {})
    return function


def _is_partial(function: Variable) -> bool:
    return isinstance(function, variables.functions.FunctoolsPartialVariable)


def _twin_variable(tx: Translator, function: Variable) -> Variable | None:
    """Swaps the code in Dynamo's stand-in. Guards still go by way of the original, whose closure the twin shares."""
    function = copy.copy(_resolved(tx, function))
    if _is_partial(function):
        function.func = _twin_variable(tx, function.func)
        return function.func and function
    if type(function) not in (variables.UserFunctionVariable, variables.UserMethodVariable):
        return None
    function.fn = _converted(function.fn)
    return function.fn and function


def _is_bound_variable(tx: Translator, function: Variable) -> bool:
    """Tells a method that was bound before the trace, which Dynamo takes for a plain object."""
    return isinstance(function, variables.UserDefinedObjectVariable) and inspect.ismethod(function.value)


@intrinsic
def _is_followed(tx: Translator, function: Variable) -> bool:
    if _is_partial(function):
        return True
    if _is_bound_variable(tx, function):
        return _converted(function.value.__func__) is not None
    if type(function) in (variables.UserDefinedObjectVariable, *_MODULES):
        return _is_users(function.python_type())
    return _twin_variable(tx, function) is not None


_MODULES = (variables.UnspecializedNNModuleVariable, variables.UnspecializedBuiltinNNModuleVariable)
_traced_twin, _is_bound = intrinsic(_twin_variable), intrinsic(_is_bound_variable)
for _function in (callee, _call, _call_module):
    tracing.skip_code(_function.__code__)
