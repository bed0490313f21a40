"""The report of `whatif --html`: a page with no script, and the viewer that it links to."""

import os
from collections.abc import Iterable, Mapping
from html import escape
from typing import Final
from urllib.parse import quote, urlencode

from eventpregel.cli import logs
from eventpregel.cli.failures import Failure
from eventpregel.core.values.plain import printable
from eventpregel.log.admin.exports import jsonlines
from eventpregel.log.admin.exports.jsonlines import refuse_target
from eventpregel.log.eventlog import EventLog, repository_of
from eventpregel.viewer import render
from eventpregel.whatif import parcels
from eventpregel.whatif.report import ThreadOutcome, WhatIfReport

_MOST_ROWS: Final = 1000
_MOST_BYTES: Final = 30_000_000
"""Of the exports of the threads in the viewer, which a browser unpacks all at once."""

_HEAD: Final = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>What if</title>
<style>
:root { color-scheme: light dark; font: 15px/1.5 system-ui, sans-serif; }
body { max-width: 76rem; margin: 2rem auto; padding: 0 1rem; }
table { border-collapse: collapse; margin: 1.5rem 0; }
th, td { padding: .3rem 1.5rem .3rem 0; text-align: left; vertical-align: top; }
td { border-top: 1px solid #8884; unicode-bidi: plaintext; overflow-wrap: break-word; }
</style>"""


class Page:
    """Keeps the first threads that are not the same, with their branches."""

    def __init__(self, log: EventLog, target: str, *sources: str) -> None:
        self._log, self._target = log, target
        self._viewer = f"{os.path.splitext(target)[0]}.threads.html"
        folder = os.path.dirname(target) or "."
        if target == "-" or os.path.isdir(target) or not os.access(folder, os.W_OK):
            raise Failure(f"Cannot write the report to {target}. Name a file in a folder of yours.")
        for file in target, self._viewer:  # Now, before anything is paid for.
            refuse_target(file, *sources)
        self._shown, self._size = EventLog(), 0
        self._rows: list[str] = []

    def close(self) -> None:
        self._shown.close()

    def add(self, outcome: ThreadOutcome, branch: str) -> None:
        if outcome.outcome == "same" or len(self._rows) == _MOST_ROWS:
            return
        name, where = _text(outcome.thread), ""
        if (flip := outcome.flip) is not None:
            where = _text(f"offset {flip.offset}" + (f", {flip.node}" if flip.node else ""))
            if branch and self._take(outcome.thread, branch):
                ends = {"thread": outcome.thread, "with": outcome.branch}
                at = {"at": flip.offset, "in": flip.thread, "with-at": flip.branch_offset}
                name, where = self._link(name, ends), self._link(where, ends | at)
        texts = outcome.outcome, outcome.summary, outcome.reason
        self._rows.append(_row([name, *map(_text, texts), where]))

    def _link(self, markup: str, address: Mapping[str, object]) -> str:
        target = f"./{quote(os.path.basename(self._viewer))}#{urlencode(address)}"
        return f'<a href="{escape(target)}">{markup}</a>'

    def _take(self, thread: str, branch: str) -> bool:
        if self._size + len(branch) > _MOST_BYTES:
            return False
        recorded = parcels.exported(self._log, thread)
        self._size += len(recorded) + len(branch)
        for export in (recorded, branch) if self._size <= _MOST_BYTES else ():
            parcels.add(self._shown, export)
        return self._size <= _MOST_BYTES

    def write(self, report: WhatIfReport) -> list[str]:
        """Returns the files written."""
        parts = [_HEAD, f"<h1>{_text(report.verdict)}</h1>", f"<p>{_text(str(report.calls))}</p>"]
        if self._rows:
            summary = (_row(map(_text, (k, text, f"{n:,}"))) for k, text, n in report.summary)
            parts += _table(["key or outcome", "what", "threads"], summary)
            parts += _table(["thread", "outcome", "changes", "why", "flipped at"], self._rows)
        if more := sum(report.outcomes.values()) - report.outcomes["same"] - len(self._rows):
            parts.append(f"<p>And {more:,} more, which --csv and --json list.</p>")
        pages = {self._target: "\n".join(parts) + "\n"}
        if self._shown.threads():
            pages[self._viewer] = render(self._shown, source=logs.name_of(self._log))
        for file, text in pages.items():
            with jsonlines.writing(repository_of(self._log).database, file) as write:
                write(text)
        return list(pages)


def _text(text: str) -> str:
    return escape(printable(text))


def _row(cells: Iterable[str], tag: str = "td") -> str:
    return f"<tr>{''.join(f'<{tag}>{cell}</{tag}>' for cell in cells)}</tr>"


def _table(header: Iterable[str], rows: Iterable[str]) -> list[str]:
    return ["<table>", _row(header, "th"), *rows, "</table>"]
