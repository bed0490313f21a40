"""Deltas: how one tree differs from another, as a few operations addressed by path.

    ["set", path, value]
    ["remove", path]
    ["splice", path, start, count, items_or_text_or_entries]

Each operation sees the result of the one before. docs/value-format.md has the details.
"""

from collections.abc import Iterator
from functools import partial
from itertools import compress
from operator import is_not
from typing import Any, Final, TypeAlias
from zlib import crc32

import orjson

from eventpregel.core.errors import CorruptLogError
from eventpregel.core.values.list_cache import in_common
from eventpregel.core.values.shared_objects import SharedObject, identity
from eventpregel.core.values.text_diff import Gap, gaps, spell
from eventpregel.core.values.trees import TAG, Tree

Op: TypeAlias = list[Any]
_Path: TypeAlias = list[str | int]

_BY_EQUALITY: Final = frozenset({str, int, bool, SharedObject})
_FEW_ITEMS: Final = 4
_LONGEST_SLIDE: Final = 32
_MOST_DICT_SPLICES: Final = 32  # Applying one rebuilds the dict.
_SHORT_TEXT: Final = 64
_TEXT_PROBES: Final = (48,)
_ITEM_PROBES: Final = (16, 4, 1)

spelled: Final = partial(orjson.dumps, default=identity)


def weight(tree: Tree) -> int:
    """About how many bytes the tree takes in a log."""
    return len(tree) + 2 if type(tree) is str else len(spelled(tree))


def same(a: Tree, b: Tree) -> bool:
    """Like `==`, but tells 1 from 1.0 and True, 0.0 from -0.0, and one key order from another."""
    if a is b:
        return True
    kind = type(a)
    if kind is not type(b):
        return False
    if kind is dict:
        return len(a) == len(b) and list(a) == list(b) and all(map(same, a.values(), b.values()))
    if kind is list:
        return len(a) == len(b) and _same_items(a, b)
    if kind is float:
        return bool(a.hex() == b.hex())
    return kind in _BY_EQUALITY and bool(a == b)


def _same_items(a: list[Tree], b: list[Tree]) -> bool:
    if len(a) <= _FEW_ITEMS:
        return all(map(same, a, b))
    differs = list(map(is_not, a, b))
    if not all(differs):
        a, b = list(compress(a, differs)), list(compress(b, differs))
    try:
        return a == b and spelled(a) == spelled(b)
    except Exception:  # A shared object's own `==` can raise anything.
        return all(map(same, a, b))


def diff(old: Tree, new: Tree) -> list[Op]:
    """Operations that turn `old` into `new`: none if they are the same."""
    return _diff(old, new, [])


def _diff(old: Tree, new: Tree, path: _Path) -> list[Op]:
    if old is new:
        return []
    kind = type(new)
    if kind is not type(old):
        return [["set", path, new]]
    if kind is list:
        ops = _diff_lists(old, new, path)
    elif kind is dict and old.get(TAG) == new.get(TAG):
        ops = _diff_dicts(old, new, path)
    elif kind is str and len(new) > _SHORT_TEXT:
        ops = _diff_texts(old, new, path)
    else:
        return [] if same(old, new) else [["set", path, new]]
    return _lighter(ops, ["set", path, new])


def _lighter(ops: list[Op], whole: Op) -> list[Op]:
    """`ops`, unless the one operation that does the same is smaller."""
    if len(ops) < 2:
        return ops
    # Weigh `whole` only as far as needed: it may be huge, and `ops` tiny.
    room, pending = weight(ops), [whole]
    while pending and room >= 0:
        tree: Tree = pending.pop()
        if type(tree) is list or type(tree) is dict:
            room -= len(tree) + 1
            if room >= 0:
                pending += [*tree, *tree.values()] if type(tree) is dict else tree
        else:
            room -= weight(tree)
    return [whole] if room >= 0 else ops


def _diff_texts(old: str, new: str, path: _Path) -> list[Op]:
    if new.startswith(old):
        changes = [Gap(len(old), len(old), len(old), len(new))] if len(new) > len(old) else []
    else:
        changes = list(gaps(old, new, _TEXT_PROBES))
    if old and changes == [(0, len(old), 0, len(new))]:
        return [["set", path, new]]
    return [["splice", path, j, old_end - i, new[j:new_end]] for i, old_end, j, new_end in changes]


