"""Rewrites a function's `if`, `while`, `for` and `assert` statements, and the jumps out of them.

A statement keeps its Python form for a Python value, and gains a functional form for a traced one. There each block is
a function from the variables that the statement assigns to their new values, a jump sets flags, and what follows a
jump is under a branch on them. Blocks inside a functional form have only that form, so that code does not double with
each level.
"""

import ast
import copy
import dataclasses
import itertools
from collections.abc import Mapping, Sequence

from npu_inductor.autograph import analysis, optionals
from npu_inductor.autograph.analysis import Jump, Names
from npu_inductor.autograph.conventions import DEAD, FLAG, OPERATORS, RESULT, NotConvertible
from npu_inductor.autograph.expressions import Expressions, is_python_test
from npu_inductor.autograph.templates import expression, listed, statements

Block = list[ast.stmt]
_RETURNED = f"{FLAG}_returned"
_NEEDS_ITS_FRAME = ("locals", "eval", "exec")


@dataclasses.dataclass(frozen=True)
class _Context:
    """Says where a block stands."""

    targets: Mapping[Jump, Names]  # what is live where each kind of jump lands
    flags: Mapping[Jump, tuple[str, ...]]  # what each kind sets. One that is missing stays Python's own jump.
    guard: str  # the flag that is set once the rest of this block is to be skipped
    functional: bool = False
    frozen: bool = False  # a `try` in a functional form, whose handlers must see each assignment at once
    always_live: Names = frozenset()
    crossed: str = "a try or a match"  # what makes a jump stay Python's own

    def carried_by(self, jumps: frozenset[Jump]) -> Names:
        """Lists the added variables that these jumps assign."""
        flags = Names(flag for jump in jumps for flag in self.flags.get(jump, ()))
        return flags | {RESULT} if ast.Return in jumps else flags

    def live_after(self, jumps: frozenset[Jump]) -> Names:
        return self.always_live.union(*(self.targets[jump] for jump in jumps))


@dataclasses.dataclass(frozen=True)
class _Side:
    block: Block
    live: Names  # at its end
    known: str = "pass"  # a statement of what the test has shown


def rewrite(function: ast.FunctionDef, is_method: bool = False) -> ast.FunctionDef:
    """Returns the rewritten function. It finds the operators by an import, and so needs no new global or cell."""
    inside = list(analysis.walk(function.body))
    if any(isinstance(node, ast.Yield | ast.YieldFrom) for node in inside):
        raise NotConvertible("its function is a generator")
    for call in (node for node in inside if isinstance(node, ast.Call) and isinstance(node.func, ast.Name)):
        if (name := ast.unparse(call.func)) in _NEEDS_ITS_FRAME or (name in ("vars", "dir") and not call.args):
            raise NotConvertible(f"its function calls {name}()")
    rewritten = copy.copy(function)
    rewritten.body = _Function(optionals.rewrite(function), is_method).body()
    return rewritten


def _nested(function: ast.FunctionDef) -> ast.FunctionDef:
    try:
        return rewrite(function)
    except NotConvertible:
        return function


