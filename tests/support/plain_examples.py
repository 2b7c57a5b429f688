"""Makes the four examples whose control flow is plain Python, with calls that take different paths."""

import inspect
from typing import NamedTuple

import pytest
import torch

from examples import conjugate_gradient, early_exit, layer_skipping


class Example(NamedTuple):
    function: object
    calls: list
    loops: bool = False  # its second result then counts the trips


def classifier(device):
    model = early_exit.EarlyExit().eval().to(device)
    return Example(model, [(x,) for x in early_exit.example_inputs(model).values()])


def skipping(device):
    x = torch.randn(2, 16, 64).to(device)
    return Example(layer_skipping.transformer(layers=2).to(device), [(x,), (-x,)])


def solver(device):
    calls = [conjugate_gradient.problem(shift=shift, device=device) for shift in (16.0, 2.0)]
    return Example(inspect.unwrap(conjugate_gradient.solve), calls, loops=True)


def generation(device):
    from examples import generation_loop  # it imports transformers

    generator = generation_loop.Generator(generation_loop.tiny_llama(), stop=7).to(device)
    calls = [(torch.randint(3, 32, (1, 4)).to(device), torch.rand(12).to(device)) for _ in range(2)]
    return Example(generator, calls, loops=True)


MAKERS = {make.__name__: make for make in (classifier, skipping, solver, generation)}
NAMES = ["classifier", "skipping", "solver", pytest.param("generation", marks=pytest.mark.slow)]
