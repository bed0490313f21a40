"""LangGraph's HTTP protocol, as an ASGI app. It only translates: `runs` does the work.

`app` puts it together, and `access` says who may call. Each endpoint is a function of a `Call`
(`endpoints`), in `assistants`, `threads`, `runs` or `store`. `bodies` describes what they take, and
`shapes` what they give. `page` is the viewer and the inbox at `/`.
"""

from eventpregel.server.access import Caller
from eventpregel.server.app import create_app

__all__ = ["Caller", "create_app"]