class _Function:
    def __init__(self, function: ast.FunctionDef, is_method: bool) -> None:
        self.function, self.numbers = function, itertools.count()
        self.top = _Context({ast.Return: Names()}, {ast.Return: (_RETURNED,)}, _RETURNED)
        parameters = analysis.parameters(function)
        self.captured = analysis.captures(function.body)
        own = analysis.assigns(*function.body) - set(parameters)
        unset = own & analysis.live_before(function.body, Names(), self.top.targets)
        unbinding = [node for node in analysis.walk(function.body) if isinstance(node, ast.Delete | ast.ExceptHandler)]
        # These can't be handed to a block and back.
        self.pinned = {
            **dict.fromkeys(unset & self.captured.keys(), "a nested function reads"),
            **{name: "is deleted" for node in unbinding for name in _unbound_by(node)},
            **dict.fromkeys(analysis.shared(function), "is global or nonlocal"),
        }
        self.own, self.maybe_unset = own - self.pinned.keys(), unset - self.pinned.keys()
        self.handed: set[str] = set()
        self.expressions = Expressions(self.maybe_unset, parameters[0] if is_method and parameters else None, _nested)

    def body(self) -> Block:
        at, block = self.function, self.function.body
        block = self.block([*block, *statements(block[-1], "return None")], Names(), self.top)
        start = [f"from npu_inductor.autograph import operators as {OPERATORS}", f"{_RETURNED} = False"]
        start += [f"{name} = {DEAD!r}" for name in sorted({RESULT, *(self.handed & self.own - self.maybe_unset)})]
        start += [f"{name} = _ag.UNSET" for name in sorted(self.maybe_unset & self.handed)]
        return [*statements(at, "\n".join(start)), *block, *statements(at.body[-1], f"return {RESULT}")]

    def block(self, block: Sequence[ast.stmt], live: Names, context: _Context) -> Block:
        lives = [live | context.always_live]
        for statement in reversed(block[1:]):
            lives.append(analysis.live_before([statement], lives[-1], context.targets) | context.always_live)
        result: Block = []
        for position, statement in enumerate(block):
            after, rest = lives.pop(), list(block[position + 1 :])
            jumps = analysis.jumps(statement).intersection(context.flags)
            if not (jumps and rest and analysis.falls_through([statement])):
                result += self.statement(statement, after, context)
                if jumps:
                    break
            elif joined := _with_rest(statement, rest):
                return result + self.statement(joined, live | context.always_live, context)
            else:
                result += self.statement(statement, after, context)
                return result + self.unless(statement, context.guard, context.live_after(jumps), rest, live, context)
        return result or statements(self.function, "pass")

    def statement(self, node: ast.stmt, live: Names, context: _Context) -> Block:
        if isinstance(node, ast.If):
            sides = (_Side(side, _live_at_end(side, live, context)) for side in (node.body, node.orelse))
            return self.branch(node, node.test, *sides, live=live, context=context)
        if isinstance(node, analysis.LOOPS):
            return self.loop(node, live, context)
        if isinstance(node, analysis.JUMPS):
            return self.jump(node, context)
        if isinstance(node, (ast.With, *analysis.OPAQUE)):
            return [self.compound(node, live, context)]
        if isinstance(node, ast.Assert):
            checked = copy.copy(node)
            test = self.expressions.test(node.test)
            checked.test = expression(node, f"_ag.check($test, {_failure(node)!r})", test=test)
            checked.msg = node.msg and self.expressions.value(node.msg)
            return [checked]
        if isinstance(node, ast.AnnAssign) and node.value:  # a block's parameter may not be annotated again
            node = ast.copy_location(ast.Assign([node.target], node.value), node)
        match node:
            case ast.Assign(targets=[ast.Attribute(value=ast.Name(id=owner), attr=name)]) if (
                not name.startswith("__") and owner not in self.maybe_unset
            ):
                text = (
                    f"_ag_value = $value\nif not _ag.lends({owner}, {name!r}, _ag_value):\n {owner}.{name} = _ag_value"
                )
                return statements(node, text, value=self.expressions.value(node.value))
            case ast.AugAssign(target=ast.Attribute() | ast.Subscript() as place) if _has_plain_key(place):
                return self.update(node, place)
        if isinstance(node, ast.AugAssign) and (name := ast.unparse(node.target)) in self.maybe_unset:
            return [*statements(node, f"{name} = _ag.read({name}, {name!r})"), self.expressions.statement(node)]
        return [self.expressions.statement(node)]

    def update(self, node: ast.AugAssign, place: ast.Attribute | ast.Subscript) -> Block:
        """Splits `self.count += 1`. For a tensor its store changes nothing, but Dynamo takes it for a side effect."""
        if isinstance(place, ast.Attribute):
            key, target = expression(node, repr(place.attr)), f"_ag_owner.{place.attr}"
        else:
            key, target = self.expressions.value(place.slice), "_ag.Place(_ag_owner, _ag_key)[0]"
        text = f"_ag_owner, _ag_key = $owner, $key\n_ag_old = _ag_value = {target}\n_ag_value += $value\n"
        text += f"if not _ag.is_stored(_ag_owner, _ag_key, _ag_old, _ag_value):\n {target} = _ag_value"
        owner, value = self.expressions.value(place.value), self.expressions.value(node.value)
        block = statements(node, text, owner=owner, key=key, value=value)
        next(step for step in block if isinstance(step, ast.AugAssign)).op = node.op
        return block

    def jump(self, node: ast.Break | ast.Continue | ast.Return, context: _Context) -> Block:
        if type(node) not in context.flags or (isinstance(node, ast.Return) and not context.functional):
            return [self.expressions.statement(node)]
        flags = statements(node, f"{' = '.join(context.flags[type(node)])} = True")
        if not isinstance(node, ast.Return):
            return flags
        value = self.expressions.value(node.value or expression(node, "None"))
        return [*statements(node, f"{RESULT} = $value", value=value), *flags]

    def compound(self, node: ast.stmt, live: Names, context: _Context) -> ast.stmt:
        """Rewrites the blocks of a `with`, `try` or `match`."""
        if not isinstance(node, ast.With):
            always = analysis.live_before([node], live, context.targets)
            context = dataclasses.replace(context, flags={}, frozen=context.functional, always_live=always)
        node = copy.deepcopy(node)
        for item in getattr(node, "items", ()):
            item.context_expr = self.expressions.value(item.context_expr)
        for owner in (node, *getattr(node, "handlers", ()), *getattr(node, "cases", ())):
            for field in ("body", "orelse", "finalbody"):
                if block := getattr(owner, field, None):
                    setattr(owner, field, self.block(block, live, context))
        return node

    def obstacle(self, nodes: Sequence[ast.stmt], context: _Context) -> str | None:
        """Says why these statements can't become functions, if they can't."""
        if context.frozen:
            return "it is in a try or match statement, inside control flow on a tensor"
        if analysis.has_opaque_jumps(*nodes) or analysis.jumps(*nodes).difference(context.flags):
            return f"its break, continue or return crosses {context.crossed}"
        last = max((node.end_lineno or node.lineno for node in nodes), default=0)
        for name in sorted(analysis.assigns(*nodes)):
            if name in self.pinned or self.captured.get(name, last + 1) <= last:
                return f"it assigns `{name}`, which {self.pinned.get(name, 'a nested function reads')}"
        if any(isinstance(node, ast.Global | ast.Nonlocal) for node in analysis.walk(nodes)):
            return "it declares a variable global or nonlocal"
        return None

    def unless(self, at: ast.stmt, flag: str, jumped: Names, rest: Block, live: Names, context: _Context) -> Block:
        """Runs `rest` only if the flag is clear. `jumped` is what is live if it is not."""
        skip = _Side([], jumped, f"{flag} = True")
        go_on = _Side(rest, _live_at_end(rest, live, context), f"{flag} = False")
        return self.branch(at, expression(at, flag), skip, go_on, live=live, context=context, flag=flag)

    def branch(
        self, at: ast.stmt, test: ast.expr, *sides: _Side, live: Names, context: _Context, flag: str | None = None
    ) -> Block:
        def python_form(test: ast.expr) -> Block:
            then, otherwise = (self.block(side.block, live, context) for side in sides)
            return statements(at, "if $test:\n $then\nelse:\n $otherwise", test=test, then=then, otherwise=otherwise)

        both, rewritten = [node for side in sides for node in side.block], self.expressions.test(test)
        if is_python_test(test):
            return python_form(rewritten)
        if why := self.obstacle(both, context):
            return python_form(expression(at, f"_ag.stays_python($test, {why!r})", test=rewritten))
        added = context.carried_by(analysis.jumps(*both)) | ({flag} if flag else Names())
        names = sorted(analysis.assigns(*both) | added)
        inner = dataclasses.replace(context, functional=True)
        form: Block = []
        for title, side in zip(("_ag_then", "_ag_else"), sides):
            block = [*statements(at, side.known), *self.block(side.block, live, inner)]
            if side.block and isinstance(last := side.block[-1], ast.Raise) and isinstance(block[-1], ast.Raise):
                nothing = listed(repr(DEAD) for _ in names)
                block[-1:-1] = statements(last, f"if _ag.fails({_failure(last)!r}):\n return {nothing}")
            form += self.function_of(at, title, names, block, side.live | added)
        variables = listed(names)
        form += statements(at, f"{variables} = _ag.branch(_ag_test, _ag_then, _ag_else, {tuple(names)}, {variables})")
        if not context.functional:
            python = python_form(expression(at, "_ag_test"))
            form = statements(at, "if _ag.is_traced(_ag_test):\n $form\nelse:\n $python", form=form, python=python)
        return [*statements(at, "_ag_test = $test", test=rewritten), *form]

    def function_of(
        self, at: ast.stmt, title: str, names: Sequence[str], block: Block, live: Names, first: Sequence[str] = ()
    ) -> Block:
        self.handed.update(names)
        text = f"def {title}{listed([*first, *names])}:\n $block\n return {_state(names, live)}"
        return statements(at, text, block=block)

    def loop(self, node: ast.For | ast.While, live: Names, context: _Context) -> Block:
        head = analysis.live_at_head(node, live, context.targets) | context.always_live
        trips = copy.copy(node)
        trips.orelse = []
        inner = dataclasses.replace(context, targets={**context.targets, ast.Break: live, ast.Continue: head})
        if why := self.obstacle([trips], context):
            inner = dataclasses.replace(inner, flags={}, crossed=f"a loop that stays Python, since {why}")
            return [self.python_loop(node, why, live, context, inner)]

        number, jumps = next(self.numbers), analysis.jumps(*node.body)
        broke, skipped = f"{FLAG}_broke{number}", f"{FLAG}_skipped{number}"
        own = (broke, skipped) if ast.Continue in jumps else (broke,)
        flags = {ast.Break: own, ast.Continue: (skipped,), ast.Return: (*own, *context.flags.get(ast.Return, ()))}
        inner = dataclasses.replace(inner, flags={jump: flags[jump] for jump in jumps}, guard=own[-1])
        added = context.carried_by(jumps & {ast.Return})
        leaves = bool(jumps - {ast.Continue})
        left = live if ast.Break in jumps else context.always_live
        # A trip starts only where no jump has been taken.
        clear = statements(node, f"{' = '.join(sorted({*own, *added} - {RESULT}))} = False")
        loop = _Loop(number, broke, leaves, sorted(analysis.assigns(trips) | added), clear, head, left, added, inner)
        form = self.while_loop(node, loop) if isinstance(node, ast.While) else self.for_loop(node, loop)
        form = [*statements(node, f"{broke} = False"), *form]
        if not node.orelse:
            return form
        if not leaves:
            return form + self.block(node.orelse, live, context)
        return form + self.unless(node, broke, left, node.orelse, live, context)

    def python_loop(
        self, node: ast.For | ast.While, why: str, live: Names, outer: _Context, inner: _Context
    ) -> ast.stmt:
        node = copy.copy(node)
        if isinstance(node, ast.While):
            node.test = expression(node, f"_ag.stays_python($test, {why!r})", test=self.expressions.test(node.test))
        else:
            node.iter = self.expressions.value(node.iter)
        node.body = self.block(node.body, inner.targets[ast.Continue], inner)
        node.orelse = self.block(node.orelse, live, outer)
        return node

    def trip(self, node: ast.For | ast.While, loop: "_Loop", functional: bool) -> Block:
        context = dataclasses.replace(loop.context, functional=functional)
        return [*loop.clear, *self.block(node.body, loop.head, context)]

    def while_loop(self, node: ast.While, loop: "_Loop") -> Block:
        """Makes the test the last step of a trip, so that it runs as often as in Python, whatever it does."""
        go = f"{FLAG}_go{loop.number}"
        names = [go, *([loop.broke] if loop.leaves else []), *loop.variables]
        test = expression(node, f"not {loop.broke} and $test", test=node.test) if loop.leaves else node.test
        again = statements(node, f"{go} = _ag.truth($test)", test=self.expressions.test(test))
        live = loop.between_trips | {go}
        form = self.function_of(node, "_ag_trip", names, [*self.trip(node, loop, True), *again], live)
        form += statements(node, f"{listed(names)} = _ag.while_loop(_ag_trip, {tuple(names)}, {_state(names, live)})")
        if not loop.context.functional:
            text = f"while _ag.proceeds({go}):\n $trip\n $again\nif _ag.is_traced({go}):\n $form"
            form = statements(node, text, trip=self.trip(node, loop, False), again=again, form=form)
        return [*statements(node, f"{go} = _ag.truth($test)", test=self.expressions.test(node.test)), *form]

    def for_loop(self, node: ast.For, loop: "_Loop") -> Block:
        """Runs trips in Python until a jump depends on a tensor, and hands the others to the operators."""
        bind = [
            self.expressions.statement(ast.copy_location(ast.Assign([node.target], expression(node, "_ag_item")), node))
        ]
        given, items, done = (f"_ag_{role}{loop.number}" for role in ("given", "items", "done"))
        sources: list[str] = []
        match node.iter:
            case ast.Call(func=ast.Name(id="range"), args=bounds, keywords=[]):
                values = ast.copy_location(ast.Tuple([*map(self.expressions.value, bounds)], ast.Load()), node)
                header = expression(node, "_ag.span(range, $bounds)", bounds=values)
            case _ if loop.leaves:
                header = self.noting_sources(node.iter, given, sources)
            case _:
                trip = [*bind, *self.trip(node, loop, loop.context.functional)]
                header = self.expressions.value(node.iter)
                return statements(node, "for _ag_item in $header:\n $trip", header=header, trip=trip)

        names, live = [loop.broke, *loop.variables], loop.between_trips
        trip = [*bind, *self.trip(node, loop, True)]
        form = self.function_of(node, "_ag_trip", names, trip, live, first=["_ag_item"])
        stay = statements(node, f"{loop.broke} = True")
        form += self.function_of(node, "_ag_left", names, stay, loop.left | loop.added | {loop.broke})
        steps = f"_ag.Steps({given}, {items}, {done}, {listed(sources)}, {loop.leaves})"
        call = f"_ag.for_loop({steps}, _ag_trip, _ag_left, {tuple(names)}, {_state(names, live)})"
        form += statements(node, f"{listed(names)} = {call}")
        if not loop.context.functional:
            text = f"for _ag_item in {items}:\n $trip\n"
            if loop.leaves:
                text += f" {done} += 1\n if _ag.stops({loop.broke}):\n  break\n"
            text += f"if _ag.is_unfinished({given}, {loop.broke}):\n $form"
            form = statements(node, text, trip=[*bind, *self.trip(node, loop, False)], form=form)
        start = f"{given} = $header\n{items} = _ag.iterator({given})\n{done} = 0"
        return [*statements(node, start, header=header), *form]

    def noting_sources(self, node: ast.expr, prefix: str, sources: list[str]) -> ast.expr:
        """Rewrites a loop's header to keep what it takes its items from, below any `enumerate`, `zip` or `reversed`."""
        match node:
            case ast.Call(func=ast.Name(id="enumerate" | "zip" | "reversed")):
                call = copy.copy(node)
                call.args = [self.noting_sources(given, prefix, sources) for given in node.args]
                call.keywords = [self.expressions.visit(copy.deepcopy(keyword)) for keyword in node.keywords]
                return call
            case ast.Starred(value=value):
                return ast.copy_location(ast.Starred(self.noting_sources(value, prefix, sources), ast.Load()), node)
        sources.append(f"{prefix}_{len(sources)}")
        return expression(node, f"({sources[-1]} := $value)", value=self.expressions.value(node))


