"""Comparing two trees, and saying how they differ."""

import difflib
from collections.abc import Iterator
from itertools import islice
from typing import Final

from eventpregel.core.commands import MISSING
from eventpregel.core.values.deltas import same
from eventpregel.core.values.digest import canonical
from eventpregel.core.values.plain import brief, printable
from eventpregel.core.values.trees import TAG, Tree

_WIDTH: Final = 160
_MOST_LINES: Final = 60


def alike(old: Tree, new: Tree) -> bool:
    """Equal and of the same types. The order of a dict's keys does not count."""
    if old is MISSING or new is MISSING:
        return old is new
    return same(old, new) or canonical(old) == canonical(new)


def describe_changes(old: Tree, new: Tree) -> list[str]:
    """Lines that name each place that differs, then what it was (`-`) and is (`+`)."""
    lines = list(islice(_changes(old, new, ""), _MOST_LINES + 1))
    return lines if len(lines) <= _MOST_LINES else [*lines[:-1], "… and more"]


def _changes(old: Tree, new: Tree, path: str) -> Iterator[str]:
    if alike(old, new):
        return
    if type(old) is type(new) is list:
        yield from _list_changes(old, new, path)
    elif type(old) is type(new) is dict and TAG not in old and TAG not in new:
        for key in {**old, **new}:
            step = f".{key}" if key.isidentifier() else f"[{brief(key)}]"
            yield from _changes(old.get(key, MISSING), new.get(key, MISSING), path + step)
    elif _same_container(old, new) and (lines := list(_content_changes(old, new, path))):
        yield from lines
    else:
        if path:
            yield printable(path.removeprefix(".")) + ":"
        yield from _leaf_changes(old, new)


def _same_container(old: Tree, new: Tree) -> bool:
    return (
        type(old) is type(new) is dict
        and (old.get(TAG), old.get("type")) == (new.get(TAG), new.get("type"))
        and old.get(TAG) in ("object", "tuple", "deque", "send", "command", "overwrite")
    )


def _content_changes(old: Tree, new: Tree, path: str) -> Iterator[str]:
    ours, theirs = old["v"], new["v"]
    has_ids = old[TAG] == "object" and "id" in ours and "id" in theirs
    # Let the digest say whether the ids count: it knows those that were drawn at random.
    if has_ids and alike(old, {**old, "v": {**ours, "id": theirs["id"]}}):
        theirs = {**theirs, "id": ours["id"]}
    return islice(_changes(ours, theirs, path), _MOST_LINES + 1)


def _list_changes(old: list[Tree], new: list[Tree], path: str) -> Iterator[str]:
    matcher = difflib.SequenceMatcher(None, [*map(canonical, old)], [*map(canonical, new)])
    for action, start, stop, new_start, new_stop in matcher.get_opcodes():
        if action != "equal":
            for step in range(max(stop - start, new_stop - new_start)):
                before = old[start + step] if start + step < stop else MISSING
                after = new[new_start + step] if new_start + step < new_stop else MISSING
                index = start + step if after is MISSING else new_start + step
                yield from _changes(before, after, f"{path}[{index}]")


def _leaf_changes(old: Tree, new: Tree) -> Iterator[str]:
    if type(old) is type(new) is str and max(len(old), len(new)) > _WIDTH // 2:
        yield from _text_changes(old, new)
        return
    for sign, tree in ("-", old), ("+", new):
        if tree is not MISSING:
            yield f"  {sign} {brief(tree, _WIDTH)}"


def _text_changes(old: str, new: str) -> Iterator[str]:
    """The changed lines of a long text, each cut down to where it starts to differ."""
    ours, theirs = old.splitlines(keepends=True), new.splitlines(keepends=True)
    for action, start, stop, new_start, new_stop in difflib.SequenceMatcher(
        None, ours, theirs
    ).get_opcodes():
        if action == "equal":
            continue
        before, after = ours[start:stop], theirs[new_start:new_stop]
        pairs = zip("".join(before[:1]), "".join(after[:1]), strict=False)
        shared = next((at for at, (a, b) in enumerate(pairs) if a != b), None)
        if shared is None:
            shared = min(len(line) for line in (*before[:1], *after[:1])) if before and after else 0
        skip = shared - _WIDTH // 4 if shared > _WIDTH // 2 else 0
        for sign, lines in ("-", before), ("+", after):
            for number, line in enumerate(lines):
                shown = "…" + line[skip:] if skip and not number else line
                yield f"  {sign} {brief(shown, _WIDTH)}"
