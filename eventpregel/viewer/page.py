"""Putting the data, the scripts and the styles into one file that can reach nothing else."""

import gzip
from base64 import b64encode
from collections.abc import Sequence
from hashlib import sha256
from importlib.resources import files
from string import Template
from typing import Final

import orjson

from eventpregel.log.eventlog import EventLog
from eventpregel.viewer.document import Document, document
from eventpregel.viewer.limits import check_size

# The scripts share one scope: first those that read the log, then those that show it.
_SCRIPTS: Final = (
    *("log/trees", "log/values", "log/log", "log/branches", "log/failures", "log/messages"),
    *("log/direction", "log/describe", "log/causes", "log/activity", "log/steps", "log/sends"),
    *("log/changes", "log/search", "log/command", "source"),
    *("views/dom", "views/show-value", "views/show-messages", "views/list", "views/graph"),
    *("views/filters", "views/timeline", "views/scrubber", "views/inspector", "views/why"),
    *("views/compare", "views/header", "views/overview", "address", "keys", "app"),
)
_LIVE_SCRIPTS: Final = tuple(
    f"live/{name}"
    for name in ("server", "source", "fields", "forms", "question", "lists", "app", "main")
)
_STYLES: Final = ("theme", "layout", "overview", "graph", "timeline", "values")


def render(log: EventLog, thread: object = None, *, source: str | None = None) -> str:
    """The page of every thread, or of `thread` and its family. `document` has more choices."""
    return page([document(log, thread, source=source)])


def page(documents: Sequence[Document]) -> str:
    """A self-contained HTML page that shows the threads of these documents."""
    check_size(
        events=sum(len(each["events"]) for each in documents),
        size=sum(each["size"] for each in documents),
    )
    # In base64, no text from the log can be taken for markup.
    data = b64encode(gzip.compress(orjson.dumps(documents), 5, mtime=0)).decode()
    return _assemble((*_SCRIPTS, "main"), _STYLES, data)


def live_page() -> str:
    """The page that holds no data, and asks the server that it came from."""
    return _assemble(_SCRIPTS + _LIVE_SCRIPTS, (*_STYLES, "live"), "", "; connect-src 'self'")


def _assemble(scripts: Sequence[str], styles: Sequence[str], data: str, reach: str = "") -> str:
    style = "\n".join(_read(f"assets/styles/{sheet}.css") for sheet in styles)
    script = "\n".join(_read(f"assets/{part}.js") for part in scripts)
    library = _dagre()
    return Template(_read("assets/page.html")).substitute(
        policy=(
            f"default-src 'none'; base-uri 'none'; form-action 'none'; style-src {_allow(style)};"
            f" script-src {_allow(library)} {_allow(script)}{reach}"
        ),
        style=style,
        library=library,
        script=script,
        data=data,
    )


def _dagre() -> str:
    code = _read("vendor/dagre.min.js").partition("/*! For license information")[0]
    return f"/* dagre\n\n{_read('vendor/dagre.LICENSE')}*/\n{code}"


def _read(path: str) -> str:
    return files(__package__).joinpath(path).read_text(encoding="utf-8")


def _allow(inline: str) -> str:
    return f"'sha256-{b64encode(sha256(inline.encode()).digest()).decode()}'"
