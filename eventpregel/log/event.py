"""An event as users read it: its envelope, and its fields with every delta resolved."""

from collections.abc import Callable, Mapping
from typing import Any, Final

import attrs

from eventpregel.core import events as ev
from eventpregel.core.packing import last_in, slot
from eventpregel.core.projection import Projection, Task
from eventpregel.core.values.trees import Codec, Tree

Decode = Callable[[Tree], Any]

_PLACE: Final = frozenset({"ns", "step", "task", "node"})


@attrs.frozen(repr=False)
class Event:
    """One entry of the log. The fields of its kind are attributes, and are also in `fields`.

    `ns`, `step`, `task` and `node` are None on a kind that has none.
    """

    thread: str
    offset: int
    kind: str
    at: str
    hash: str
    _trees: Mapping[str, Any] = attrs.field(eq=False)
    _codec: Codec = attrs.field(eq=False)

    @property
    def fields(self) -> dict[str, Any]:
        """The fields of this kind of event by name, as fresh copies."""
        return {name: getattr(self, name) for name in self._trees}

    @property
    def actor(self) -> Any:
        """Who started the run, answered or edited: `metadata["actor"]`, if there is one."""
        return self._codec.decode(self._trees.get("metadata", {}).get("actor"))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name == "error" and self._trees.get(name) is not None:
            return self._codec.decode_error(self._trees[name])
        if name in self._trees:
            return _DECODERS.get(name, _plain)(self._trees[name], self._codec.decode)
        if name in _PLACE:
            return None
        raise AttributeError(
            f"This {self.kind} event has no {name!r}. Its fields are {', '.join(self._trees)}."
        )

    def __repr__(self) -> str:
        node = f" {self.node}" if self.node else ""
        return f"<Event {self.thread}@{self.offset} {self.kind}{node}>"


def _plain(value: Any, decode: Decode) -> Any:
    """A copy of a field that holds no encoded values."""
    if isinstance(value, Mapping):
        return {key: _plain(item, decode) for key, item in value.items()}
    return [_plain(item, decode) for item in value] if isinstance(value, list | tuple) else value


def _value(tree: Tree, decode: Decode) -> Any:
    return decode(tree)


def _keyed(trees: Mapping[str, Tree], decode: Decode) -> dict[str, Any]:
    return {key: decode(tree) for key, tree in trees.items()}


def _writes(writes: Any, decode: Decode) -> list[tuple[Any, ...]]:
    return [(key, decode(tree)) for key, tree in writes]


def _routes(routes: Any, decode: Decode) -> list[tuple[Any, ...]]:
    return [(via, node, *map(decode, arg)) for via, node, *arg in routes]


def _updates(updates: Any, decode: Decode) -> list[dict[str, Any]]:
    return [
        {**u, "writes": _writes(u["writes"], decode), "routes": _routes(u["routes"], decode)}
        for u in updates
    ]


def _frames(entries: Any, decode: Decode) -> list[dict[str, Any]]:
    return [
        _plain(e | {"values": {}}, decode) | {"values": _keyed(e["values"], decode)}
        for e in entries
    ]


_DECODERS: Final[Mapping[str, Callable[[Any, Decode], Any]]] = {
    **dict.fromkeys(("input", "args", "result", "value", "answer", "response_schema"), _value),
    **dict.fromkeys(("initial", "saved", "metadata", "values", "description"), _keyed),
    "options": _value,
    "writes": _writes,
    "routes": _routes,
    "updates": _updates,
    "frames": _frames,
}


def _output(task: Task) -> dict[str, Any]:
    return {"writes": task.writes, "routes": task.routes}


def _migrated(entry: Mapping[str, Any], after: Projection) -> dict[str, Any]:
    """With the new values in place of the changes, and only the places of what was pending."""
    ns, changes = entry.get("to", entry["ns"]), entry.get("values", {})
    return {
        "ns": entry["ns"],
        "to": ns,
        "graph": entry["graph"],
        "nodes": entry.get("nodes", {}),
        "keys": entry.get("keys", {}),
        "values": {k: after.frames[ns].values[k] for k in changes if changes[k] != "clear"},
        "dropped": [key for key in changes if changes[key] == "clear"],
        "pending": list(entry.get("pending", ())),
    }


def resolve(body: ev.Body, after: Projection) -> dict[str, Any]:
    """The event's fields as whole trees, read from the projection that has just folded it."""
    fields = {each.name: getattr(body, each.name) for each in body.__attrs_attrs__}  # `asdict`
    lane = fields.pop("lane", 0)

    def last(*names: Any) -> Tree:
        return last_in(after.recent, slot(*names), lane)

    match body:
        case ev.TaskWrote():
            fields |= _output(after.frames[body.ns].tasks[body.task])
        case ev.VersionsBumped():
            frame = after.frames[body.ns]
            fields["channels"] = {key: version for key, (version, _) in body.channels.items()}
            fields["values"] = {k: frame.values[k] for k in body.channels if k in frame.values}
            fields["saved"] = {k: frame.saved[k] for k in body.saved if k in frame.saved}
        case ev.RunAccepted():
            fields["input"] = last("accepted")
        case ev.RunStarted(mode="input"):
            fields["input"] = last("input", body.graph)
        case ev.RunStarted(mode="command") if intent := after.frames[body.ns].intent:
            fields |= _output(intent.authors[0])
        case ev.StateEdited() if intent := after.frames[body.ns].intent:
            pairs = zip(body.updates, intent.authors, strict=True)
            fields["updates"] = [{**update, **_output(author)} for update, author in pairs]
        case ev.GraphMigrated():
            fields["frames"] = [_migrated(entry, after) for entry in body.frames]
        case ev.EffectStarted():
            fields["args"] = last("args", body.node, body.name)
        case ev.EffectFinished(outcome="returned"):
            fields["result"] = last("result", body.node, body.name)
        case ev.InterruptRaised(breakpoint=None):
            fields["value"] = last("question", body.node)
        case ev.InterruptAnswered():
            fields["answer"] = last("answer", body.node)
    return fields


def view(body: ev.Body, after: Projection, codec: Codec) -> Event:
    trees = resolve(body, after)
    return Event(after.thread, after.offset, body.kind, after.at, after.hash, trees, codec)
