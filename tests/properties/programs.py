"""Random programs, as Python source that a failure can print and a test can keep.

Every value is a small integer, whatever its dtype, so sums are exact in any order and results must equal eager's.
A statement is kept only if eager accepts it on all the inputs, which spares the rules from knowing what is legal.
"""

import dataclasses
import random

import torch

FLOATS = ("torch.float32", "torch.float32", "torch.float32", "torch.float64")
DTYPES = (*FLOATS, *(f"torch.{name}" for name in ("float16", "bfloat16", "int64", "int32", "int16", "uint8", "bool")))
# Around the widths of vectors, tiles and strips, and enough for threads.
SMALL = (1, 2, 3, 4, 5, 6, 8, 12, 17)
LARGE = (2, 3, 7, 16, 24, 33, 48, 67, 130, 257, 1031, 4100)
MAX_ELEMENTS, MAX_MAGNITUDE = 400_000, 40


@dataclasses.dataclass(frozen=True)
class Program:
    """`inputs` holds expressions over the sizes a, b and c. `sizes` has their values for each call."""

    inputs: tuple[str, ...]
    lines: tuple[str, ...]
    outputs: tuple[str, ...]
    sizes: tuple[tuple[int, int, int], ...]
    backward: bool = False

    @property
    def dynamic(self):
        return len(set(self.sizes)) > 1

    @property
    def source(self):
        body = "\n".join([*self.lines, f"return ({', '.join(self.outputs)},)"])
        return f"def program({', '.join(f'x{k}' for k in range(len(self.inputs)))}):\n{_indented(body)}"

    def function(self):
        scope = {"torch": torch, "__name__": __name__}
        exec(self.source, scope)
        return scope["program"]

    def arguments(self, call):
        generator = torch.Generator().manual_seed(call)

        def data(dtype, *shape):
            low, high = (0, 2) if dtype == torch.bool else (0, 9) if dtype == torch.uint8 else (-4, 5)
            return torch.randint(low, high, shape, generator=generator, device="cpu").to(
                torch.get_default_device(), dtype
            )

        scope = {"torch": torch, "data": data, **dict(zip("abc", self.sizes[call]))}
        return [eval(text, scope) for text in self.inputs]

    def __str__(self):
        return f"{self.source}\n# inputs {self.inputs}\n# a, b, c = {self.sizes}, backward = {self.backward}"


def _indented(text):
    return "\n".join(f"    {line}" for line in text.splitlines())


def generate(seed, large=False, dynamic=False, backward=False, control_flow=True):
    rng = random.Random(seed)
    choices = [size for size in (LARGE if large else SMALL) if size > 1 or not dynamic]

    def draw_sizes():
        while True:
            a, b, c = rng.sample(choices, 3) if dynamic else rng.choices(choices, k=3)
            if a * b * c <= MAX_ELEMENTS // 2 and (not large or a * b * c > 20_000):
                return a, b, c

    sizes = (draw_sizes(), draw_sizes()) if dynamic else (draw_sizes(),) * 2
    layouts = ["data(T, a, b, c)", "data(T, c, b, a).permute(2, 1, 0)", "data(T, a, c, b).transpose(1, 2)"]
    layouts += ["data(T, a, b, c + 3)[..., 2:-1]", "data(T, b, c)", "data(T, c)", "data(T, a, 1, c)", "data(T, b, 1)"]
    chosen = [layouts[0], *rng.choices(layouts, k=2), "data(T)"]
    inputs = tuple(text.replace("T", rng.choice(FLOATS if backward else DTYPES)) for text in chosen)
    program = Program(inputs, (), (), sizes, backward)
    scopes = [{f"x{k}": x for k, x in enumerate(program.arguments(call))} for call in range(2)]
    writer = _Writer(rng, scopes, backward, 2 if control_flow else 0, iter(range(10**6)))
    writer.writable = set() if backward else {"x1"}
    writer.statements(rng.randint(6, 18))
    made = [name for name in writer.names if name.startswith("v")]
    outputs = [name for name in made if name not in writer.used or rng.random() < 0.1]
    return dataclasses.replace(program, lines=tuple(writer.lines), outputs=tuple(outputs or ["x0 + 1"]))


def smaller(program):
    """Programs with one output, or one statement, fewer. Some are not valid."""
    for field in ("outputs", "lines"):
        parts = getattr(program, field)
        for k in reversed(range(len(parts))):
            yield dataclasses.replace(program, **{field: parts[:k] + parts[k + 1 :]})