def _diff_dicts(old: dict[str, Tree], new: dict[str, Tree], path: _Path) -> list[Op]:
    ops: list[Op] = []
    keys, old_keys = list(new), list(old)
    only_grew = keys[: len(old)] == old_keys
    placed = [(len(old), len(new))] if only_grew else _misplaced(old_keys, keys)
    arriving = {key for start, end in placed for key in keys[start:end]}
    ops += (["remove", [*path, key]] for key in old_keys if key in arriving or key not in new)
    for key, item in new.items():
        if key not in arriving and old[key] is not item:
            ops += _diff(old[key], item, [*path, key])
    for start, end in placed:
        if end == len(new):
            ops += (["set", [*path, key], new[key]] for key in keys[start:])
        else:
            ops.append(["splice", path, start, 0, {key: new[key] for key in keys[start:end]}])
    return ops


def _misplaced(old_keys: list[str], keys: list[str]) -> list[tuple[int, int]]:
    """The ranges of `keys` without which the rest are old keys in their old order."""
    runs = [(j, end) for _, _, j, end in _checked_gaps(old_keys, keys, old_keys, keys) if end > j]
    if len(runs) > _MOST_DICT_SPLICES:
        return [*runs[:_MOST_DICT_SPLICES], (runs[_MOST_DICT_SPLICES][0], len(keys))]
    return runs


def _diff_lists(old: list[Tree], new: list[Tree], path: _Path) -> list[Op]:
    if len(old) == len(new) == 1:  # as one turn's input follows another's: nothing to align
        return [] if same(old, new) else _replace_items(old, new, path, 0, at_front=False)
    head = _common_head(old, new)
    if head == len(old):
        return [["splice", path, head, 0, new[head:]]] if len(new) > head else []
    ops: list[Op] = []
    before, after = old[head:], new[head:]
    for i, old_end, j, new_end in _slide(before, after) or _list_gaps(before, after):
        gone, come = before[i:old_end], after[j:new_end]
        at_front = head + j == 0 and head + new_end < len(new)
        ops += _replace_items(gone, come, path, head + j, at_front)
    return ops


def _common_head(old: list[Tree], new: list[Tree]) -> int:
    room = min(len(old), len(new))
    head, stride = in_common(old, new), room
    while stride := min(stride, room - head):
        if same(old[head : head + stride], new[head : head + stride]):
            head += stride
        else:
            stride //= 2
    return head


