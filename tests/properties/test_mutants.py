"""Planting the bugs takes minutes, so the suite only checks that each can still be planted."""

import pytest

from tests.properties.mutants import MUTANTS, ROOT


@pytest.mark.parametrize("mutant", MUTANTS, ids=lambda mutant: mutant.bug)
def test_the_text_that_a_mutant_replaces_is_in_the_source_once(mutant):
    source = (ROOT / "eventpregel" / mutant.file).read_text()
    assert source.count(mutant.right) == 1
    compile(source.replace(mutant.right, mutant.wrong), mutant.file, "exec")
