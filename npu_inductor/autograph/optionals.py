"""Rewrites a variable that starts as None, and gets a value on some paths, into one that may be unset.

A graph carries that as a value and a flag. `is None` then tests the flag, and the value is read under such a test.
"""

import ast
import copy
from collections.abc import Sequence

from npu_inductor.autograph import analysis
from npu_inductor.autograph.analysis import Names
from npu_inductor.autograph.expressions import is_python_test
from npu_inductor.autograph.templates import expression, statements


def rewrite(function: ast.FunctionDef) -> ast.FunctionDef:
    inside = list(analysis.walk(function.body))
    flow = [
        node
        for node in inside
        if isinstance(node, analysis.LOOPS) or (isinstance(node, ast.If) and not is_python_test(node.test))
    ]
    names = Names().union(*map(_set_to_none, inside)) & analysis.assigns(*flow)
    if names:
        unset = analysis.live_before(function.body, Names(), {ast.Return: Names()}) - {*analysis.parameters(function)}
        captured = analysis.reads(*(node for node in inside if isinstance(node, analysis.SCOPES)))
        names -= unset | captured | analysis.shared(function)
    if not names:
        return function
    function = copy.deepcopy(function)
    _Optionals(names).generic_visit(module := ast.Module(function.body, []))
    function.body = module.body
    return function


def _is_none(node: ast.expr) -> bool:
    return isinstance(node, ast.Constant) and node.value is None


def _set_to_none(node: ast.AST) -> Names:
    match node:
        case ast.Assign(value=ast.Tuple(elts=values), targets=[ast.Tuple(elts=targets)]):
            return analysis.assigns(*(target for target, value in zip(targets, values) if _is_none(value)))
        case ast.Assign(value=value, targets=targets) if _is_none(value):
            return analysis.assigns(*targets)
        case ast.AnnAssign(value=ast.expr() as value, target=target) if _is_none(value):
            return analysis.assigns(target)
    return Names()


def _present(test: ast.expr, outcome: bool) -> Names:
    """Lists the variables that are not None if a test has this outcome."""
    match test:
        case ast.Compare(left=ast.Name(id=name), ops=[kind], comparators=[right]) if _is_none(right):
            return Names([name] if isinstance(kind, ast.IsNot if outcome else ast.Is) else [])
        case ast.UnaryOp(op=ast.Not(), operand=operand):
            return _present(operand, not outcome)
        case ast.BoolOp(op=kind, values=values) if isinstance(kind, ast.And) == outcome:
            return Names().union(*(_present(value, outcome) for value in values)) - analysis.assigns(test)
    return Names()


class _Optionals(ast.NodeTransformer):
    def __init__(self, names: Names, present: Names = frozenset()) -> None:
        self.names, self.present = names, present

    def given(self, present: Names, node: ast.expr) -> ast.expr:
        rewritten: ast.expr = _Optionals(self.names, self.present | present).visit(node)
        return rewritten

    def each(self, at: ast.stmt, names: Names, call: str) -> Sequence[ast.stmt]:
        return statements(at, "\n".join(f"{name} = _ag.{call.format(name)}" for name in sorted(names & self.names)))

    def visit_Name(self, node: ast.Name) -> ast.AST:
        if not (isinstance(node.ctx, ast.Load) and node.id in self.names):
            return node
        text = "_ag.unwrapped($x)" if node.id in self.present else f"_ag.or_none($x, {node.id!r})"
        return expression(node, text, x=node)

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        for outcome, text in ((False, "_ag.is_none($x)"), (True, "not _ag.is_none($x)")):
            if _present(node, outcome) & self.names:
                return expression(node, text, x=node.left)
        return self.generic_visit(node)

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        present = Names()
        for k, value in enumerate(node.values):
            before, present = present, present | _present(value, isinstance(node.op, ast.And))
            node.values[k] = self.given(before, value)
        return node

    def visit_IfExp(self, node: ast.IfExp) -> ast.AST:
        node.body = self.given(_present(node.test, True), node.body)
        node.orelse = self.given(_present(node.test, False), node.orelse)
        node.test = self.visit(node.test)
        return node

    def visit_If(self, node: ast.If) -> ast.AST:
        starts = [self.each(node, _present(node.test, outcome), "unwrapped({})") for outcome in (True, False)]
        self.generic_visit(node)
        node.body[:0], node.orelse[:0] = starts
        return node

    def visit_Assert(self, node: ast.Assert) -> list[ast.AST]:
        after = self.each(node, _present(node.test, True), "unwrapped({})")
        return [self.generic_visit(node), *after]

    def visit_Assign(self, node: ast.Assign | ast.AnnAssign) -> list[ast.AST]:
        after = self.each(node, _set_to_none(node), "optional({})")
        return [self.generic_visit(node), *after]

    def visit_AugAssign(self, node: ast.AugAssign) -> list[ast.AST]:
        return [*self.each(node, analysis.assigns(node.target), "or_none({0}, {0!r})"), self.generic_visit(node)]

    def visit_FunctionDef(self, node: ast.AST) -> ast.AST:
        return node  # it reads none of these variables

    visit_AnnAssign = visit_Assign
    visit_AsyncFunctionDef = visit_ClassDef = visit_Lambda = visit_FunctionDef
