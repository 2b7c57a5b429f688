"""A torch.compile backend for Ascend NPUs and CPUs. Names load on first use, so importing this costs nothing."""

import importlib
from typing import TYPE_CHECKING, Any

from npu_inductor.autograph import autograph  # at once, or the package of that name would take its place
from npu_inductor.errors import Error

if TYPE_CHECKING:
    from npu_inductor.backend import register
    from npu_inductor.explanation import explain
    from npu_inductor.exporter.export import export
    from npu_inductor.frontend.lower.custom_ops import mark_capturable
    from npu_inductor.report import Report
    from npu_inductor.report.recording import record
    from npu_inductor.runtime.artifact.loading import load
    from npu_inductor.runtime.triton.faults import check_faults

__version__ = "0.2.0.dev0"
__all__ = [
    "Error",
    "Report",
    "autograph",
    "check_faults",
    "explain",
    "export",
    "load",
    "mark_capturable",
    "record",
    "register",
]

_MODULES = {
    "check_faults": "runtime.triton.faults",
    "export": "exporter.export",
    "load": "runtime.artifact.loading",
    "mark_capturable": "frontend.lower.custom_ops",
    "register": "backend",
    "explain": "explanation",
    "record": "report.recording",
    "Report": "report",
}


def __getattr__(name: str) -> Any:
    if name in ("cache", "emulator"):
        return importlib.import_module(f"{__name__}.{name}")
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
