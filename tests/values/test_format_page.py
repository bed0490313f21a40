import json
import re
from pathlib import Path

from eventpregel.codec import basics, objects, standard
from eventpregel.core.values.deltas import apply

PAGE = (Path(__file__).parents[2] / "docs" / "value-format.md").read_text(encoding="utf-8")


def test_every_tag_is_documented():
    tags = {*basics.READERS, *objects.READERS, *standard.READERS, "error", "numpy"}
    assert {tag for tag in tags if f"`{tag}`" not in PAGE} == set()


def test_the_example_delta_does_what_the_page_says():
    example = re.search(r"turns `(.*?)` into\s`(.*?)`:\s+```json(.*?)```", PAGE, re.DOTALL)
    old, new, ops = map(json.loads, example.groups())
    assert apply(old, ops) == new
