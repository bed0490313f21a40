"""The page at `/`: the viewer, live, with an inbox. Its scripts are in `viewer/assets/live`.

The page itself holds no data, so anyone who passes the `Gate` may load it. All that it shows comes
from these routes, which know the caller as every other does. They are private to the page. Each is
a POST, so that no thread's name and no search is in a URL, and a browser always sends `Origin`.
"""

from functools import cache
from typing import Any, Final

from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Route

from eventpregel.server.endpoints import Call, route
from eventpregel.server.page import lists, questions, timelines
from eventpregel.server.page.state import PageState, state_of
from eventpregel.viewer import live_page

__all__ = ["ANSWERING", "READING", "PageState"]

# Another site must not frame the page, and put its own buttons over those that approve.
_HEADERS: Final = {"Content-Security-Policy": "frame-ancestors 'none'", "Cache-Control": "no-cache"}

_html: Final = cache(live_page)


async def _page(_: Request) -> Response:
    return HTMLResponse(_html(), headers=_HEADERS)


async def _about(call: Call) -> Any:
    source, graphs = state_of(call).source, call.runs.graphs
    return {
        "name": source or ", ".join(graphs),
        "source": source,
        "caller": call.caller.name,
        "answers": bool(graphs) and "answer" in call.caller.may,
    }


READING: Final = [
    Route("/", _page),
    route("POST", "/page/about", "read", _about),
    route("POST", "/page/overview", "read", lists.overview),
    route("POST", "/page/inbox", "read", lists.inbox),
    route("POST", "/page/thread", "read", timelines.thread),
    route("POST", "/page/question", "read", questions.question),
]
ANSWERING: Final = [route("POST", "/page/answer", "answer", questions.answer)]
