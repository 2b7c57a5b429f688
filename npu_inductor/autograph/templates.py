"""Builds syntax trees from snippets of Python, placed on the user's line so that tracebacks name it."""

import ast
from collections.abc import Iterable, Sequence

Part = ast.expr | Sequence[ast.stmt]


class _Filler(ast.NodeTransformer):
    def __init__(self, parts: dict[str, Part]) -> None:
        self.parts = parts

    def visit_Name(self, node: ast.Name) -> Part:
        return self.parts.get(node.id, node)

    def visit_Expr(self, node: ast.Expr) -> Part | ast.stmt:
        filled = self.visit(node.value)
        return ast.copy_location(ast.Expr(filled), node) if isinstance(filled, ast.expr) else filled


def statements(at: ast.AST, text: str, **parts: Part) -> list[ast.stmt]:
    """Parses a snippet, and puts each part where the snippet has `$` and its name."""
    module = ast.parse(text.replace("$", "_ag_part_"))
    place = {"lineno": at.lineno, "end_lineno": at.lineno, "col_offset": 0, "end_col_offset": 0}  # type: ignore[attr-defined]
    for node in ast.walk(module):
        vars(node).update(place if hasattr(node, "lineno") else {})
    _Filler({f"_ag_part_{name}": part for name, part in parts.items()}).visit(module)
    return module.body


def expression(at: ast.AST, text: str, **parts: Part) -> ast.expr:
    (statement,) = statements(at, text, **parts)
    assert isinstance(statement, ast.Expr)
    return statement.value


def listed(items: Iterable[str]) -> str:
    """Spells a tuple, or a list of parameters in its parentheses."""
    return f"({''.join(f'{item}, ' for item in items)})"
