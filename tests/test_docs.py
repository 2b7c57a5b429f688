"""The manual's links resolve, and it names every page, example, option, environment variable and pass."""

import dataclasses
import re
from pathlib import Path

from npu_inductor import pipeline
from npu_inductor.options import Options

ROOT = Path(__file__).resolve().parents[1]
README = ROOT / "README.md"
PAGES = sorted((ROOT / "docs").glob("*.md"))


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def links(page):
    """Yields the file and the anchor of each link within the repository."""
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", re.sub(r"`[^`]*`", "", prose(page))):
        yield (page.parent / path).resolve() if path else page, anchor


def unnamed(names, page):
    return set(names) - set(re.findall(r"`(\w+)", prose(ROOT / "docs" / page)))


def test_links_resolve():
    assert not [
        (page.name, target.name, anchor)
        for page in (README, *PAGES)
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]


def test_the_readme_links_every_page_and_example():
    assert not {*PAGES, *(ROOT / "examples").glob("*.py")} - {target for target, _ in links(README)}


def test_options_and_variables_are_documented():
    source = "".join(path.read_text() for path in (ROOT / "npu_inductor").rglob("*.py"))
    variables = re.findall(r"NPU_INDUCTOR_\w+", source)
    assert not unnamed([*variables, *(field.name for field in dataclasses.fields(Options))], "options.md")


def test_passes_are_documented():
    lists = (pipeline.PORTABLE, pipeline.LAYOUT, *pipeline.SCHEDULING.values())
    assert not unnamed([each.name for passes in lists for each in passes], "passes.md")
