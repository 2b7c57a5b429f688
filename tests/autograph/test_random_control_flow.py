"""Random Python programs give the same with autograph as without, whether they become one graph or not."""

import importlib.util
import random

import pytest
import torch

from npu_inductor import autograph
from npu_inductor.backend import backend

# All values are small integers, so that no rounding can tip a test.
TENSORS = ["a", "b", "x", "(a + b) % 7", "(b * 2 + n) % 5", "a.flip(0)", "(a - 1).clamp(min=-3)"]
TESTS = ["a.sum() > 6", "b[0] < 2", "a.max().item() >= 4", "bool(b[1] == a[1])", "n % 2 == 0", "1 < a[2] <= 4", "flag"]


class Writer:
    def __init__(self, seed, updates):
        self.random, self.updates, self.loops = random.Random(seed), updates, 0

    def test(self):
        first, second = self.random.choices(TESTS, k=2)
        return self.random.choice([first, first, f"not {first}", f"{first} and {second}", f"{first} or {second}"])

    def block(self, depth, in_loop):
        lines = [line for _ in range(self.random.randint(1, 2)) for line in self.statement(depth, in_loop)]
        return [f"    {line}" for line in lines]

    def statement(self, depth, in_loop):
        pick = self.random.choice
        name, value = pick("ab"), pick(TENSORS)
        kind = pick(["set", "set", "jump", *["if", "if", "while", "for"] * (depth > 0)])
        if kind == "set":
            forms = [f"{name} = {value}", "n += 1", f"{name} = {value} if {self.test()} else {pick(TENSORS)}"]
            updates = [f"{name} += 1", f"cache[{pick('012')}] = {name}[0]", "log.append(1)"] * self.updates
            return [pick([*forms, "a, b = b, a + 1", *updates])]
        if kind == "jump":
            return [f"if {self.test()}:", f"    {pick([f'return {value}, n', *['break', 'continue'] * in_loop])}"]
        if kind == "if":
            otherwise = pick([[], ["else:", *self.block(depth - 1, in_loop)]])
            return [f"if {self.test()}:", *self.block(depth - 1, in_loop), *otherwise]
        self.loops += 1
        k = f"k{self.loops}"
        if kind == "while":
            head = [f"{k} = 0", f"while {k} < 3 and ({self.test()}):", f"    {k} += 1"]
        else:
            head = [f"for {k} in {pick(['range(3)', '(1, 2)', 'range(a[0].long() % 3)'])}:", f"    n += {k}"]
        return [*head, *self.block(depth - 1, True), *pick([[], [], ["else:", *self.block(0, in_loop)]])]

    def program(self):
        start = ["def program(x, cache, log, flag):", "    a, b, n = x + 1, x * 2, 0"]
        return "\n".join([*start, *self.block(2, False), *self.block(1, False), "    return a + b, n", ""])


def check(seed, compiler, folder):
    updates = seed % 2
    (path := folder / "program.py").write_text(text := Writer(seed, updates).program())
    spec = importlib.util.spec_from_file_location(f"program{seed}", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    compiled = torch.compile(autograph(module.program), backend=compiler, fullgraph=not updates)
    for x in torch.randint(-1, 5, (6, 3)).float():
        ours, theirs = ([x.clone(), torch.zeros(3), []] for _ in range(2))
        got, wanted = compiled(*ours, seed % 3 == 0), module.program(*theirs, seed % 3 == 0)
        torch.testing.assert_close((got, ours), (wanted, theirs), rtol=0, atol=0, msg=lambda why: f"{why}\n{text}")


@pytest.mark.parametrize("seed", [*range(8), *(pytest.param(k, marks=pytest.mark.slow) for k in range(8, 120))])
def test_the_rewriting(seed, tmp_path):
    check(seed, "eager", tmp_path)


@pytest.mark.parametrize("seed", [200, *(pytest.param(k, marks=pytest.mark.slow) for k in range(201, 212))])
def test_through_the_compiler(seed, tmp_path):
    check(seed, backend, tmp_path)
