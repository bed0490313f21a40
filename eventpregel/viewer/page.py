"""Putting the data, the scripts and the styles into one file that can reach nothing else."""

import gzip
from base64 import b64encode
from hashlib import sha256
from importlib.resources import files
from string import Template
from typing import Any, Final

import orjson

from eventpregel.log.eventlog import EventLog
from eventpregel.log.records import thread_name
from eventpregel.replay.report import Divergence
from eventpregel.viewer.document import document

# The scripts share one scope: first those that read the log, then those that show it.
_SCRIPTS: Final = (
    *("trees", "values", "log", "messages", "describe", "branches", "causes", "activity", "steps"),
    *("search", "command"),
    *("dom", "show-value", "show-messages", "list", "graph", "timeline", "scrubber"),
    *("inspector", "why", "compare", "header", "main"),
)
_STYLES: Final = ("theme", "layout", "graph", "timeline", "values")


def render(
    log: EventLog,
    thread: object = None,
    *,
    divergence: Divergence | None = None,
    source: str | None = None,
) -> str:
    """The log as a self-contained HTML page.

    Args:
        log: The log. It is only read, and its threads may be running.
        thread: Show this thread with its family of forks. By default, show every thread.
        divergence: Where a replay parted from the recording. The page opens there.
        source: What to call the log in the page's title and in its `fork` command.
    """
    name = None if thread is None else thread_name(thread)
    data = document(log, name)
    data |= {
        "thread": name,
        "source": source and _text(source),
        "divergence": divergence and _divergence(divergence),
    }
    style = "\n".join(_read(f"assets/{sheet}.css") for sheet in _STYLES)
    script = "\n".join(_read(f"assets/{part}.js") for part in _SCRIPTS)
    library = _dagre()
    return Template(_read("assets/page.html")).substitute(
        policy=(
            f"default-src 'none'; base-uri 'none'; form-action 'none'; style-src {_allow(style)};"
            f" script-src {_allow(library)} {_allow(script)}"
        ),
        style=style,
        library=library,
        script=script,
        # In base64, no text from the log can be taken for markup.
        data=b64encode(gzip.compress(orjson.dumps(data), compresslevel=5, mtime=0)).decode(),
    )


def _divergence(found: Divergence) -> dict[str, Any]:
    place = {"thread": found.thread, "offset": found.offset, "node": found.node}
    return place | {"summary": _text(found.summary), "diff": _text(found.diff)}


def _text(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def _dagre() -> str:
    code = _read("vendor/dagre.min.js").partition("/*! For license information")[0]
    return f"/* dagre\n\n{_read('vendor/dagre.LICENSE')}*/\n{code}"


def _read(path: str) -> str:
    return files(__package__).joinpath(path).read_text(encoding="utf-8")


def _allow(inline: str) -> str:
    return f"'sha256-{b64encode(sha256(inline.encode()).digest()).decode()}'"
