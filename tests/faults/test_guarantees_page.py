"""The tests that docs/guarantees.md cites exist. A link's text is a test's name, with spaces."""

import re

from tests.faults.support import ROOT

PAGE = (ROOT / "docs" / "guarantees.md").read_text(encoding="utf-8")
CITATION = re.compile(r"\[([^\]]+)\]\(\.\./(tests/\w+/test_\w+\.py)\)")


def test_every_cited_test_exists():
    cited = CITATION.findall(PAGE)
    assert cited
    for words, file in cited:
        assert f"def test_{words.replace(' ', '_')}(" in (ROOT / file).read_text(encoding="utf-8")


def test_every_promise_and_fault_cites_a_test():
    tables = re.findall(r"\| test \|\n\|[-|]+\n((?:\|.*\n)+)", PAGE)
    assert tables
    assert [row for table in tables for row in table.splitlines() if not CITATION.search(row)] == []
