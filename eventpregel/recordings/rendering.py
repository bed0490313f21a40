"""A value as the lines of a transcript: whole, one part to a line, and the same for equal values.

`Essences` takes out what differs from one recording of a run to the next. `Renderer` then lays the
rest out so that a line-by-line diff points at the part that changed.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import groupby
from sys import maxsize
from typing import Final

from cachetools import FIFOCache

from eventpregel.core.values.digest import canonical
from eventpregel.core.values.plain import brief, class_name, printable
from eventpregel.core.values.trees import TAG, Tree
from eventpregel.replay.comparison import failure_of
from eventpregel.replay.diffing import alike
from eventpregel.replay.tolerance import PAIRS

_WIDTH: Final = 80
_RECENT_PARTS: Final = 4096
_SHORTEST_RUN: Final = 3
_OF_A_MESSAGE: Final = ("id", "tool_call_id", "response_metadata", "usage_metadata")
_OF_A_TOOL_CALL: Final = ("id", "call_id", "tool_use_id")
_TOOL_CALLS: Final = (
    "tool_call",
    "tool_use",
    "tool_result",
    "function",
    "function_call",
    "function_call_output",
)


class Essences:
    """A prompt shares most of its parts with the last one, so recent parts are worked out once."""

    def __init__(self) -> None:
        # By id. Each tree is kept too, so that its id stays its own.
        self._recent: FIFOCache[int, tuple[Tree, Tree]] = FIFOCache(_RECENT_PARTS)

    def of(self, tree: Tree) -> Tree:
        """The tree in sorted order, without the ids and accounting of messages and tool calls."""
        if type(tree) is list:
            return [self.of(item) for item in tree]
        if type(tree) is not dict:
            return tree
        if (known := self._recent.get(id(tree))) is None:
            known = self._recent[id(tree)] = tree, self._of_dict(tree)
        return known[1]

    def _of_dict(self, tree: dict[str, Tree]) -> Tree:
        if TAG not in tree:
            drop: Sequence[str] = _OF_A_TOOL_CALL if tree.get("type") in _TOOL_CALLS else ()
            if tree.get("role") in ("system", "developer", "user", "assistant", "tool"):
                drop = _OF_A_MESSAGE if "content" in tree else ()
            return {key: self.of(tree[key]) for key in sorted(tree) if key not in drop}
        tag = tree[TAG]
        if tag == "error":
            return {**tree, "message": failure_of(tree)["message"]}
        if tag == "object" and {"content", "type", "response_metadata"} <= tree["v"].keys():
            # A LangChain message. As a dict it is shown whole, where `brief` would pick fields.
            said = {
                k: v
                for k, v in tree["v"].items()
                if k not in _OF_A_MESSAGE and v not in (None, [], {})
            }
            return self.of(said)
        if tag in PAIRS:
            items = self.of(tree["v"])
            pairs = [items[at : at + 2] for at in range(0, len(items), 2)]
            ordered = pairs if tag == "ordereddict" else sorted(pairs, key=canonical)
            return {**tree, "v": [part for pair in ordered for part in pair]}
        return {**tree, "v": self.of(tree["v"])} if "v" in tree else tree


class Renderer:
    """It remembers the last list or text in each place, so a conversation is not repeated in full.

    Otherwise a transcript would grow with the square of the turns, and one edit to a system prompt
    would show once for each.
    """

    def __init__(self) -> None:
        self._last: dict[Hashable, Sequence[Tree]] = {}

    def lines(self, label: str, tree: Tree, place: Hashable) -> Iterator[str]:
        """`label`, then the value on that line or indented below. `place` is None inside a list."""
        line = brief(tree, 3 * _WIDTH)
        is_short = len(line) <= _WIDTH and "\\n" not in line
        kind, parts = ("", None) if is_short else self._parts(tree, place)
        if parts is None:
            self._last.pop(place, None)
            yield f"{label} {line if is_short else brief(tree, maxsize)}"
        else:
            if label == "-" and not kind:  # As in YAML, an item starts on the line of its dash.
                kind = next(parts)
            yield f"{label} {kind}" if kind else label
            yield from (f"  {part}" for part in parts)

    def _parts(self, tree: Tree, place: Hashable) -> tuple[str, Iterator[str] | None]:
        if type(tree) is str and "\n" in tree:
            return "", self._items(tree.split("\n"), place, lambda s: iter([f"| {printable(s)}"]))
        if type(tree) is list:
            return "", self._items(tree, place, lambda item: self.lines("-", item, None))
        if type(tree) is not dict:
            return "", None
        if TAG not in tree:
            return "", (
                line
                for key, item in tree.items()
                for line in self.lines(
                    f"{key if key.isidentifier() else brief(key, maxsize)}:",
                    item,
                    place and (place, key),
                )
            )
        if type(inner := tree.get("v")) not in (list, dict) or tree[TAG] in ("enum", "str"):
            return "", None
        return printable(class_name(tree)), self._parts(inner, place)[1]

    def _items(
        self, items: Sequence[Tree], place: Hashable, show: Callable[[Tree], Iterator[str]]
    ) -> Iterator[str]:
        last = self._last.get(place, ())
        if place is not None:
            self._last[place] = items

        def is_as_before(index: int) -> bool:
            return index < len(last) and alike(last[index], items[index])

        for is_same, group in groupby(range(len(items)), is_as_before):
            run = list(group)
            if not is_same or len(run) < min(_SHORTEST_RUN, len(last)):
                yield from (line for index in run for line in show(items[index]))
            elif run[-1] == len(last) - 1:  # With no count, which an inserted item would change.
                yield "(the rest of the last one)" if run[0] else "(all of the last one)"
            else:
                yield f"({len(run)} as in the last one)"
