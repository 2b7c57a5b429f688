"""The Jinja environment. Templates give a kernel its shape; every decision is made before one renders."""

import functools
from pathlib import Path
from typing import Any

import jinja2

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries the templates inside the package, and a checkout beside it.
TEMPLATES = next(path for base in (_PACKAGE, _PACKAGE.parent) if (path := base / "codegen_templates").is_dir())


@functools.cache
def _environment() -> jinja2.Environment:
    return jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATES),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        auto_reload=False,
    )


def render(template: str, **values: Any) -> str:
    return _environment().get_template(template).render(values)


@functools.cache
def verbatim(name: str) -> str:
    """A file of the templates folder that has nothing to fill in."""
    return (TEMPLATES / name).read_text()
