"""The options of `torch.compile(..., options=...)`, checked once and immutable afterwards."""

import dataclasses
import difflib
import os
from collections.abc import Iterable, Mapping
from typing import Any

from npu_inductor.errors import OptionError
from npu_inductor.runtime.torch_internals import inductor_options

_CHOICES: dict[str, tuple[object, ...]] = {
    "target": ("auto", "ascend", "host", "cuda"),
    "graphs": ("auto", True, False),
    "branches": ("auto", "node", "kernel", "host"),
    "scatter": ("auto", "kernel", "eager"),
    "matmul": ("auto", "library", "kernel"),
    "attention": ("auto", "library", "kernel"),
    "autotune": (False, True),
    "fallback": ("allow", "error"),
    "random": ("fused", "eager"),
    "freezing": (False, True),
    "check_numerics": (False, True),
    "dry_run": (False, True),
}
_MODES: dict[str, dict[str, object]] = {
    "default": {},
    "reduce-overhead": {"graphs": True},
    "max-autotune": {"autotune": True, "graphs": True},
    "max-autotune-no-cudagraphs": {"autotune": True},
}
# Inductor's switches that have an equivalent: our option, and its values for off and for on.
_FROM_INDUCTOR: dict[str, tuple[str, object, object]] = {
    "triton.cudagraphs": ("graphs", False, True),
    "fallback_random": ("random", "fused", "eager"),
    "max_autotune": ("autotune", False, True),
    "max_autotune_gemm": ("autotune", False, True),
    "max_autotune_pointwise": ("autotune", False, True),
    "coordinate_descent_tuning": ("autotune", False, True),
}


@dataclasses.dataclass(frozen=True)
class Options:
    target: str = "auto"
    soc: str | None = None
    cann_version: str | None = None
    graphs: str | bool = "auto"
    branches: str = "auto"
    scatter: str = "auto"
    fallback: str = "allow"
    freezing: bool = False
    check_numerics: bool = False
    random: str = "fused"
    disable_passes: str = ""
    dry_run: bool = False
    matmul: str = "auto"
    attention: str = "auto"
    autotune: bool = False

    @staticmethod
    def parse(options: Mapping[str, Any] | None = None, mode: str | None = None, explaining: bool = False) -> "Options":
        if mode is not None and mode not in _MODES:
            raise OptionError(f"unknown mode {mode!r}. {suggest(mode, _MODES)}")
        if options is not None and not isinstance(options, Mapping):
            raise OptionError(f"options must be a dict, not {type(options).__name__}")
        values = {
            "disable_passes": os.environ.get("NPU_INDUCTOR_DISABLE_PASSES", ""),
            **_MODES[mode or "default"],
            **_translated(options or {}),
        }
        names = [field.name for field in dataclasses.fields(Options)]
        for name, value in values.items():
            if name not in names:
                if str(name).replace("-", "_") in inductor_options():
                    raise OptionError(f"option {name!r} is Inductor's, and has no equivalent here. {_valid(names)}")
                raise OptionError(f"unknown option {name!r}. {suggest(name, names)}")
            if name not in _CHOICES:
                if not isinstance(value, str) and not (value is None and getattr(Options, name) is None):
                    raise OptionError(f"option {name!r} takes a string, not {value!r}")
            elif not any(type(value) is type(choice) and value == choice for choice in _CHOICES[name]):
                raise OptionError(f"option {name!r} cannot be {value!r}. {suggest(value, _CHOICES[name])}")
        if values.get("dry_run") and not explaining:
            raise OptionError("option 'dry_run' is for npu_inductor.explain only, as it gives no results")
        return Options(**values)


def _translated(options: Mapping[str, Any]) -> dict[str, Any]:
    """Replaces Inductor's options by their equivalents. Of several for one of ours, any that is on decides."""
    ours: dict[str, Any] = {}
    theirs: dict[str, object] = {}
    for given, value in options.items():
        if (row := _FROM_INDUCTOR.get(str(given).replace("-", "_"))) is None:
            ours[given] = value
            continue
        name, off, on = row
        if not isinstance(value, bool):
            raise OptionError(f"option {given!r} cannot be {value!r}. {suggest(value, (False, True))}")
        theirs[name] = on if value else theirs.get(name, off)
    return theirs | ours


def suggest(given: object, valid: Iterable[object]) -> str:
    by_text = {str(choice).lower(): choice for choice in valid}
    text = str(bool(given) if isinstance(given, int) else given).lower()
    nearest = by_text[difflib.get_close_matches(text, by_text, n=1, cutoff=0)[0]]
    return f"Did you mean {nearest!r}? {_valid(by_text.values())}"


def _valid(choices: Iterable[object]) -> str:
    return f"Valid: {', '.join(map(repr, choices))}."