class _Writer:
    """Writes one block, running each statement in every scope as it goes."""

    def __init__(self, rng, scopes, backward, nesting, numbers):
        self.rng, self.scopes, self.backward, self.nesting, self.numbers = rng, scopes, backward, nesting, numbers
        self.names = list(scopes[0])
        self.lines, self.used, self.writable = [], set(), set()

    def statements(self, count):
        rules = [self.pointwise] * 5 + [self.view, self.reduction] * 4 + [self.movement, self.mutation] * 3
        rules += [self.indexed] * 2 + [self.normalisation, self.product]
        rules += [self.branch, self.loop] * bool(self.nesting)
        goal = len(self.lines) + count
        for _ in range(10 * count):
            if len(self.lines) < goal:
                self.picked = []
                self.rng.choice(rules)()

    def pick(self):
        """Mostly a recent value, so that there are chains to fuse."""
        name = self.rng.choice(self.names[-3:] if self.rng.random() < 0.6 else self.names)
        self.picked.append(name)
        return name

    def dim(self, name):
        return self.rng.randrange(max(self.scopes[0][name].ndim, 1))

    def values(self, text):
        try:
            return [eval(text, {"torch": torch, **scope}) for scope in self.scopes]
        except (RuntimeError, IndexError, TypeError, ValueError, ZeroDivisionError):
            return None

    def define(self, text, view_of=None, stand_in=None, before=""):
        """`stand_in` is a cheaper expression whose value has the same form."""
        values = self.values(stand_in or text)
        if values is None or any(not 0 < value.numel() <= MAX_ELEMENTS for value in values):
            return None
        if not view_of and any(value.double().abs().max() > MAX_MAGNITUDE for value in values):
            return self.define(f"({text}) % 11")
        name = f"v{next(self.numbers)}"
        self.lines.append(f"{before}{name} = {text}")
        self.names.append(name)
        self.used.update(self.picked)
        shared = [other for other in self.names[:-1] if _aliases(self.scopes[0][other], values[0])]
        if all(other in self.writable for other in shared) and 0 not in values[0].stride():
            self.writable.add(name)
        for scope, value in zip(self.scopes, values):
            scope[name] = value
        return name

    def fits(self, x, y):
        """Whether they broadcast to a moderate size. Eager is not asked, as it would allocate the result."""
        try:
            shapes = [torch.broadcast_shapes(scope[x].shape, scope[y].shape) for scope in self.scopes]
        except RuntimeError:
            return False
        return all(shape.numel() <= MAX_ELEMENTS for shape in shapes)

    def pointwise(self):
        x, y, k = self.pick(), self.pick(), self.rng.randint(1, 3)
        y = y if self.fits(x, y) else x
        forms = [f"{x} + {y}", f"{x} * {y}", f"{x} - {y}", f"torch.maximum({x}, {y})", f"{x} * {k} + 1", f"{x} > {y}"]
        forms += [f"torch.where({x} > 0, {y}, {k})", f"{x}.add({y}, alpha={k})", f"{x} + {k}.0", f"{x}.abs()"]
        forms += [f"{x}.to({self.rng.choice(FLOATS)})", f"{x} + {x}.shape[-1] % 5", f"torch.full_like({x}, {k})"]
        if not self.backward:
            forms += [f"{x} // {k}", f"({x}.float().sin() * 4).round()", f"{x}.long().to({self.rng.choice(DTYPES)})"]
        self.define(self.rng.choice(forms))

    def view(self):
        x = self.pick()
        self.define(self.view_of(x), view_of=x)

    def view_of(self, x):
        d, e, k = self.dim(x), self.dim(x), self.rng.randint(2, 4)
        lead = ":, " * d
        forms = [f"{x}.transpose({d}, {e})", f"{x}.movedim({d}, -1)", f"{x}[{lead}1:]", f"{x}[{lead}:-1]"]
        forms += [f"{x}[{lead}{k - 2}::{k}]", f"{x}.select({d}, {k - 3})", f"{x}.flatten({min(d, e)}, {max(d, e)})"]
        forms += [f"{x}.unflatten({d}, (-1, {k}))", f"{x}.unflatten({d}, ({k}, -1))", f"{x}.unsqueeze({d})"]
        forms += [f"{x}.reshape({x}.shape[{d}], -1)", f"{x}.reshape(-1, {x}.shape[{d}])", f"{x}.chunk(2, {d})[-1]"]
        return self.rng.choice([*forms, f"{x}.diagonal(0, {d}, {e})"])

    def movement(self):
        x, y = self.pick(), self.pick()
        d, k = self.dim(x), self.rng.randint(1, 3)
        pad = [self.rng.randint(-1, 2) for _ in range(self.rng.choice((2, 4)))]
        forms = [f"{x}.flip({d})", f"{x}.roll({k}, {d})", f"torch.cat([{x}, {y}], {d})", f"{x}.contiguous()"]
        forms += [f"torch.stack([{x}, {x} + 1], {d})", f"torch.nn.functional.pad({x}, {pad}, value=1)", f"{x}.tril()"]
        forms += [f"{x}.expand({k}, *{x}.shape)", f"{x}.repeat_interleave(2, {d})", f"{x}.unfold({d}, {k}, 2)"]
        text = self.rng.choice([*forms, f"{x}.tile(2)", f"{x}.narrow({d}, 1, {x}.shape[{d}] - 1) + {x}.diff(dim={d})"])
        self.define(f"{text} + 1" if "unfold" in text else text)

    def reduction(self):
        x = self.pick()
        d, keep = self.dim(x), self.rng.random() < 0.6
        dims = sorted({d, self.dim(x)})
        forms = [f"{x}.sum({d}, {keep})", f"{x}.sum({dims}, {keep})", f"{x}.amax({dims}, {keep})", f"{x}.sum()"]
        forms += [f"{x}.argmax({d}, {keep})", f"{x}.min({d}, {keep})[{int(keep)}]", f"({x} > 3).any({d}, {keep})"]
        text = self.rng.choice([*forms, f"{x}.cumsum({d})"])
        # Eager's own half-precision sums depend on their order.
        self.define(text.replace(x, f"{x}.float()") if "sum" in text and self.is_half(x) else text)

    def is_half(self, x):
        return self.scopes[0][x].dtype in (torch.float16, torch.bfloat16)

    def normalisation(self):
        """Several sweeps over a row, with a value between them that is worth keeping."""
        x = self.pick()
        d = self.dim(x)
        shifted = f"({x} - {x}.amax({d}, True)).float()"
        if y := self.define(shifted if self.backward else f"({shifted}.cos() * 3).round()"):
            self.picked.append(y)
            self.define(f"{y} + {y}.sum({d}, True) % 5")

    def product(self):
        x = self.pick()
        if all(scope[x].ndim > 1 and scope[x].numel() * scope[x].shape[-2] < 3e7 for scope in self.scopes):
            self.define(f"{x}.float() @ {x}.float().transpose(-1, -2)[..., :5]")

    def indexed(self):
        x = self.pick()
        d = self.dim(x)
        size = f"{x}.shape[{d}]"
        x = f"{x}.float()" if self.is_half(x) else x
        each, rows = f"{x}.long() % {size}", f"torch.arange({size}) * 7 // 3 % {size}"
        reduce, own = self.rng.choice(("sum", "amax", "amin")), self.rng.random() < 0.5
        forms = [f"{x}.gather({d}, {each})", f"{x}.index_select({d}, {rows})", f"{x}[{':, ' * d}-({rows})]"]
        forms += [f"{x}.scatter_add({d}, {each}, {x} + {x})", f"{x}.index_add({d}, {rows}, {x} * {x})"]
        forms += [f"{x}.scatter_reduce({d}, {each}, {x}.flip({d}), {reduce!r}, include_self={own})"]
        forms += [f"{x}.scatter({d}, {each}, 1)", f"{x}.index_copy({d}, torch.arange({size}).flip(0), {x} + {x})"]
        self.define(self.rng.choice(forms))

    def mutation(self):
        if self.backward or not (candidates := [name for name in self.names if name in self.writable]):
            return
        x, y = self.rng.choice(candidates[-4:]), self.pick()
        part = self.view_of(x) if self.rng.random() < 0.7 else x
        forms = [f"{part}.add_(1)", f"{part}.fill_(2)", f"{part}.copy_({y}.abs())", f"{part}.clamp_({y} * 1)"]
        forms += [f"{part}.masked_fill_({y} > 0, 1)", f"{part}.copy_({part}.flip(-1))", f"{part}.mul_({part} > 1)"]
        forms += [f"{x}[1:].copy_({x}[:-1].clone())", f"{x}.copy_({x}.mT + 1)", f"{x}.sub_({x}.amin(-1, True))"]
        if self.values(text := self.rng.choice(forms)) is not None:
            self.lines.append(text)
            self.used.update(self.picked)

    def block(self, header, like, parameters=()):
        """A nested function's lines, and an expression for a new tensor of the form of `like`."""
        scopes = [{**scope, **{name: scope[like].clone() for name in parameters}} for scope in self.scopes]
        inner = _Writer(self.rng, scopes, self.backward, self.nesting - 1, self.numbers)
        inner.statements(self.rng.randint(1, 4))
        last, base = inner.names[-1], parameters[0] if parameters else like
        same = inner.values(f"{last}.expand_as({like})") is not None
        value = f"({base} + {last if same else f'{last}.float().sum()'}) % 7"
        result = f"({value}).to({like}.dtype).contiguous()"
        return f"{header}\n" + _indented("\n".join([*inner.lines, "return "])), result

    def branch(self):
        x, y, n = self.pick(), self.pick(), next(self.numbers)
        text = "".join("".join(self.block(f"def {name}{n}():", x)) + "\n" for name in ("then", "otherwise"))
        predicate = self.rng.choice([f"{y}.long().sum() % 2 == 0", f"{y}.flatten()[0] > 0", f"{y}.numel() % 2 == 0"])
        self.define(f"torch.cond({predicate}, then{n}, otherwise{n})", stand_in=_fresh(x), before=text)

    def loop(self):
        x, y, n = self.pick(), self.pick(), next(self.numbers)
        head, result = self.block(f"def body{n}(k, t{n}):", x, [f"t{n}"])
        # Eager's backward of a loop with no trips is no oracle.
        start = f"{y}.long().sum() % 3{' + 1' * self.backward}"
        call = f"torch.while_loop(lambda k, t: k > 0, body{n}, ({start}, {_fresh(x)}))[1]"
        self.define(call, stand_in=_fresh(x), before=f"{head}k - 1, {result}\n")


def _fresh(name):
    return f"{name}.clone(memory_format=torch.contiguous_format)"


def _aliases(a, b):
    return a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()
