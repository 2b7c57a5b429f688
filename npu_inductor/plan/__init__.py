"""Defines the Plan, a compiled program as plain data. The JIT, the cache and artifacts all run this one form.

Tensors and scalars are variables, referred to by name. Dtypes and devices are strings, and sizes are `Expr`s.
"""

# ruff: noqa: F401
from npu_inductor.plan.debug_info import (
    USER_KERNEL,
    Branch,
    Comparison,
    Entry,
    EntryKind,
    Fallback,
    LibraryCall,
    Loop,
    Tally,
    all_entries,
)
from npu_inductor.plan.program import FORMAT_VERSION, Check, Kernel, Plan
from npu_inductor.plan.steps import (
    Assert,
    Assign,
    Binding,
    BindingSource,
    Call,
    Computed,
    ControlFlow,
    For,
    Free,
    If,
    InCapture,
    Launch,
    Literal,
    LiteralKind,
    Native,
    Operand,
    Region,
    Step,
    Strategy,
    Strided,
    Tensor,
    Variable,
    While,
    all_steps,
)
