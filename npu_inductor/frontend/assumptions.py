"""What is assumed of symbolic sizes: for a cache key, and so that a hit can add the guards that a compile added."""

from collections.abc import Iterable
from typing import Any

import sympy
from torch._guards import TracingContext
from torch.utils._sympy import functions

from npu_inductor.frontend.fingerprint import Uncacheable
from npu_inductor.runtime.expressions import Expr


class Assumptions:
    """Those of the frame that Dynamo is compiling, as they stand when this is made."""

    def __init__(self) -> None:
        context: Any = TracingContext.try_get()
        self.env: Any = context and context.fake_mode and context.fake_mode.shape_env
        if self.env is None:
            raise Uncacheable("it does not come from Dynamo")
        self.known = len(self.env.guards)
        examples = self.env.backed_var_to_val if hasattr(self.env, "backed_var_to_val") else self.env.var_to_val
        self.examples = {symbol: value for symbol, value in examples.items() if symbol.is_integer}
        self.symbols = {symbol.name: symbol for symbol in self.examples}

    def text(self) -> str:
        ranges = sorted(f"{symbol} {bounds}" for symbol, bounds in self.env.var_to_range.items())
        replaced = sorted(f"{symbol} = {expr}" for symbol, expr in self.env.replacements.items())
        promised = [str(fact.expr) for facts in self.env.deferred_runtime_asserts.values() for fact in facts]
        guards = [str(guard.expr) for guard in self.env.guards]
        return repr((ranges, replaced, promised, guards, self.env.settings))

    def added(self) -> tuple[Expr, ...]:
        guards = [guard.expr for guard in self.env.guards[self.known :]]
        plain = tuple(map(self._plain, guards))
        if [self._expression(guard) for guard in plain] != guards:
            raise Uncacheable("one of its guards cannot be written down")
        return plain

    def hold(self, guards: Iterable[Expr]) -> bool:
        """For the example's sizes. It adds no guard."""
        return all(self._expression(guard).xreplace(self.examples) == sympy.true for guard in guards)

    def install(self, guards: Iterable[Expr]) -> None:
        for guard in guards:
            self.env.evaluate_expr(self._expression(guard))

    def _plain(self, expr: Any) -> Expr:
        if expr.is_Symbol and expr in self.examples:
            return expr.name
        if expr.is_Integer:
            return int(expr)
        if expr.is_Float:
            return float(expr)
        if not expr.args or _class(type(expr).__name__) is not type(expr):
            raise Uncacheable(f"it has a guard on {expr}")
        return (type(expr).__name__, *map(self._plain, expr.args))

    def _expression(self, plain: Expr) -> Any:
        if isinstance(plain, tuple):
            return _class(plain[0])(*map(self._expression, plain[1:]))
        return self.symbols[plain] if isinstance(plain, str) else sympy.sympify(plain)


def _class(name: str) -> Any:
    return getattr(functions, name, None) or getattr(sympy, name, None)
