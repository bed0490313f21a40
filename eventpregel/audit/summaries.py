"""Each kind of event in one line, without the node and the actor, which go beside it."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Final, TypeAlias, assert_never

from eventpregel.audit.usage import tokens_in
from eventpregel.core import events as ev
from eventpregel.core.commands import START
from eventpregel.core.joins import is_join
from eventpregel.core.values.plain import brief, plain, printable
from eventpregel.core.values.trees import TAG, Tree
from eventpregel.core.values.widths import clip

Fields: TypeAlias = Mapping[str, Any]
"""An event's fields as whole trees: what `log.event.resolve` returns."""

_MOST_NAMES: Final = 12
_NEXT: Final = {"retry": "; will retry", "handler": "; the error handler takes over", "raise": ""}
_ORIGINS: Final = {
    "reused": "reused from the parent",
    "answered": "given as an answer",
    "replaced": "replaced",
}
_BARRIERS: Final = {"input": "the input", "update": "the edit", "command": "the command"}


def summary(body: ev.Body, fields: Fields, width: int = 100) -> str:
    """What the event says, safe to print, with each value in it cut to `width` characters."""
    return printable(_describe(body, fields, width))


def actor_of(body: ev.Body) -> str | None:
    tree = getattr(body, "metadata", {}).get("actor")
    return None if tree is None else str(plain(tree))


def _describe(body: ev.Body, fields: Fields, width: int) -> str:
    match body:
        case ev.TaskWrote():
            wrote = output(fields["writes"], fields["routes"], width) or "nothing"
            return f"wrote {wrote}" + (" in the parent graph" if body.to_parent else "")
        case ev.VersionsBumped():
            return _barrier(body)
        case ev.StepPlanned():
            return f"step {body.step} runs {names(task['node'] for task in body.tasks)}"
        case ev.EffectStarted():
            return f"calls {call(body.name, fields['args'], width)}"
        case ev.EffectFinished():
            return f"{body.name} {outcome(body, fields, width)}"
        case ev.TaskFailed():
            return f"attempt {body.attempt} raised {error(body.error, width)}{_NEXT[body.then]}"
        case ev.InterruptRaised():
            if body.breakpoint:
                return f"breakpoint {body.breakpoint} {names(body.nodes)}"
            return f"asks {brief(fields['value'], width)}"
        case ev.InterruptAnswered():
            return f"answered {brief(fields['answer'], width)}"
        case ev.WritesRejected():
            refused = f"refused {names(body.keys)} from {names(body.nodes) or 'the caller'}"
            return f"{refused}: {error(body.error, width)}"
        case ev.RunStarted():
            return _start(body, fields, width)
        case ev.RunEnded():
            return body.status + (f": {error(body.error, width)}" if body.error else "")
        case ev.StateEdited() | ev.GraphMigrated():
            return _change(body, fields, width)
        case ev.GraphDeclared() | ev.Branched() | ev.ThreadDeleted():
            return _thread_level(body)
        case ev.ThreadDescribed() | ev.RunAccepted() | ev.CancelRequested() | ev.RunSettled():
            return _in_queue(body, fields, width)
        case _:
            assert_never(body)


def _in_queue(body: ev.QueueEvent, fields: Fields, width: int) -> str:
    if isinstance(body, ev.ThreadDescribed):
        return f"described as {brief(dict(body.description), width)}"
    if isinstance(body, ev.RunAccepted):
        return f"accepted run {body.id} of {body.assistant}: {brief(fields['input'], width)}"
    if isinstance(body, ev.CancelRequested):
        return f"asked to cancel run {body.id}"
    return f"run {body.id} {body.status}" + (f": {error(body.error, width)}" if body.error else "")


