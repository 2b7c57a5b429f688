"""Rewrites calls, conditional expressions, `and`, `or`, `not` and chained comparisons."""

import ast
import copy
from collections.abc import Callable

from npu_inductor.autograph import analysis
from npu_inductor.autograph.templates import expression

_PYTHON_TESTS = ("isinstance", "issubclass", "hasattr", "callable", "len")
_CASTS = ("bool", "int", "float")


def is_python_test(node: ast.expr) -> bool:
    """Tells whether an expression is surely no tensor, so that a branch on it needs no rewriting."""
    match node:
        case ast.Compare(ops=operators):
            return all(isinstance(operator, ast.Is | ast.IsNot) for operator in operators)
        case ast.Call(func=ast.Name(id=name)):
            return name in _PYTHON_TESTS
        case ast.BoolOp(values=values):
            return all(map(is_python_test, values))
        case ast.UnaryOp(op=ast.Not(), operand=operand):
            return is_python_test(operand)
    return isinstance(node, ast.Constant)


def _binds(*nodes: ast.expr) -> bool:
    """Tells whether these would mean something else inside a lambda."""
    return any(isinstance(node, ast.NamedExpr) for node in analysis.walk(nodes))


class Expressions(ast.NodeTransformer):
    """Rewrites the expressions of one function. An operand that Python may skip goes into a lambda."""

    def __init__(
        self, maybe_unset: analysis.Names, receiver: str | None, nested: Callable[[ast.FunctionDef], ast.FunctionDef]
    ) -> None:
        self.maybe_unset, self.receiver, self.nested = maybe_unset, receiver, nested

    def value(self, node: ast.expr) -> ast.expr:
        rewritten: ast.expr = self.visit(copy.deepcopy(node))
        return rewritten

    def test(self, node: ast.expr) -> ast.expr:
        """Rewrites an expression of which only the truth matters."""
        return self._test(copy.deepcopy(node))

    def statement(self, node: ast.stmt) -> ast.stmt:
        rewritten: ast.stmt = self.visit(copy.deepcopy(node))
        return rewritten

    def _test(self, node: ast.expr) -> ast.expr:
        if not is_python_test(node):
            match node:
                case ast.UnaryOp(op=ast.Not(), operand=operand):
                    return expression(node, "_ag.negated($test)", test=self._test(operand))
                case ast.BoolOp(op=operator, values=[first, *others]) if not _binds(*others):
                    rest = ast.copy_location(ast.BoolOp(operator, others), others[0]) if others[1:] else others[0]
                    text = f"_ag.{'both' if isinstance(operator, ast.And) else 'either'}($first, lambda: $rest)"
                    return expression(node, text, first=self._test(first), rest=self._test(rest))
        rewritten: ast.expr = self.visit(node)
        return rewritten

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        first, *others = node.values
        if all(map(is_python_test, node.values[:-1])) or _binds(*others):
            return self.generic_visit(node)
        rest = ast.copy_location(ast.BoolOp(node.op, others), others[0]) if others[1:] else others[0]
        text = f"_ag.{'and_' if isinstance(node.op, ast.And) else 'or_'}($first, lambda: $rest)"
        return expression(node, text, first=self.visit(first), rest=self.visit(rest))

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        if not isinstance(node.op, ast.Not) or is_python_test(node):
            return self.generic_visit(node)
        return expression(node, "_ag.number($test)", test=self._test(node))

    def visit_IfExp(self, node: ast.IfExp) -> ast.AST:
        if is_python_test(node.test) or _binds(node.body, node.orelse):
            return self.generic_visit(node)
        parts = {"test": self._test(node.test), "then": self.visit(node.body), "otherwise": self.visit(node.orelse)}
        return expression(node, "_ag.select($test, lambda: $then, lambda: $otherwise)", **parts)

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        if len(node.ops) == 1 or _binds(node):
            return self.generic_visit(node)
        left, middle = (expression(node, name) for name in ("_ag_left", "_ag_middle"))
        first = ast.copy_location(ast.Compare(left, node.ops[:1], [middle]), node)
        rest = ast.copy_location(ast.Compare(middle, node.ops[1:], node.comparators[1:]), node)
        text = "(lambda _ag_left, _ag_middle: _ag.and_($first, lambda: $rest))($left, $middle)"
        operands = {"left": self.visit(node.left), "middle": self.visit(node.comparators[0])}
        return expression(node, text, first=first, rest=self.visit(rest), **operands)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        match node:
            case ast.Call(func=ast.Name(id="super"), args=[]) if self.receiver:  # it may end up in a nested function
                return expression(node, f"super(__class__, {self.receiver})")
            case ast.Call(func=ast.Attribute(value=owner, attr="item"), args=[], keywords=[]):
                return expression(node, "_ag.item($owner)", owner=owner)
            case ast.Call(func=ast.Name(id=name), args=[given], keywords=[]) if name in _CASTS:
                return node if isinstance(given, ast.Starred) else expression(node, f"_ag.cast({name}, $x)", x=given)
            case ast.Call(func=ast.Name(id=name)) if name in (*_PYTHON_TESTS, "super"):
                return node
        node.func = expression(node, "_ag.callee($function)", function=node.func)
        return node

    def visit_Name(self, node: ast.Name) -> ast.AST:
        if isinstance(node.ctx, ast.Load) and node.id in self.maybe_unset:
            return expression(node, f"_ag.read({node.id}, {node.id!r})")
        return node

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        return self.nested(node)

    def visit_ClassDef(self, node: ast.AST) -> ast.AST:
        return node

    visit_AsyncFunctionDef = visit_ClassDef
