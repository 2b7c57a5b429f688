"""Rewrites calls, conditional expressions, `and`, `or`, `not` and chained comparisons."""

import ast
import copy
from collections.abc import Callable

from npu_inductor.autograph import analysis
from npu_inductor.autograph.templates import expression

_PYTHON_TESTS = ("isinstance", "issubclass", "hasattr", "callable", "len")
_CASTS = ("bool", "int", "float")
_PREDICATES = ("allclose", "equal", "is_nonzero", "isnan", "isinf", "isfinite")  # may give a Python bool for a tensor
_BINDS = "it may skip an assignment with :="


def is_python_test(node: ast.expr) -> bool:
    """Tells whether an expression is surely no tensor, so that a branch on it needs no rewriting."""
    match node:
        case ast.Compare(comparators=[ast.Constant(value=bool())]):
            return False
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


def _in_python(test: ast.expr, why: str) -> ast.expr:
    return test if is_python_test(test) else expression(test, f"_ag.stays_python($test, {why!r})", test=test)


def _as_value(key: ast.expr) -> ast.expr:
    """Spells a subscript so that it can be an argument."""
    if isinstance(key, ast.Tuple):
        return ast.copy_location(ast.Tuple([*map(_as_value, key.elts)], ast.Load()), key)
    if isinstance(key, ast.Slice):
        bounds = {name: getattr(key, name) or expression(key, "None") for name in ("lower", "upper", "step")}
        return expression(key, "_ag.Slice($lower, $upper, $step)", **bounds)
    return key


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
        if all(map(is_python_test, node.values[:-1])):
            return self.generic_visit(node)
        if _binds(*others):
            node.values = [*(_in_python(self.visit(part), _BINDS) for part in node.values[:-1]), self.visit(others[-1])]
            return node
        rest = ast.copy_location(ast.BoolOp(node.op, others), others[0]) if others[1:] else others[0]
        text = f"_ag.{'and_' if isinstance(node.op, ast.And) else 'or_'}($first, lambda: $rest)"
        return expression(node, text, first=self.visit(first), rest=self.visit(rest))

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        if not isinstance(node.op, ast.Not) or is_python_test(node):
            return self.generic_visit(node)
        return expression(node, "_ag.number($test)", test=self._test(node))

    def visit_IfExp(self, node: ast.IfExp) -> ast.AST:
        if is_python_test(node.test):
            return self.generic_visit(node)
        if _binds(node.body, node.orelse):
            self.generic_visit(node)
            node.test = _in_python(node.test, _BINDS)
            return node
        parts = {"test": self._test(node.test), "then": self.visit(node.body), "otherwise": self.visit(node.orelse)}
        return expression(node, "_ag.select($test, lambda: $then, lambda: $otherwise)", **parts)

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        if len(node.ops) == 1:
            return self._comparison(node, self.visit(node.left), node.ops[0], self.visit(node.comparators[0]))
        if _binds(node):
            return self.generic_visit(node)
        left, middle = (expression(node, name) for name in ("_ag_left", "_ag_middle"))
        first = ast.copy_location(ast.Compare(left, node.ops[:1], [middle]), node)
        rest = ast.copy_location(ast.Compare(middle, node.ops[1:], node.comparators[1:]), node)
        text = "(lambda _ag_left, _ag_middle: _ag.and_($first, lambda: $rest))($left, $middle)"
        operands = {"left": self.visit(node.left), "middle": self.visit(node.comparators[0])}
        return expression(node, text, first=self.visit(first), rest=self.visit(rest), **operands)

    def _comparison(self, node: ast.Compare, left: ast.expr, kind: ast.cmpop, right: ast.expr) -> ast.expr:
        """Rewrites the comparisons that Dynamo would decide wrongly, or not at all, for a traced number."""
        match left, kind, right:
            case _, ast.In() | ast.NotIn(), _ if not isinstance(getattr(left, "value", None), str):
                text = "_ag.contains(_ag.operand($left), _ag.operand($right))"
            case _, ast.Is() | ast.IsNot(), ast.Constant(value=bool()):
                text = "_ag.is_bool($left, $right)"
            case ast.Name(), ast.Eq() | ast.NotEq(), ast.Name() if ast.dump(left) == ast.dump(right):
                return expression(node, f"_ag.compared_with_itself($left, {isinstance(kind, ast.Eq)})", left=left)
            case _:
                if not isinstance(kind, ast.Is | ast.IsNot | ast.In | ast.NotIn):
                    left, right = (
                        part if isinstance(part, ast.Constant) else expression(part, "_ag.operand($part)", part=part)
                        for part in (left, right)
                    )
                return ast.copy_location(ast.Compare(left, [kind], [right]), node)
        text = f"_ag.number(_ag.negated({text}))" if isinstance(kind, ast.NotIn | ast.IsNot) else text
        return expression(node, text, left=left, right=right)

    def visit_JoinedStr(self, node: ast.JoinedStr) -> ast.AST:
        """Computes an f-string's values ahead of it, since Dynamo can't resume in the middle of one."""
        own = [part for part in node.values if isinstance(part, ast.FormattedValue)]
        if not own or _binds(node):
            return self.generic_visit(node)
        values = ast.copy_location(ast.Tuple([self.visit(field.value) for field in own], ast.Load()), node)
        for k, field in enumerate(own):
            field.value = expression(node, f"_ag_values[{k}]")
            field.format_spec = field.format_spec and self.generic_visit(field.format_spec)  # type: ignore[assignment]
        template = "(lambda _ag_values: $string)(_ag.concrete($values, 'is formatted'))"
        return expression(node, template, string=node, values=values)

    def visit_comprehension(self, node: ast.comprehension) -> ast.AST:
        self.generic_visit(node)
        node.ifs = [_in_python(test, "it decides how many items a comprehension has") for test in node.ifs]
        return node

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        may_be_traced = analysis.reads(node.slice) and not isinstance(node.ctx, ast.Del)
        self.generic_visit(node)
        if not may_be_traced:
            return node
        if isinstance(node.ctx, ast.Load):
            return expression(node, "_ag.at($owner, $key)", owner=node.value, key=_as_value(node.slice))
        node.value = expression(node, "_ag.Place($owner, $key)", owner=node.value, key=_as_value(node.slice))
        node.slice = expression(node, "0")
        return node

    def _quantified(self, node: ast.Call, name: str, given: ast.expr) -> ast.expr:
        """Rewrites `any` or `all`, so that the items of a generator expression can be skipped."""
        match given:
            case ast.GeneratorExp(generators=[only]) if not _binds(given):
                items, only.iter = self.visit(only.iter), expression(given, "(_ag_item,)")
                tests = self.visit(ast.copy_location(ast.ListComp(given.elt, [only]), given))
                text = f"_ag.quantified({name}, $items, lambda _ag_item: $tests)"
                return expression(node, text, items=items, tests=tests)
        return expression(node, f"_ag.quantified({name}, $items, None)", items=self.visit(given))

    def visit_Call(self, node: ast.Call) -> ast.AST:
        match node:
            case ast.Call(func=ast.Name(id="any" | "all" as quantifier), args=[given], keywords=[]):
                if not isinstance(given, ast.Starred):
                    return self._quantified(node, quantifier, given)
        self.generic_visit(node)
        match node:
            case ast.Call(func=ast.Attribute(value=owner, attr=name)) if name in _PREDICATES:
                node.func = expression(node, f"_ag.predicate($owner, {name!r})", owner=owner)
                return node
            case ast.Call(func=ast.Attribute(attr="pop" | "insert"), args=[ast.expr() as key, *_]):
                if not isinstance(key, ast.Constant | ast.Starred):
                    node.args[0] = expression(key, "_ag.concrete($key, 'indexes a Python collection')", key=key)
            case ast.Call(func=ast.Call(func=ast.Attribute(value=ast.Name(id="_ag"), attr="at") as operator)):
                operator.attr = "chosen"
                return node
            case ast.Call(func=ast.Name(id="super"), args=[]) if self.receiver:  # it may end up in a nested function
                return expression(node, f"super(__class__, {self.receiver})")
            case ast.Call(func=ast.Attribute(value=owner, attr="item"), args=[], keywords=[]):
                return expression(node, "_ag.item($owner)", owner=owner)
            case ast.Call(func=ast.Name(id=name), args=[given], keywords=[]) if name in _CASTS:
                return node if isinstance(given, ast.Starred) else expression(node, f"_ag.cast({name}, $x)", x=given)
            case ast.Call(func=ast.Name(id="max" | "min" as pick), args=[first, second], keywords=[]):
                if not any(isinstance(given, ast.Starred) for given in node.args):
                    return expression(node, f"_ag.extreme({pick}, $first, $second)", first=first, second=second)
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
