"""A logged value as a cell of a table, in such a way that the tables grow as the log does.

The log stores a value that goes on from an earlier one as a difference, and the tables follow it:

- A prompt or a conversation is *shortened*: `{"$repeated": n}` stands for `n` items, entries or
  characters that an earlier value had.
- Any other long value is left in the log. Its cell holds its address, and `reading` fetches it.
"""

import json
import struct
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, Final, NamedTuple

import orjson

from eventpregel.core import events as ev
from eventpregel.core.joins import is_join
from eventpregel.core.values.deltas import Op, weight
from eventpregel.core.values.plain import class_name, plain
from eventpregel.core.values.trees import TAG, Tree

REPEATED: Final = "$repeated"
ADDRESS: Final = struct.Struct(">QI")
"""An event's offset, and a position among its `values_of`."""

_SHORT: Final = 2048
"""A value of up to this many bytes is never shortened."""
_KEPT_IN_A_CELL: Final = 8192
_FEW_ENTRIES: Final = 32
_CONTEXT: Final = 200
"""How many characters stay on each side of a change in a long text."""
_PROMPTS: Final = frozenset({"prompt", "messages", "history"})


class Value(NamedTuple):
    """One value of an event. A write has its `key`, and the `node` that it is made as."""

    tree: Tree
    packed: Tree
    key: str | None = None
    node: str | None = None

    @property
    def changes(self) -> Sequence[Op] | None:
        """How it differs from an earlier value, if the log stores it so."""
        is_delta = type(self.packed) is dict and self.packed.get(TAG) == "ref"
        return self.packed["ops"] if is_delta else None

    def news(self) -> Any:
        """As plain JSON, shortened."""
        return plain(self.tree) if self.changes is None else shortened(self.tree, self.changes)

    def cell(self, offset: int, position: int = 0, *, is_args: bool = False) -> Any:
        if self.changes is not None:
            if _holds_conversation(self.tree) or (is_args and _holds_prompt(self.tree)):
                return cell(self.news())
            if weight(self.tree) > _KEPT_IN_A_CELL:
                return ADDRESS.pack(offset, position)
        return cell(plain(self.tree))


def values_of(body: ev.Body, fields: dict[str, Any]) -> list[Value]:
    """The values that an event brings, given what `log.event.resolve` makes of it."""
    match body:
        case ev.RunStarted(mode="input"):
            return [Value(fields["input"], body.input)]
        case ev.TaskWrote() | ev.RunStarted():
            return [*_output(fields, body.writes, body.routes)]
        case ev.StateEdited():
            pairs = zip(fields["updates"], body.updates, strict=True)
            return [v for whole, u in pairs for v in _output(whole, u["writes"], u["routes"])]
        case ev.EffectStarted():
            return [Value(fields["args"], body.args)]
        case ev.EffectFinished(outcome="returned"):
            return [Value(fields["result"], body.result)]
        case ev.InterruptRaised(breakpoint=None):
            return [Value(fields["value"], body.value)]
        case ev.InterruptAnswered():
            return [Value(fields["answer"], body.answer)]
    return []


def _output(
    whole: dict[str, Any], writes: Sequence[ev.Write], routes: Sequence[ev.Route]
) -> Iterator[Value]:
    for (key, tree), write in zip(whole["writes"], writes, strict=False):
        if not is_join(key):
            yield Value(tree, write[1], key, whole.get("node") or None)
    for resolved, route in zip(whole["routes"], routes, strict=False):
        if len(route) > 2:
            yield Value(resolved[2], route[2])


def cell(value: Any) -> Any:
    """JSON text. A number stays one, or SQL would compare it as text, and find 80 above 1000."""
    if type(value) is float or (type(value) is int and abs(value) < 2**63):
        return value
    return as_json(value)


def as_json(value: Any) -> str:
    try:
        return orjson.dumps(value).decode()
    except TypeError:  # an int of more than 64 bits
        return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def _holds_conversation(tree: Tree, depth: int = 3) -> bool:
    if type(tree) is dict:
        return depth > 0 and any(_holds_conversation(each, depth - 1) for each in tree.values())
    last = tree[-1] if type(tree) is list and tree else None
    if type(last) is dict and last.get(TAG) == "object":
        last = last["v"]
        return "content" in last and "type" in last
    return type(last) is dict and "role" in last and ("content" in last or "tool_calls" in last)


def _holds_prompt(args: Tree) -> bool:
    if type(args) is not dict:
        return False
    body = args.get("json")
    return not _PROMPTS.isdisjoint(args) or (
        type(body) is dict and "model" in body and ("input" in body or "prompt" in body)
    )


def shortened(tree: Tree, changes: Sequence[Op], depth: int = 0) -> Any:
    """A value as plain JSON, without the long parts that `changes` left alone.

    The tree lies `depth` steps along their paths. A delta works from the front to the back, so the
    positions in it are those of the new value.
    """
    spans, below = [], defaultdict(list)
    for op in changes:
        if len(op[1]) > depth:
            below[op[1][depth]].append(op)
        elif op[0] == "splice":
            spans.append((op[2], op[2] + len(op[4])))
        else:
            return plain(tree)
    if type(tree) not in (str, list, dict) or weight(tree) <= _SHORT:
        return plain(tree)
    if type(tree) is str:
        return _shortened_text(tree, spans)
    if type(tree) is dict and TAG in tree:
        content = shortened(tree.get("v"), below["v"], depth + 1)
        return {"$type": class_name(tree)} | content if type(content) is dict else content

    def part(step: str | int, is_new: bool) -> Any:
        return plain(tree[step]) if is_new else shortened(tree[step], below[step], depth + 1)

    new = {index for start, stop in spans for index in range(start, stop)}
    if type(tree) is dict:
        entries = {
            key: part(key, index in new)
            for index, key in enumerate(tree)
            if len(tree) <= _FEW_ENTRIES or index in new or key in below
        }
        return entries | ({REPEATED: left} if (left := len(tree) - len(entries)) else {})
    items: list[Any] = []
    done = 0
    for index in sorted(index for index in new.union(below) if index < len(tree)):
        items += [{REPEATED: index - done}] if index > done else []
        items.append(part(index, index in new))
        done = index + 1
    return items + ([{REPEATED: len(tree) - done}] if len(tree) > done else [])


def _shortened_text(text: str, spans: list[tuple[int, int]]) -> list[Any]:
    kept: list[list[int]] = []
    for start, stop in sorted(spans):
        # Cut between words, or a search would take part of one for a word.
        start, stop = max(start - _CONTEXT, 0), min(stop + _CONTEXT, len(text))
        start = text.rfind(" ", max(start - _CONTEXT, 0), start) + 1 or max(start - _CONTEXT, 0)
        stop = max(text.find(" ", stop, stop + _CONTEXT), stop)
        if kept and start <= kept[-1][1]:
            kept[-1][1] = max(stop, kept[-1][1])
        else:
            kept.append([start, stop])
    parts: list[Any] = []
    done = 0
    for start, stop in kept:
        parts += [{REPEATED: start - done}, text[start:stop]] if start else [text[:stop]]
        done = stop
    return parts + ([{REPEATED: len(text) - done}] if len(text) > done else [])
