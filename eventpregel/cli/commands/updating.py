"""`replay --update`: what comes before the replay itself."""

from collections.abc import Sequence
from typing import Any

import click

from eventpregel.cli import parameters
from eventpregel.cli.failures import failure_of
from eventpregel.cli.terminal import note, output_aside, progress
from eventpregel.graph.calls import ReplayArguments
from eventpregel.graph.compiled import CompiledGraph
from eventpregel.log.plain import counted
from eventpregel.whatif.report import Calls


def run(
    graph: CompiledGraph,
    recordings: Sequence[str],
    given: dict[str, Any],
    *,
    update: bool,
    only: str | None,
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Update the recordings, if asked to. Returns the replay's options, and fields for its JSON."""
    options = parameters.changes_of(given)
    to_replay = {key: options[key] for key in options.keys() & ReplayArguments.__annotations__}
    if not update:
        if options.keys() != to_replay.keys():
            raise click.UsageError("--fake, --answer and --max-live-calls go with --update.")
        return to_replay, {}
    if only is not None:
        raise click.UsageError("--update rewrites whole exports. Leave --thread out.")
    from eventpregel.whatif.updating import UpdateError, Updater, require_export

    for recording in recordings:
        require_export(recording)
    updated, calls = [], Calls()
    with Updater(graph, options) as updater, progress("Updating", recordings.__len__) as advance:
        for recording in recordings:
            try:
                with output_aside():
                    done = updater.update(recording)
            except UpdateError as error:  # The replay goes on to show how it diverges.
                note(str(error))
            except (ValueError, TypeError) as error:  # such as a --stub that names no node
                raise failure_of(error) from error
            else:
                updated += [recording] * done.has_changed
                calls.add(done.calls)
            advance(1)
    note(f"Updated {counted(len(updated), 'recording')}." + (f" {calls}" if updated else ""))
    return to_replay, {"updated": updated, "calls": calls}
