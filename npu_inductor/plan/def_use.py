"""Finds the variables and symbols that a plan's steps use and define."""

from collections.abc import Iterable, Iterator

from npu_inductor import plan as plans
from npu_inductor.plan.expressions import Expr, symbols_in
from npu_inductor.plan.steps import WAIT


def leaves(nest: object) -> Iterator[object]:
    if isinstance(nest, tuple | list):
        for part in nest:
            yield from leaves(part)
    else:
        yield nest


def _own_operands(step: plans.Step) -> tuple[object, ...]:
    """Gives a step's arguments and results, without its regions'. mypy sees to it that no kind is left out."""
    match step:
        case plans.Tensor():
            return (step,)
        case plans.Free() | plans.Native():  # a native region is never cut, and `addressed` counts its tensors
            return ()
        case plans.Launch():
            return step.args
        case plans.Call():
            return step.args, *step.kwargs.values(), step.results
        case plans.Assign():
            return (step.value,)
        case plans.Assert():
            return (plans.Computed(step.condition),)
        case plans.If():
            return step.predicate, step.negation
        case plans.While():
            return step.predicate, step.history
        case plans.For():
            return (plans.Computed(step.count),)


def _operands(steps: Iterable[plans.Step]) -> Iterator[object]:
    return leaves([_own_operands(step) for step in plans.all_steps(steps)])


def variables_in(nest: object) -> list[str]:
    named = (part for part in leaves(nest) if isinstance(part, plans.Variable | plans.Strided | plans.Tensor))
    return list(dict.fromkeys(part.name for part in named))


def variables(steps: Iterable[plans.Step]) -> list[str]:
    """Lists the tensors and objects that the steps mention, once for each step that does."""
    return [name for step in plans.all_steps(steps) for name in variables_in(_own_operands(step))]


def addressed(plan: plans.Plan) -> set[str]:
    """Finds the tensors whose layout the plan relies on. It relies on none that it only hands whole to PyTorch."""
    steps = list(plans.all_steps(plan.steps))
    names = {part.name for part in (*leaves(plan.outputs), *_operands(plan.steps)) if isinstance(part, plans.Strided)}
    names.update(name for step in steps if isinstance(step, plans.Native) for name in step.tensors)
    return names.union(variables(step for step in steps if isinstance(step, plans.Launch)))


def symbols(steps: Iterable[plans.Step]) -> set[str]:
    expressions: list[Expr] = []
    for part in _operands(steps):
        if isinstance(part, plans.Strided | plans.Tensor):
            expressions += [*part.shape, *part.strides, part.offset if isinstance(part, plans.Strided) else 0]
        elif isinstance(part, plans.Computed):
            expressions.append(part.expr)
    return {name for expression in expressions for name in symbols_in(expression)}


def in_flight_with(step: object, steps: Iterable[plans.Step]) -> list[plans.Step]:
    """Lists the steps around one that no cut may part from it, since a collective is in flight between them."""
    run, pending = list[plans.Step](), 0
    for other in plans.all_steps(steps):
        run.append(other)
        if isinstance(other, plans.Call) and other.op.startswith("_c10d_functional.") and not other.reason:
            pending += -1 if other.op == WAIT else max(len(variables_in(other.results)), 1)
        if not pending:
            if any(member is step for member in run):
                break
            run = []
    return run


def layouts(steps: Iterable[plans.Step]) -> dict[str, plans.Tensor]:
    """Finds the tensors that the steps define."""
    return {part.name: part for part in _operands(steps) if isinstance(part, plans.Tensor)}
