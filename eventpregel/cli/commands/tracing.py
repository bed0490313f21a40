"""The `trace` command."""

from collections.abc import Sequence
from typing import Any

import click

from eventpregel.cli import logs, parameters
from eventpregel.cli.failures import Exit, Failure, failure_of
from eventpregel.cli.parameters import command
from eventpregel.cli.terminal import conclude, note
from eventpregel.core.errors import TraceExportError
from eventpregel.core.values.plain import counted
from eventpregel.log.files import is_export


@command(
    "trace",
    "agent.db --since 30d --endpoint http://localhost:4318",
    "agent.db --since 0s --follow",
)
@parameters.database
@parameters.threads_or_all
@click.option(
    "--endpoint",
    metavar="URL",
    help="A receiver of OTLP over HTTP. Default: OTEL_EXPORTER_OTLP_ENDPOINT, or localhost:4318.",
)
@parameters.time("--since", help="Only runs started from this time on.")
@parameters.time("--until", help="Only runs started up to this time.")
@click.option("--content", is_flag=True, help="Send prompts, replies, arguments and results too.")
@click.option("--experiments", is_flag=True, help="Send the runs of experimental forks too.")
@click.option("-f", "--follow", is_flag=True, help="Go on to send new spans as they end.")
def trace(db: str, threads: Sequence[str], follow: bool, as_json: bool, **options: Any) -> None:
    """Send runs as OpenTelemetry traces.

    Each run is a trace, with spans for its nodes, models and tools. What people and models wrote is
    left out unless --content is given. TIME is ISO 8601, or an age such as 15m, 2h or 7d.
    """
    from eventpregel.tracing.sending import send_traces

    if follow and is_export(db):
        raise click.UsageError("--follow needs a live log, and an export never grows.")
    with logs.reading(db) as log:
        if not threads:
            logs.note_archived(log)
        if follow:
            note("Sending spans as they end. Press Ctrl-C to stop.")
        try:
            with logs.thread_progress("Sending", log, threads, hidden=follow) as advance:
                sent = send_traces(log, threads, follow=follow, progress=advance, **options)
        except TraceExportError as error:
            raise failure_of(error, Exit.FAILED) from error
        except (ImportError, ValueError) as error:
            raise Failure(str(error)) from error
    conclude(as_json, {"spans": sent}, f"Sent {counted(sent, 'span')}.")