@dataclasses.dataclass(frozen=True)
class _Loop:
    number: int
    broke: str  # the flag that a `break` or a `return` sets
    leaves: bool  # it has either
    variables: list[str]
    clear: Block
    head: Names  # what is live when a trip starts
    left: Names  # what is live after a jump out of the loop
    added: Names  # what a `return` assigns
    context: _Context  # of its body

    @property
    def between_trips(self) -> Names:
        return self.head | self.left | self.added | {self.broke}


def _state(names: Sequence[str], live: Names) -> str:
    return listed(name if name in live else repr(DEAD) for name in names)


def _live_at_end(block: Block, live: Names, context: _Context) -> Names:
    return context.live_after(analysis.jumps(*block)) | (live if analysis.falls_through(block) else Names())


def _with_rest(node: ast.stmt, rest: Block) -> ast.If | None:
    """Moves what follows an `if` into its one side that gets there, which spares a second branch."""
    if isinstance(node, ast.If):
        for ends, goes_on in (("body", "orelse"), ("orelse", "body")):
            if not analysis.falls_through(getattr(node, ends)):
                joined = copy.copy(node)
                setattr(joined, goes_on, [*getattr(node, goes_on), *rest])
                return joined
    return None


def _has_plain_key(place: ast.Attribute | ast.Subscript) -> bool:
    return isinstance(place, ast.Attribute) or isinstance(place.slice, ast.Name | ast.Constant)


def _unbound_by(node: ast.Delete | ast.ExceptHandler) -> Names:
    return analysis.assigns(node) if isinstance(node, ast.Delete) else Names(filter(None, [node.name]))


def _failure(node: ast.Assert | ast.Raise) -> str:
    """Words an error from its source, since the values in its message are not known while tracing."""
    match node:
        case ast.Assert():
            kind, message = "AssertionError", node.msg or node.test
        case ast.Raise(exc=ast.Call(func=function, args=[message, *_])):
            kind = ast.unparse(function)
        case _:
            return ast.unparse(node).removeprefix("raise ")
    return f"{kind}: {message.value if isinstance(message, ast.Constant) else ast.unparse(message)!s}"
