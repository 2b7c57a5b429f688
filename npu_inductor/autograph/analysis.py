"""Answers questions about statements: what they read and assign, where they jump, and what is live before them."""

import ast
from collections.abc import Iterable, Iterator, Mapping, Sequence

Names = frozenset[str]
Jump = type[ast.stmt]  # Break, Continue or Return
JUMPS = (ast.Break, ast.Continue, ast.Return)
LOOPS = (ast.For, ast.While)
SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
TRIES = (ast.Try, getattr(ast, "TryStar", ast.Try))
OPAQUE = (*TRIES, ast.Match)  # statements whose own control flow is never rewritten


def walk(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """Yields these nodes and all below them, but for the inside of nested functions and classes."""
    for node in nodes:
        yield node
        if not isinstance(node, SCOPES):
            yield from walk(ast.iter_child_nodes(node))


def reads(*nodes: ast.AST | None) -> Names:
    """Lists the names that are read, in nested functions too."""
    found: set[str] = set()
    for node in (inner for outer in nodes if outer for inner in ast.walk(outer)):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Store):
            found.add(node.id)
        elif isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
            found.add(node.target.id)
        elif isinstance(node, ast.Nonlocal):
            found.update(node.names)
    return frozenset(found)


def assigns(*nodes: ast.AST) -> Names:
    """Lists the names of this scope that may be bound or deleted."""
    inside = list(walk(nodes))
    private = set(walk(node.target for node in inside if isinstance(node, ast.comprehension)))
    found: set[str | None] = set()
    for node in inside:
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load) and node not in private:
            found.add(node.id)
        elif isinstance(node, ast.alias):
            found.add(node.asname or node.name.partition(".")[0])
        elif isinstance(node, (*SCOPES, ast.ExceptHandler, ast.MatchAs, ast.MatchStar, ast.MatchMapping)):
            found.add(getattr(node, "name", None) or getattr(node, "rest", None))
    return frozenset(filter(None, found))


def parameters(function: ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda) -> list[str]:
    given = function.args
    every = (*given.posonlyargs, *given.args, given.vararg, *given.kwonlyargs, given.kwarg)
    return [parameter.arg for parameter in every if parameter]


def captures(block: Sequence[ast.stmt]) -> dict[str, int]:
    """Finds the variables that a closure may read later, each with the first line from which one may exist."""
    found: dict[str, int] = {}

    def visit(node: ast.AST, parent: ast.AST | None, loop_line: int | None) -> None:
        if isinstance(node, SCOPES) or (isinstance(node, ast.GeneratorExp) and not isinstance(parent, ast.Call)):
            own: set[str] = set()
            if isinstance(node, ast.FunctionDef | ast.Lambda):
                own = {*parameters(node), *assigns(*ast.iter_child_nodes(node))} - shared(node)
            for name in reads(node) - own:
                found.setdefault(name, loop_line or node.lineno)
            return
        for child in ast.iter_child_nodes(node):
            visit(child, node, loop_line or (node.lineno if isinstance(node, LOOPS) else None))

    for statement in block:
        visit(statement, None, None)
    return found


def shared(function: ast.AST) -> Names:
    """Lists the names that are declared `global` or `nonlocal`, here or in a nested function."""
    declarations = (node for node in ast.walk(function) if isinstance(node, ast.Global | ast.Nonlocal))
    return frozenset(name for node in declarations for name in node.names)


def jumps(*nodes: ast.AST) -> frozenset[Jump]:
    """Lists the kinds of jump that leave these statements."""
    found: set[Jump] = set()
    for node in nodes:
        if isinstance(node, JUMPS):
            found.add(type(node))
        elif isinstance(node, LOOPS):
            found |= (jumps(*node.body) & {ast.Return}) | jumps(*node.orelse)
        elif not isinstance(node, (*SCOPES, ast.expr)):
            found |= jumps(*ast.iter_child_nodes(node))
    return frozenset(found)


def has_opaque_jumps(*nodes: ast.AST) -> bool:
    return any(isinstance(node, OPAQUE) and jumps(node) for node in walk(nodes))


def is_endless(loop: ast.stmt) -> bool:
    return isinstance(loop, ast.While) and isinstance(loop.test, ast.Constant) and bool(loop.test.value)


def falls_through(block: Sequence[ast.stmt]) -> bool:
    """Tells whether control may reach the end of a block."""
    for statement in block:
        if isinstance(statement, (*JUMPS, ast.Raise)):
            return False
        if isinstance(statement, ast.If) and not (falls_through(statement.body) or falls_through(statement.orelse)):
            return False
        if isinstance(statement, ast.While) and is_endless(statement) and ast.Break not in jumps(*statement.body):
            return False
    return True


def live_before(block: Sequence[ast.stmt], live: Names, targets: Mapping[Jump, Names]) -> Names:
    """Lists the variables that may be read before they are assigned, given those after the block and its jumps."""
    for statement in reversed(block):
        if isinstance(statement, JUMPS):
            live = reads(statement) | targets[type(statement)]
        elif isinstance(statement, ast.If):
            sides = (live_before(side, live, targets) for side in (statement.body, statement.orelse))
            live = reads(statement.test).union(*sides)
        elif isinstance(statement, LOOPS):
            live = live_at_head(statement, live, targets) | reads(getattr(statement, "iter", None))
        elif isinstance(statement, ast.With):
            live = (live_before(statement.body, live, targets) - assigns(*statement.items)) | reads(*statement.items)
        elif isinstance(statement, OPAQUE):
            live = live.union(reads(statement), *(targets[jump] for jump in jumps(statement)))
        elif isinstance(statement, ast.Raise):
            live = reads(statement)
        else:
            live = (live - _surely_assigned(statement)) | reads(statement)
    return live


def live_at_head(loop: ast.For | ast.While, after: Names, targets: Mapping[Jump, Names]) -> Names:
    """Lists the variables that are live between two trips. One pass is enough, since a second could add none."""
    trip = live_before(loop.body, Names(), {**targets, ast.Break: after, ast.Continue: Names()})
    leaving = Names() if is_endless(loop) else live_before(loop.orelse, after, targets)
    if isinstance(loop, ast.While):
        return reads(loop.test) | trip | leaving
    return (trip - assigns(loop.target)) | reads(loop.target) | leaving


def _surely_assigned(statement: ast.stmt) -> Names:
    if isinstance(statement, ast.Assign):
        return assigns(*statement.targets)
    if isinstance(statement, ast.AnnAssign):
        return assigns(statement.target) if statement.value else Names()
    return assigns(statement) if isinstance(statement, (*SCOPES, ast.Import, ast.ImportFrom)) else Names()
