"""The manual's examples run, print what the manual says, and its links lead somewhere.

The `python` blocks of a page are one script, run in an empty directory. A comment on the line
before a block changes that: `<!-- not run -->` leaves it out, and `<!-- output -->` marks a block
that the script must print.
"""

import importlib.util
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
OPTIONAL = {"anthropic", "httpx", "langchain_core", "langgraph", "openai", "psycopg", "ray"}

FENCE = re.compile(
    r"^(?: *<!-- (?P<mark>[a-z ]+) -->\n\n?)?(?P<indent> *)(?P<fence>`{3,})(?P<language>.*)\n"
    r"(?P<body>(?:.*\n)*?) *(?P=fence)$",
    re.MULTILINE,
)

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


class Block(NamedTuple):
    line: int
    language: str
    mark: str | None
    code: str


def blocks(text):
    for found in FENCE.finditer(text):
        code = re.sub(f"(?m)^{found['indent']}", "", found["body"])
        line = text.count("\n", 0, found.start("body"))
        yield Block(line, found["language"].strip(), found["mark"], code)


def script(text):
    """The blocks that run, each on its own lines, so that a traceback points into the page."""
    source = ""
    for block in blocks(text):
        if block.language == "python" and block.mark != "not run":
            source += "\n" * (block.line - source.count("\n")) + block.code
    return source


def prose(text):
    return FENCE.sub("", text)


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose(page.read_text(encoding="utf-8")))
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    text = re.sub(r"`[^`\n]*`", "code", prose(page.read_text(encoding="utf-8")))
    for link in re.findall(r"\]\(([^)\s]+)", text):
        if not re.match(r"[a-z]+:", link):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (
                anchor and target.suffix == ".md" and anchor not in anchors(target)
            ):
                yield link


def skip_if_missing(names):
    for name in sorted(OPTIONAL.intersection(names)):
        if importlib.util.find_spec(name) is None:
            pytest.skip(f"the page needs {name}, which is not installed")


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if script(page.read_text(encoding="utf-8"))],
    ids=lambda page: page.name,
)
def test_examples_run(page, tmp_path):
    text = page.read_text(encoding="utf-8")
    source = script(text)
    skip_if_missing(re.findall(r"(?m)^\s*(?:from|import) (\w+)", source))
    path = tmp_path / f"page_{page.stem.replace('-', '_')}.py"
    path.write_text(source, encoding="utf-8")
    ran = subprocess.run(
        [sys.executable, "-X", "utf8", path], cwd=tmp_path, capture_output=True, encoding="utf-8"
    )
    if ran.returncode:  # A name such as ToolNode imports its optional package itself.
        skip_if_missing(re.findall(r"No module named '(\w+)", ran.stderr))
    assert ran.returncode == 0, f"Line numbers are those of {page.name}.\n{ran.stderr}"
    for block in blocks(text):
        if block.mark == "output":
            assert block.code in ran.stdout, f"{page.name}:{block.line}; it printed:\n{ran.stdout}"


@each_page
def test_examples_that_do_not_run_are_still_python(page):
    for block in blocks(page.read_text(encoding="utf-8")):
        assert block.mark in (None, "not run", "output"), f"{page.name}:{block.line}"
        if block.language == "python" and block.mark == "not run":
            indented = "".join(f" {line}" for line in block.code.splitlines(keepends=True))
            compile("\n" * (block.line - 1) + f"async def _():\n{indented}\n pass", page, "exec")


@each_page
def test_relative_links_lead_somewhere(page):
    assert list(broken_links(page)) == []


def test_a_script_holds_only_the_blocks_that_run():
    text = "```python\na\n```\n<!-- not run -->\n```python\nb\n```\n- c\n  ```python\n  d\n  ```\n"
    assert script(text) == "\na\n\n\n\n\n\n\n\nd\n"


def test_a_missing_page_or_heading_is_a_broken_link(tmp_path):
    page = tmp_path / "a.md"
    page.write_text("# The `log`\n[1](a.md#the-log) [2](#gone) [3](b.md) `f[4](x)`\n")
    assert list(broken_links(page)) == ["#gone", "b.md"]
