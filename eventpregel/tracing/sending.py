"""`send_traces`, which the `trace` command shares."""

import threading
from collections.abc import Iterable
from contextlib import ExitStack, closing
from datetime import UTC, datetime
from typing import Any, Final

from eventpregel.log.database import Progress
from eventpregel.log.eventlog import EventLog, repository_of
from eventpregel.log.records import thread_names
from eventpregel.tracing.following import Follower
from eventpregel.tracing.spans import Selection

_POLL_SECONDS: Final = 0.2


def send_traces(
    log: EventLog,
    threads: str | Iterable[object] = (),
    *,
    endpoint: str | None = None,
    exporter: Any = None,
    since: datetime | None = None,
    until: datetime | None = None,
    content: bool = False,
    experiments: bool = False,
    follow: bool | threading.Event = False,
    progress: Progress | None = None,
) -> int:
    """Send each run of a log as an OpenTelemetry trace. Returns the number of spans sent.

    Args:
        threads: Only these. By default, all.
        endpoint: A receiver of OTLP over HTTP. By default the `OTEL_EXPORTER_OTLP_*` variables say.
        exporter: A `SpanExporter` of your own, in its place. It is not shut down.
        since: Only runs that started at this time or later. A time with no zone is in UTC.
        until: Only runs that started at this time or earlier.
        content: Send prompts, replies, arguments, results, actors and error messages too.
        experiments: Send the runs of experimental forks too.
        follow: Go on to send new spans as they end: for ever, or until this event is set.
        progress: Called with 1 for each thread that has been read.
    """
    try:
        from eventpregel.tracing.otlp import Sender, exporter_to
    except ImportError as error:
        raise ImportError(
            'Sending traces needs the OpenTelemetry SDK. Run: pip install "eventpregel[otel]"'
        ) from error
    if endpoint is not None and exporter is not None:
        raise ValueError("Give an endpoint or an exporter, not both.")
    since, until = (t and (t if t.tzinfo else t.replace(tzinfo=UTC)) for t in (since, until))
    if since and until and until < since:
        raise ValueError("No run can match, since `until` is before `since`. Swap them.")
    repository = repository_of(log)
    names = dict.fromkeys(thread_names(threads))
    for name in () if follow else names:
        repository.locate(name)
    stop = follow if isinstance(follow, threading.Event) else threading.Event()
    with ExitStack() as stack:
        if exporter is None:
            stack.callback((exporter := exporter_to(endpoint)).shutdown)
        sender, selection = Sender(exporter), Selection(since, until, experiments, content)
        follower = stack.enter_context(closing(Follower(repository, selection, names)))
        while True:
            is_stopping = not follow or stop.is_set()  # What was committed by then is still sent.
            for span in follower.new_spans(progress, is_last=not follow):
                sender.send(span)
            sender.flush()
            if is_stopping:
                return sender.sent
            stop.wait(_POLL_SECONDS)
