"""Shares a scatter's colliding stores among the cores, where the target has atomics that combine them."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from npu_inductor.codegen.triton.passes.variants import KernelVariant, map_variants
from npu_inductor.ir.nodes import Program
from npu_inductor.targets.base import Target
from npu_inductor.targets.triton import TritonTarget


def has_atomic(target: Target, combiner: str | None, dtype: torch.dtype) -> bool:
    assert isinstance(target, TritonTarget)
    if combiner == "add":
        return dtype in target.atomic_add_types
    return combiner in ("minimum", "maximum") and dtype in target.atomic_min_max_types


def use_atomics(program: Program, target: TritonTarget) -> Program:
    def variants(serial: KernelVariant) -> Iterator[KernelVariant]:
        kernel = serial.kernel
        if (
            kernel.scatters
            and kernel.inner_axes
            and all(has_atomic(target, one.combiner, one.access.dtype) for one in kernel.stores)
        ):
            parallel = serial._replace(kernel=replace(kernel, outer=kernel.rank).simplified(), atomic=True)
            yield parallel
            if parallel.is_repeatable:
                return
        yield serial  # also for calls that demand deterministic algorithms

    return map_variants(program, variants)
