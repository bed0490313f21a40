"""One thread with its relatives, as the viewer's document; and after that, what is new in it."""

import secrets
from functools import partial
from typing import Any, Final

import orjson
from starlette.exceptions import HTTPException
from starlette.responses import Response

from eventpregel.core.values.trees import TAG, Tree
from eventpregel.runs.live import lengthy
from eventpregel.server import bodies, shapes
from eventpregel.server.endpoints import Call
from eventpregel.server.page.lists import forks_of
from eventpregel.server.page.state import DAMAGED, state_of, thread_of
from eventpregel.viewer import PageTooLargeError
from eventpregel.viewer.family import branch_points
from eventpregel.viewer.growing import GrowingDocument, stamp
from eventpregel.viewer.values import TableValue, Values

_EVENTS_OF_RELATIVES: Final = 10_000


class Following(bodies.Body):
    """What the page has already, if anything."""

    thread: str
    stamp: str = ""
    edition: str = ""
    events: bodies.Offset = 0
    values: bodies.Offset = 0


class _ClientValues(Values):
    """Of an error it keeps what any client is told: the class, and the message less secrets."""

    def add(self, tree: Tree, *bases: TableValue | None) -> TableValue:
        if type(tree) is dict and tree.get(TAG) == "error":
            message = shapes.without_secrets(tree["message"])
            tree = {TAG: "error", "type": tree["type"], "message": message}
        return super().add(tree, *bases)


async def thread(call: Call) -> Any:
    asked = await call.body(Following)
    await thread_of(call, asked.thread)
    try:
        return Response(await lengthy(_news, call, asked), media_type="application/json")
    except PageTooLargeError as error:
        raise HTTPException(413, f"{error} Read the thread with `eventpregel log`.") from None


def _news(call: Call, asked: Following) -> bytes:
    state = state_of(call)
    head = state.database.head(asked.thread)
    if head is None:
        raise HTTPException(404, f"Thread {asked.thread!r} has no events in the log.")
    if stamp(state.database, head) == asked.stamp:
        return b"null"
    edition, document = asked.edition, state.take(asked.edition)
    if document and all(_sees(call, name) for name in document.threads) and document.extend(head):
        news = document.since(asked.events, asked.values)
    else:
        values = _ClientValues() if state.source is None else Values()
        document = GrowingDocument(call.runs.log, _family(call, asked.thread), values)
        edition, news = secrets.token_urlsafe(), document.since(0, 0)
    state.keep(edition, document)
    news["threads"] = [
        each | {"error": state.error_of(each["status"], each["error"])} for each in news["threads"]
    ]
    if state.source is None and news["verdict"]["problems"]:
        news["verdict"] = news["verdict"] | {"problems": [DAMAGED]}
    return orjson.dumps(news | {"edition": edition})


def _sees(call: Call, name: str) -> bool:
    return not call.caller.scope or call.caller.sees(call.runs.queues.read(name).description)


def _family(call: Call, name: str) -> list[str]:
    """The thread's ancestors, itself, and as many of their other forks as load quickly."""
    state, line = state_of(call), [name]
    while source := next(branch_points(state.database, line[0], 0), None):
        if source.thread in line:  # Only a damaged log has a cycle.
            break
        if not _sees(call, source.thread):
            raise HTTPException(403, "This thread's timeline begins in one that you may not see.")
        line.insert(0, source.thread)
    room = _EVENTS_OF_RELATIVES
    for fork, events in state.tables.read(partial(forks_of, call, names=line)) or ():
        if (room := room - events) >= 0 and _sees(call, fork):
            line.append(fork)
    return line
