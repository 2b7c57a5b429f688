"""Renders the Jinja templates, which give a kernel its shape, and reads the files of the C++ library."""

import functools
import re
import textwrap
from pathlib import Path

import jinja2
import jinja2.ext

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries the templates and the C++ library inside the package, and a checkout beside it.
_ROOT = next(base for base in (_PACKAGE, _PACKAGE.parent) if (base / "codegen_templates").is_dir())
TEMPLATES = _ROOT / "codegen_templates"


class _AutoIndent(jinja2.ext.Extension):
    """Lets the C++ templates be indented as their code is.

    An expression that stands alone on a line, and a call block, put every line of their text at that line's depth.
    Such an expression may also be a list of lines.
    """

    def preprocess(self, source: str, name: str | None, filename: str | None = None) -> str:
        if not (name and name.startswith("cpp/")):
            return source
        # The empty comment swallows the line's end, so that a text with no lines leaves none.
        source = re.sub(r"(?m)^( *){{ ([^{}\n]*) }}$", r'{{ (\2) | at_depth("\1") }}{##}', source)
        source = re.sub(r"(?m)^( *)(?={% call )", r'{% filter at_depth("\1") %}', source)
        return source.replace("{% endcall %}", "{% endcall %}{% endfilter %}")


def _at_depth(text: str | list[str], margin: str) -> str:
    text = textwrap.dedent(text if isinstance(text, str) else "\n".join(text)).rstrip()
    return text and textwrap.indent(text, margin) + "\n"


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATES),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        auto_reload=False,
        extensions=[_AutoIndent],
    )
    environment.filters["at_depth"] = _at_depth
    return environment


def render(template: str, **values: object) -> str:
    return _environment().get_template(template).render(values)


@functools.cache
def library_file(name: str) -> str:
    """Returns the text of a file of the C++ library, with that of the files that it includes."""
    (path,) = (_ROOT / "csrc").glob(f"*/{name}")
    return re.sub(r'#include "(.+)"\n', lambda found: library_file(found[1]), path.read_text())
