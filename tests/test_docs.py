"""The manual's examples run, print what the manual says, and its links lead somewhere.

The `python` blocks of a page are one script, run in an empty directory. A comment on the line
before a block changes that:

    <!-- not run -->             leaves it out
    <!-- save as agent.py -->    writes it to that file instead
    <!-- new process -->         starts another script, which runs when the one before has ended
    <!-- output -->              marks text that the page must print
"""

import importlib.util
import inspect
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple, Unpack, get_args, get_origin

import pytest

import eventpregel

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
OPTIONAL = {
    "anthropic",
    "cryptography",
    "httpx",
    "langchain",
    "langchain_core",
    "langgraph",
    "openai",
    "opentelemetry",
    "psycopg",
    "ray",
}

MARKS = r"|not run|new process|output|save as [\w.]+"
FENCE = re.compile(
    r"^(?: *<!-- (?P<mark>[\w .]+) -->\n\n?)?(?P<indent> *)(?P<fence>`{3,})(?P<language>.*)\n"
    r"(?P<body>(?:.*\n)*?) *(?P=fence)$",
    re.MULTILINE,
)

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


class Block(NamedTuple):
    line: int
    language: str
    mark: str
    code: str


def blocks(text):
    for found in FENCE.finditer(text):
        code = re.sub(f"(?m)^{found['indent']}", "", found["body"])
        line = text.count("\n", 0, found.start("body"))
        yield Block(line, found["language"].strip(), found["mark"] or "", code)


def scripts(text):
    """The blocks that run, each on its own lines, so that a traceback points into the page."""
    sources = []
    for block in blocks(text):
        if block.language == "python" and block.mark in ("", "new process"):
            if block.mark or not sources:
                sources.append("")
            sources[-1] += "\n" * (block.line - sources[-1].count("\n")) + block.code
    return sources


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


def run(source, path):
    path.write_text(source, encoding="utf-8")
    command = [sys.executable, "-X", "utf8", path]
    ran = subprocess.run(command, cwd=path.parent, capture_output=True, encoding="utf-8")
    if ran.returncode:  # A name such as ToolNode imports its optional package itself.
        skip_if_missing(re.findall(r"No module named '(\w+)", ran.stderr))
    assert ran.returncode == 0, f"The line numbers of page.py are those of the page.\n{ran.stderr}"
    return ran.stdout


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if scripts(page.read_text(encoding="utf-8"))],
    ids=lambda page: page.name,
)
def test_examples_run(page, tmp_path):
    text = page.read_text(encoding="utf-8")
    files = {b.mark.split()[-1]: b.code for b in blocks(text) if b.mark.startswith("save as ")}
    for source in (*files.values(), *scripts(text)):
        skip_if_missing(re.findall(r"(?m)^\s*(?:from|import) (\w+)", source))
    for name, source in files.items():
        (tmp_path / name).write_text(source, encoding="utf-8")
    printed = "".join(run(source, tmp_path / "page.py") for source in scripts(text))
    for block in blocks(text):
        if block.mark == "output":
            assert block.code in printed, f"{page.name}:{block.line}; it printed:\n{printed}"


@each_page
def test_examples_that_do_not_run_are_still_python(page):
    for block in blocks(page.read_text(encoding="utf-8")):
        assert re.fullmatch(MARKS, block.mark), f"{page.name}:{block.line}"
        if block.language == "python" and block.mark == "not run":
            indented = "".join(f" {line}" for line in block.code.splitlines(keepends=True))
            compile("\n" * (block.line - 1) + f"async def _():\n{indented}\n pass", page, "exec")


@each_page
def test_relative_links_lead_somewhere(page):
    assert list(broken_links(page)) == []


def test_a_script_holds_only_the_blocks_that_run():
    text = "```python\na\n```\n<!-- not run -->\n```python\nb\n```\n- c\n  ```python\n  d\n  ```\n"
    assert scripts(text) == ["\na\n\n\n\n\n\n\n\nd\n"]
    two = scripts(text.replace("not run", "new process"))
    assert [source.split() for source in two] == [["a"], ["b", "d"]]


def test_a_missing_page_or_heading_is_a_broken_link(tmp_path):
    page = tmp_path / "a.md"
    page.write_text("# The `log`\n[1](a.md#the-log) [2](#gone) [3](b.md) `f[4](x)`\n")
    assert list(broken_links(page)) == ["#gone", "b.md"]


def reference():
    """The names in the reference's code spans and headings."""
    text = prose((ROOT / "docs" / "reference.md").read_text(encoding="utf-8"))
    return set(re.findall(r"\w+", " ".join(re.findall(r"`[^`\n]+`|^#+ .*", text, re.MULTILINE))))


def test_the_reference_has_every_public_name():
    assert {*eventpregel.__all__, *eventpregel._LAZY} - reference() == set()


@pytest.mark.parametrize(
    "name",
    [
        *("StateGraph", "CompiledGraph", "EventLog", "Pregel", "NodeBuilder", "BaseChannel"),
        *("Command", "Runtime", "RetryPolicy", "TimeoutPolicy", "CachePolicy", "entrypoint"),
        *("effect", "task", "interrupt", "WhatIf", "why", "diff", "status", "register_type"),
    ],
)
def test_the_reference_has_every_method_and_argument(name):
    thing = getattr(eventpregel, name)
    members = {
        key: value
        for key, value in inspect.getmembers(thing, inspect.isfunction)
        if not key.startswith("_")
    }
    names = set(members)
    for function in (thing, *members.values()):
        for parameter in inspect.signature(function).parameters.values():
            if parameter.kind is not parameter.VAR_KEYWORD:
                names.add(parameter.name)
            elif get_origin(parameter.annotation) is Unpack:
                names.update(get_args(parameter.annotation)[0].__annotations__)
    assert names - {"self", "function", "program"} - reference() == set()
