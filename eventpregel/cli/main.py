"""The `eventpregel` command."""

import sys
import traceback
import warnings
from typing import Any, Final

import click

from eventpregel.cli.commands import (
    admin,
    demo,
    diffing,
    encrypting,
    forking,
    querying,
    reading,
    replaying,
    retention,
    running,
    serving,
    tracing,
    upgrading,
    visualize,
    whatif,
)
from eventpregel.cli.failures import Exit, Failure, failure_of, fit_to_show
from eventpregel.cli.terminal import note, prepare_streams, stop_printing
from eventpregel.core.errors import EventPregelError

SECTIONS: Final = {
    "Start here": [demo.demo],
    "Read a log": [
        reading.threads,
        reading.log,
        reading.state,
        diffing.diff,
        diffing.transcript,
        reading.why,
        visualize.view,
        visualize.draw_,
        tracing.trace,
    ],
    "Ask about all threads": [querying.sql, querying.search, querying.usage, querying.tables],
    "Check and move it": [
        admin.verify,
        admin.seal,
        admin.backup,
        admin.export,
        admin.import_,
        admin.import_langgraph,
        retention.archive,
        retention.delete,
        encrypting.keygen,
        encrypting.encrypt,
        encrypting.rotate_key,
    ],
    "Run a graph on it": [
        running.run,
        running.resume,
        forking.fork,
        replaying.replay,
        whatif.whatif,
        running.recover,
        upgrading.check,
        upgrading.migrate,
        serving.serve,
    ],
}


class Commands(click.Group):
    """Lists its commands by purpose, and turns each error into a message and an exit code."""

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, self.commands))
        for title, commands in SECTIONS.items():
            with formatter.section(title):
                rows = [(f"{c.name:<{width}}", c.get_short_help_str(60)) for c in commands]
                formatter.write_dl(rows)

    def invoke(self, ctx: click.Context) -> Any:
        prepare_streams()
        try:
            with warnings.catch_warnings():
                warnings.showwarning = lambda message, *_, **__: note(f"Warning: {message}")
                self._invoke_and_flush(ctx)
        except click.UsageError as error:
            raise click.UsageError(fit_to_show(error.format_message()), error.ctx) from None
        except Failure as error:
            if ctx.params["show_traceback"] and error.__cause__:
                note("".join(traceback.format_exception(error.__cause__)))
            raise Failure(fit_to_show(error.message), Exit(error.exit_code)) from None

    def _invoke_and_flush(self, ctx: click.Context) -> None:
        try:
            try:
                super().invoke(ctx)
            finally:
                sys.stdout.flush()
        except BrokenPipeError:
            stop_printing()
            ctx.exit(Exit.PIPE_CLOSED)
        except KeyboardInterrupt:
            ctx.exit(Exit.INTERRUPTED)
        except SystemExit as error:  # It is the user's, and its code is no verdict of ours.
            raise failure_of(error, Exit.FAILED) from error
        except EventPregelError as error:
            raise failure_of(error) from error
        except OSError as error:
            if error.filename is None:  # It is standard output, which would fail again at exit.
                stop_printing()
            where = f"{error.filename}: " if error.filename else ""
            raise Failure(f"{where}{error.strerror or error}.") from error


@click.group(
    cls=Commands,
    commands=[command for commands in SECTIONS.values() for command in commands],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog="\b\nExample:\n  eventpregel demo",
)
@click.option("--traceback", "show_traceback", is_flag=True, help="Show an error's traceback.")
@click.version_option(package_name="eventpregel", message="%(prog)s %(version)s")
def main(show_traceback: bool) -> None:
    """Audit, replay and branch the runs of agent graphs.

    DB is a log: a SQLite file or a postgresql:// URL. A command that only reads also takes an
    export or an archive. Exit codes: 1 if a check or a run failed, 2 for a mistake, 3 if the
    thread is busy.
    """