def _thread_level(body: ev.GraphDeclared | ev.Branched | ev.ThreadDeleted) -> str:
    if isinstance(body, ev.GraphDeclared):
        nodes = names(node for node in body.outline["nodes"] if node != START)
        return f"{body.outline['name']}: {nodes}"
    if isinstance(body, ev.Branched):
        again = ", to redo that step" if body.mode == "redo" else ""
        return f"branched from {body.source} at offset {body.source_offset}{again}"
    reason = f": {body.reason!r}" if body.reason else ""
    verb = "archived" if body.archived else "erased"
    return f"{verb} thread {body.name}, which ended at offset {body.last_offset}{reason}"


def _start(body: ev.RunStarted, fields: Fields, width: int) -> str:
    if body.mode == "input":
        return f"input {brief(fields['input'], width)}"
    commanded = output(fields["writes"], fields["routes"], width)
    return f"command {commanded}" if commanded else "resumed"


def _change(body: ev.StateEdited | ev.GraphMigrated, fields: Fields, width: int) -> str:
    if isinstance(body, ev.StateEdited):
        return "; ".join(_update(update, width) for update in fields["updates"])
    return "migrated: " + (", ".join(migration_parts(fields, width)) or "no change")


def _update(update: Fields, width: int) -> str:
    author = f" as {update['node']}" if update["node"] else ""
    return f"edited{author}: {output(update['writes'], update['routes'], width) or 'no values'}"


def migration_parts(fields: Fields, width: int) -> list[str]:
    """What a migration did, with each change named once however many subgraphs it reached."""
    parts = []
    for entry in fields["frames"]:
        parts += [f"node {old} → {new}" for old, new in entry["nodes"].items()]
        parts += [f"key {old} → {new}" for old, new in entry["keys"].items() if not is_join(old)]
        parts += [f"{key} = {brief(tree, width)}" for key, tree in entry["values"].items()]
        parts += [f"dropped {key}" for key in entry["dropped"]]
    parts += [f"effect {old} → {new}" for old, new in fields["effects"].items()]
    return list(dict.fromkeys(parts))


def _barrier(body: ev.VersionsBumped) -> str:
    keys = names(key for key in body.channels if not is_join(key))
    if body.source in _BARRIERS:
        return f"{_BARRIERS[body.source]} takes effect" + (f" on {keys}" if keys else "")
    return f"step {body.step} changed {keys or 'no key'}"


def output(writes: Sequence[ev.Write], routes: Sequence[ev.Route], width: int) -> str:
    """`a = 1, b = 2 → next`."""
    parts = [f"{key} = {brief(tree, width)}" for key, tree in writes if not is_join(key)]
    targets = names(route[1] for route in routes)
    return ", ".join(parts) + (f"{' ' if parts else 'nothing '}→ {targets}" if targets else "")


def call(name: str, args: Tree, width: int) -> str:
    if type(args) is not dict or TAG in args:
        return f"{name}({brief(args, width)})"
    return f"{name}({', '.join(f'{key}={brief(tree, width)}' for key, tree in args.items())})"


def outcome(body: ev.EffectFinished, fields: Fields, width: int) -> str:
    if body.outcome == "unstorable":
        return "returned a result that could not be stored"
    if body.outcome == "suspended":
        return "waits for an answer"
    origin = f"({_ORIGINS[body.origin]}) " if body.origin in _ORIGINS else ""
    if body.outcome == "raised":
        return f"{origin}raised {error(body.error, width)}"
    tokens = tokens_in(fields["result"])
    cost = f"({tokens:,} tokens) " if tokens else ""
    return f"{origin}{cost}returned {brief(fields['result'], width)}"


def error(tree: Tree, width: int) -> str:
    name = tree["type"].rpartition(":")[2]
    return f"{name}: {clip(tree['message'], width)}" if tree["message"] else str(name)


def names(given: Iterable[str]) -> str:
    """A list of names that stays short through a fan-out."""
    counts = Counter(given)
    listed = [name if n == 1 else f"{name} ({n:,} times)" for name, n in counts.items()]
    more = f" and {len(listed) - _MOST_NAMES:,} more" if len(listed) > _MOST_NAMES else ""
    return ", ".join(listed[:_MOST_NAMES]) + more
