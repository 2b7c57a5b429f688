"""Ops whose lowering depends on a size also compile when that size is dynamic."""

import math

import pytest
import torch
import torch.nn.functional as F
from support.harness import TARGETS, check
from torch import randn


@pytest.mark.slow
@pytest.mark.parametrize(
    "shuffle, target",
    [(F.pixel_shuffle, "ascend"), (F.pixel_shuffle, "host"), (F.pixel_unshuffle, "host"), (F.channel_shuffle, "host")],
)
def test_shuffles(shuffle, target):
    calls = [(randn(2, 18, 6, 9),), (randn(5, 27, 12, 6),)]
    check(lambda x: shuffle(x * 2, 3), *calls[0], more=calls[1:], target=target, dynamic=True, backward=True, graphs=2)


@pytest.mark.parametrize("target", TARGETS)
def test_searches(target):
    def search(x, rows):
        found = torch.searchsorted(rows, x, right=True, out_int32=True)
        if target == "ascend":  # the vendor's compiler takes seconds for each stage
            return found
        return found, torch.bucketize(x * 2, rows[0]) + 1, torch.bucketize(x[0, 7], rows[1])

    def call(length):
        x, rows = randn(3, 11), randn(3, length).sort().values
        x[:, :4], x[:, 4:6] = torch.tensor([math.nan, math.inf, -math.inf, 0]), rows[:, [0, -1]]
        rows[2] = randn(length)  # eager's answer for an unsorted row depends on each step
        return x, rows

    calls = [call(length) for length in (5, 2, 127, 128, 2**15 - 1, 2**15, 70001)]
    check(search, *calls[0], more=calls[1:], target=target, dynamic=True, graphs=1)


@pytest.mark.slow
def test_a_search_that_needs_every_stage():
    calls = [(torch.randint(-9, size + 9, (50,)).int(), torch.arange(size).int()) for size in (9, 2**23 + 5)]
    check(torch.bucketize, *calls[0], more=calls[1:], dynamic=True, graphs=1)
