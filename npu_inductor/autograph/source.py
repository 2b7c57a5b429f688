"""Turns a function into its rewritten twin, which has the same globals, closure and defaults."""

import __future__

import ast
import copy
import dis
import functools
import inspect
import linecache
import os
import sysconfig
import types
from collections.abc import Iterator

import torch

from npu_inductor.autograph import analysis, statements, templates
from npu_inductor.autograph.conventions import NotConvertible

# The code of torch and of Python is left alone, but for these, which do no more than call the user's.
_CONDUITS = {
    ("container.py", "forward"),
    ("module.py", "_call_impl"),
    ("_contextlib.py", "decorate_context"),
    ("autocast_mode.py", "decorate_autocast"),
    ("contextlib.py", "inner"),
}
_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_Definition = ast.FunctionDef | ast.Lambda
# Why a function was not rewritten, by its file and name.
failures: dict[tuple[str, str], str] = {}


def is_library(filename: str) -> bool:
    """Tells whether a file is torch's, Python's or this package's."""
    if filename.startswith((torch.__path__[0] + os.sep, _PACKAGE + os.sep, "<frozen ")):
        return True
    return filename.startswith(_standard_library()) and "-packages" + os.sep not in filename


@functools.cache
def _standard_library() -> str:
    return sysconfig.get_path("stdlib") + os.sep


def converted(function: object) -> types.FunctionType | None:
    """Returns the rewritten function, or None for one that is to be called as it is."""
    if not isinstance(function, types.FunctionType):
        return None
    code = function.__code__
    if is_library(code.co_filename) and (os.path.basename(code.co_filename), code.co_name) not in _CONDUITS:
        return None
    linecache.lazycache(code.co_filename, function.__globals__)
    if not (rewritten := _rewritten(code, code.co_filename)):
        return None
    twin = types.FunctionType(rewritten, function.__globals__, None, function.__defaults__, function.__closure__)
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin


def is_in_try(filename: str, line: int) -> bool:
    """Tells whether an error on this line could be caught by a `try` around it."""
    tries = (node for node in ast.walk(_parsed(filename)) if isinstance(node, analysis.TRIES) and node.handlers)
    return any(node.lineno <= line < node.handlers[0].lineno for node in tries)


@functools.lru_cache(maxsize=4096)
def _rewritten(code: types.CodeType, filename: str) -> types.CodeType | None:
    """Rewrites code. Its file is part of the key, since code from two files can compare equal."""
    if statements.OPERATORS in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
        return None  # it was defined in rewritten code
    try:
        function, owner = _definition(code)
        return _compiled(statements.rewrite(function, "__class__" in code.co_freevars), owner, code)
    except NotConvertible as why:
        failures[filename, code.co_name] = str(why)
        return None


def _parsed(filename: str) -> ast.Module:
    return _parse("".join(linecache.getlines(filename)))


@functools.lru_cache(maxsize=32)
def _parse(text: str) -> ast.Module:
    try:
        return ast.parse(text)
    except SyntaxError:
        return ast.Module([], [])


def _definition(code: types.CodeType) -> tuple[ast.FunctionDef, str | None]:
    """Finds the source that compiles to this very code, and the class that it stands in."""
    if code.co_flags & (inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR):
        raise NotConvertible("its function is a coroutine")
    candidates = list(_candidates(_parsed(code.co_filename), code, None))
    for node, owner in candidates:
        if isinstance(node, ast.Lambda):
            (function,) = templates.statements(node, "def _ag_lambda():\n return $value", value=node.body)
            assert isinstance(function, ast.FunctionDef)
            function.args = node.args
        else:
            function = node
        # pytest compiles the asserts of a test file into other code.
        if _is_from_pytest(code) or _operations(_compiled(function, owner, code)) == _operations(code):
            return function, owner
    raise NotConvertible(
        "its file has changed since it was imported" if candidates else "the source of its function can't be found"
    )


def _candidates(node: ast.AST, code: types.CodeType, owner: str | None) -> Iterator[tuple[_Definition, str | None]]:
    for child in ast.iter_child_nodes(node):
        first = min(getattr(part, "lineno", 0) for part in (child, *getattr(child, "decorator_list", ())))
        if not first <= code.co_firstlineno <= getattr(child, "end_lineno", code.co_firstlineno):
            continue
        is_named = getattr(child, "name", "<lambda>") == code.co_name
        if isinstance(child, _Definition) and is_named and first == code.co_firstlineno:
            yield child, owner
        yield from _candidates(child, code, child.name if isinstance(child, ast.ClassDef) else owner)


def _inner(code: types.CodeType) -> list[types.CodeType]:
    return [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]


def _is_from_pytest(code: types.CodeType) -> bool:
    return "@pytest_ar" in code.co_names or any(map(_is_from_pytest, _inner(code)))


def _operations(code: types.CodeType) -> list[object]:
    """Lists what code does, without what depends on the module or class around it."""
    found: list[object] = []
    for step in dis.get_instructions(code):
        if isinstance(step.argval, types.CodeType):
            found.append(_operations(step.argval))
        elif step.opname not in ("PUSH_NULL", "EXTENDED_ARG", "NOP") and "<locals>" not in str(step.argval):
            operand = None if step.opcode in dis.hasjrel + dis.hasjabs else step.argval
            operand = operand if isinstance(operand, frozenset) else repr(operand)
            found.append((step.opname.replace("LOAD_METHOD", "LOAD_ATTR"), operand))
    return found


def _compiled(function: ast.FunctionDef, owner: str | None, like: types.CodeType) -> types.CodeType:
    """Compiles a function inside one that has its free variables, and in its class, which mangles private names."""
    function = copy.copy(function)
    function.name, function.decorator_list, function.returns = "_ag_function", [], None
    vars(function).update(type_params=[])
    if like.co_freevars:
        function.body = [*templates.statements(function, f"nonlocal {', '.join(like.co_freevars)}"), *function.body]
    text = f"def _ag_scope{templates.listed(like.co_freevars)}:\n $function"
    scope = templates.statements(function, text, function=[function])
    if owner:
        scope = templates.statements(function, f"class {owner}:\n $scope", scope=scope)
    flags = like.co_flags & __future__.annotations.compiler_flag
    code = compile(ast.Module(scope, []), like.co_filename, "exec", flags, dont_inherit=True)
    while code.co_name != function.name:
        code = _inner(code)[-1]
    return _named(code, like)


def _named(code: types.CodeType, like: types.CodeType) -> types.CodeType:
    """Gives the function, and the blocks that were made functions, the original's name for tracebacks."""
    constants = tuple(_named(part, like) if isinstance(part, types.CodeType) else part for part in code.co_consts)
    return code.replace(co_consts=constants, co_name=like.co_name if code.co_name.startswith("_ag_") else code.co_name)
