"""What a reader gets from a thread, in a form that does not depend on how it was stored."""

from tests.golden.graphs import LONG

RESOLVED = ("input", "writes", "routes", "args", "result", "value", "answer")


def plain(value):
    """The value as short JSON. Any other type is only named: `VALUES` pins those."""
    if type(value) is dict and all(type(key) is str for key in value):
        return {key: plain(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return [plain(item) for item in value]
    if type(value) is str:
        return value.replace(LONG, "<long>")
    return value if type(value) in (bool, int, type(None)) else f"<{type(value).__name__}>"


def readings(log, thread):
    """For each event: its place, the values that it holds and, if it changed, the state."""
    states = {}
    for event in log.events(thread):
        held = {name: value for name in RESOLVED if (value := getattr(event, name, None))}
        for ns in {"", event.ns or ""} if event.kind == "versions_bumped" else {""}:
            state = plain(log.state(thread, event.offset, ns=ns))
            if states.get(ns) != state:
                held[f"state of {ns}" if ns else "state"] = states[ns] = state
        yield [thread, event.offset, event.kind, plain(dict(sorted(held.items())))]