def _slide(old: list[Tree], new: list[Tree]) -> list[Gap]:
    """The gaps of a window that lost a few items at the front, if that is what happened."""
    for dropped in range(max(1, len(old) - len(new)), min(_LONGEST_SLIDE, len(old) // 2)):
        kept = len(old) - dropped
        if same(old[dropped], new[0]) and same(old[dropped:], new[:kept]):
            added = [Gap(len(old), len(old), kept, len(new))] if len(new) > kept else []
            return [Gap(0, dropped, 0, 0), *added]
    return []


def _list_gaps(old: list[Tree], new: list[Tree]) -> Iterator[Gap]:
    """Match by identity where most items are shared, which is cheap, and the rest by content."""
    old_ids, new_ids = list(map(id, old)), list(map(id, new))
    if 2 * len(set(old_ids).intersection(new_ids)) <= min(len(old), len(new)):
        yield from _content_gaps(old, new)
        return
    for i, old_end, j, new_end in _checked_gaps(old, new, old_ids, new_ids):
        for gap in _content_gaps(old[i:old_end], new[j:new_end]):
            yield Gap(i + gap.old_start, i + gap.old_end, j + gap.new_start, j + gap.new_end)


def _content_gaps(old: list[Tree], new: list[Tree]) -> list[Gap]:
    if not old or not new:
        return [Gap(0, len(old), 0, len(new))]
    old_keys = list(map(crc32, map(spelled, old)))
    new_keys = list(map(crc32, map(spelled, new)))
    return _checked_gaps(old, new, old_keys, new_keys)


def _checked_gaps(
    old: list[Tree], new: list[Tree], old_keys: list[Any], new_keys: list[Any]
) -> list[Gap]:
    """The gaps between runs of equal keys. Keys can collide, so each run is compared too."""
    found: list[Gap] = []
    i = j = 0
    end = Gap(len(old), len(old), len(new), len(new))
    for gap in (*gaps(*spell(old_keys, new_keys), _ITEM_PROBES), end):
        if not same(old[i : gap.old_start], new[j : gap.new_start]):
            found.append(Gap(i, gap.old_start, j, gap.new_start))
        found.append(gap)
        i, j = gap.old_end, gap.new_end
    return found[:-1]


def _replace_items(
    gone: list[Tree], come: list[Tree], path: _Path, start: int, at_front: bool
) -> list[Op]:
    """Edit the items in pairs if that is smaller than one splice."""
    whole = ["splice", path, start, len(gone), come]
    pairs = min(len(gone), len(come))
    if not pairs or not {dict, list, str}.intersection(map(type, come)):
        return [whole]
    # Lists mostly lose items at the front and gain them at the back.
    skipped = len(gone) - pairs if at_front else 0
    ops: list[Op] = [["splice", path, start, skipped, []]] if skipped else []
    for at in range(pairs):
        ops += _diff(gone[skipped + at], come[at], [*path, start + at])
    if (left := len(gone) - skipped - pairs) or len(come) > pairs:
        ops.append(["splice", path, start + pairs, left, come[pairs:]])
    return _lighter(ops, whole)


def apply(old: Tree, ops: list[Op]) -> Tree:
    """The tree that `ops` make of `old`. It shares with `old` whatever they leave alone."""
    if type(ops) is not list:
        raise _malformed("it is not a list of operations")
    root = [old]
    copies: dict[int, Tree] = {}
    for number, op in enumerate(ops):
        try:
            _apply_one(root, op, copies)
        except (LookupError, TypeError, ValueError) as error:
            raise _malformed(f"operation {number} does not fit ({error})") from error
    return root[0]


def _apply_one(root: list[Tree], op: Op, copies: dict[int, Tree]) -> None:
    if type(op) is not list or len(op) < 2 or type(op[1]) is not list:
        raise TypeError("it has no path")
    parent: Tree = root
    key: Any = 0
    for step in op[1]:
        parent, key = _own(parent, key, copies), step
        if type(key) is not (str if type(parent) is dict else int):
            raise TypeError(f"a {type(parent).__name__} has no place {key!r}")
        if type(key) is int and key < 0:
            raise IndexError("an index is negative")
    if op[0] == "set" and len(op) == 3:
        parent[key] = op[2]
    elif op[0] == "splice" and len(op) == 5:
        _splice(parent, key, op, copies)
    elif op[0] == "remove" and len(op) == 2 and parent is not root:
        del parent[key]
    else:
        raise ValueError("it is not a set, a remove or a splice")


def _splice(parent: Tree, key: str | int, op: Op, copies: dict[int, Tree]) -> None:
    _, _, start, length, inserted = op
    target = parent[key]
    if type(target) is not type(inserted) or type(target) not in (list, str, dict):
        raise TypeError(f"a {type(inserted).__name__} is spliced into a {type(target).__name__}")
    if not (type(start) is type(length) is int and 0 <= start <= start + length <= len(target)):
        raise IndexError("the splice is out of range")
    if type(target) is str:
        parent[key] = target[:start] + inserted + target[start + length :]
    elif type(target) is dict:
        entries = list(target.items())
        entries[start : start + length] = inserted.items()
        parent[key] = dict(entries)
        if len(parent[key]) < len(entries):
            raise ValueError("the splice repeats a key")
    else:
        _own(parent, key, copies)[start : start + length] = inserted


def _own(parent: Tree, key: str | int, copies: dict[int, Tree]) -> Tree:
    """The container at `parent[key]`, copied first unless this delta already made it."""
    child = parent[key]
    if id(child) not in copies:
        if type(child) is not dict and type(child) is not list:
            raise TypeError(f"the path leads through a {type(child).__name__}")
        child = parent[key] = child.copy()
        copies[id(child)] = child
    return child


def _malformed(fault: str) -> CorruptLogError:
    return CorruptLogError(f"A stored delta is damaged: {fault}. Run `eventpregel verify`.")
