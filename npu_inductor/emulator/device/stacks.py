"""Lists the releases of torch_npu that the emulator plays, and how they differ. The facts are from their source."""

import re
from dataclasses import dataclass, replace

from npu_inductor.errors import OptionError


@dataclass(frozen=True)
class Stack:
    """Describes a release of torch_npu, with the CANN that it is paired with. The defaults are the newest's."""

    torch_npu: str
    cann_version: str = "9.1.0"
    binds_if_nodes: bool = True
    has_attention_v3: bool = True  # With it came the older op's random tag and seed arguments, and masks that expand.
    attention_meta_reads_value: bool = True  # Otherwise it gives the result the shape of the query.
    overrides_to_and_dropout: bool = False  # by `npu._npu_dtype_cast` and `npu._npu_dropout`
    matmul_meta_broadcasts: bool = True  # as the kernel of `matmul_backward` always does
    has_newer_fused_ops: bool = True  # They take more arguments, and some metas were mended.
    rotary_meta_keeps_strides: bool = False
    has_nowait_stream: bool = True
    names_operand_types: bool = True  # in further arguments of its quantised matmuls
    refuses_expandable_pinned_memory: bool = True


STACKS = {
    "2.9": Stack(
        "2.9.0",
        "8.5.0",
        binds_if_nodes=False,
        has_attention_v3=False,
        attention_meta_reads_value=False,
        overrides_to_and_dropout=True,
        matmul_meta_broadcasts=False,
        has_newer_fused_ops=False,
        rotary_meta_keeps_strides=True,
        has_nowait_stream=False,
        names_operand_types=False,
        refuses_expandable_pinned_memory=False,
    ),
    "2.10": Stack(
        "2.10.0.post4", binds_if_nodes=False, attention_meta_reads_value=False, rotary_meta_keeps_strides=True
    ),
    "2.12": Stack("2.12.0", attention_meta_reads_value=False, rotary_meta_keeps_strides=True),
    "2.13": Stack("2.13.0"),
    "2.14": Stack("2.14.0"),
}

_SPELLING = re.compile(
    r"(torch[-_]npu\s*(==|-)?\s*)?v?(?P<series>\d+\.\d+)(\.(?P<patch>\d+|[x*]))?"
    r"([.-]?rc\d+)?([._-]?post(?P<post>\d+))?(\+[\w.]+)?"
)


def find(spelling: object) -> Stack:
    """Returns the stack of a release of torch_npu, however that is spelled."""
    match = _SPELLING.fullmatch(spelling.strip().lower()) if isinstance(spelling, str) else None
    if match and (stack := STACKS.get(match["series"])):
        patch = match["patch"] if (match["patch"] or "").isdigit() else "0"
        release = f"{match['series']}.{patch}" + (f".post{match['post']}" if match["post"] else "")
        if stack.binds_if_nodes:
            return replace(stack, torch_npu=release)
        if release in (stack.torch_npu, f"{match['series']}.0"):  # Their other post-releases have other operators.
            return stack
    known = ", ".join(repr(stack.torch_npu) for stack in STACKS.values())
    raise OptionError(f"The emulator cannot play torch_npu {spelling!r}. Give one of these strings: {known}.")
