"""The commands that check, move and erase threads."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import IO, Final

import attrs
import click

from eventpregel.audit import status
from eventpregel.cli import logs, parameters, terminal
from eventpregel.cli.failures import Exit, Failure, in_a_shell
from eventpregel.cli.graphs import load_graph
from eventpregel.cli.parameters import command
from eventpregel.cli.terminal import (
    command_line,
    conclude,
    note,
    paint,
    progress,
    say,
    say_json,
)
from eventpregel.core.errors import CorruptLogError
from eventpregel.core.values.plain import counted
from eventpregel.log.admin.deletions import fork_points
from eventpregel.log.admin.exports.jsonlines import refuse_target
from eventpregel.log.eventlog import database_of, repository_of
from eventpregel.log.files import is_archive, is_export, shown
from eventpregel.log.repository import snapshot_faults

_WITHOUT_A_SEAL: Final = (
    "Without a seal, this cannot catch a cut tail, a vanished thread or a chain",
    "rewritten from its start. Write one with `eventpregel seal`, and keep it elsewhere.",
)

file_argument = click.argument("file", required=False)
force_option = click.option(
    "--force", is_flag=True, help="Also bring back threads that were deleted from the log."
)


@command(
    "verify",
    "agent.db",
    "agent.db --seal monday.seal --signer acme.pub --archive old",
    "refund-1.jsonl --signer acme.pub",
)
@parameters.database
@parameters.any_thread
@click.option("--seal", metavar="FILE", help="Also hold the log to a seal written earlier.")
@click.option("--signer", metavar="NAME.pub", help="Who must have signed the seal, or the proof.")
@parameters.repeatable("--archive", metavar="DIR", help="Also check the archived threads.")
def verify(
    db: str,
    thread: str | None,
    seal: str | None,
    signer: str | None,
    archive: Sequence[str],
    as_json: bool,
) -> None:
    """Check that no event was changed. Exits with 1 if one was.

    Names each thread's first changed, missing, inserted or reordered event, and any snapshot that
    disagrees with the events. Only with --seal does it also catch a cut tail, a vanished thread,
    a chain rewritten from its start, and a thread that was deleted and run again. With --signer
    and no seal, DB is a file from `export --proof`.
    """
    from eventpregel.log.admin.verification.proof import verify_proof
    from eventpregel.log.admin.verification.verify import verify

    try:
        if signer is not None and seal is None:
            if thread is not None or archive or (os.path.exists(db) and not is_export(db)):
                raise click.UsageError("With --signer, give a --seal, or else a proof alone.")
            found = verify_proof(db, signer=signer)
        else:
            with logs.reading(db, thread) as log:
                repository, total = repository_of(log), partial(logs.count_events, log, thread)
                with progress("Verifying", total) as step:
                    found = verify(
                        repository.database,
                        thread,
                        seal=seal,
                        signer=signer,
                        archive=archive,
                        check_snapshots=partial(snapshot_faults, repository),
                        progress=step,
                    )
    except CorruptLogError as error:
        if as_json:
            say_json({"ok": False, "problems": [{"thread": None, "offset": None, "what": error}]})
        raise
    if as_json:
        say_json({"ok": found.ok, **attrs.asdict(found)})
    else:
        verdict, *details = str(found).split("\n")
        say(paint(verdict, "good" if found.ok else "bad"), *details)
        if found.ok and signer is None:
            cautions = (
                _WITHOUT_A_SEAL if seal is None else ["No signature was checked: see --signer."]
            )
            say(*(paint(line, "faint") for line in cautions))
    if not found.ok:
        raise click.exceptions.Exit(Exit.FAILED)


def _write(
    db: str, file: str | None, output: str | None, write: Callable[[str | IO[str]], int]
) -> tuple[str | None, int]:
    """Write to the file that was named in either way, or else to standard output."""
    if file is not None and output is not None:
        raise click.UsageError("Name the file once: as FILE, or with -o.")
    target = output if file is None else file
    if target is None or target == "-":
        return None, write(terminal.document_stream())
    refuse_target(target, db)
    return target, write(target)


@command("seal", "agent.db monday.seal", "agent.db monday.seal --sign acme")
@parameters.database
@file_argument
@parameters.output
@click.option("--sign", metavar="NAME", help="Sign it with a key from `keygen --signing`.")
def seal(db: str, file: str | None, output: str | None, sign: str | None, as_json: bool) -> None:
    """Write every thread's head to a small file.

    Keep it where those who can write the log cannot, and give it to `verify --seal` later. With no
    FILE, it goes to standard output.
    """
    from eventpregel.log.admin.verification.seal import seal

    with logs.reading(db) as log, progress("Sealing"):
        write = partial(seal, database_of(log), sign=sign)
        target, count = _write(db, file, output, write)
    if target:
        said = f"Sealed {counted(count, 'thread')} in {target}. Keep it elsewhere, then check with:"
        signer = ["--signer", f"{sign}.pub"] if sign else []
        check = command_line("verify", db, "--seal", target, *signer)
        conclude(as_json, {"file": target, "threads": count}, said, f"  {check}")


@command("backup", "agent.db monday.db")
@parameters.database
@click.argument("file")
def backup(db: str, file: str, as_json: bool) -> None:
    """Copy a SQLite log while runs go on, and verify the copy.

    FILE must be new. It appears only once the copy is whole and sound, and is itself a log. Exits
    with 1 if the copy is damaged.
    """
    from eventpregel.log.admin.backup import backup

    with logs.reading(db) as log, progress("Backing up", lambda: logs.count_events(log)) as step:
        found = backup(database_of(log), file, step)
    events, threads = counted(found.events, "event"), counted(found.threads, "thread")
    result = {"file": file, "threads": found.threads, "events": found.events}
    conclude(as_json, result, f"Backed up and verified {events} of {threads} in {file}.")


@command(
    "export",
    "agent.db refund-1 refund-1.jsonl",
    "agent.db refund-1 refund-1.jsonl --proof monday.seal",
)
@parameters.database
@parameters.thread
@file_argument
@parameters.output
@parameters.plain
@click.option("--proof", metavar="SEAL", help="Stop at a signed seal, and prove the thread by it.")
@click.option("--ancestors", is_flag=True, help="Let a fork's proof hold the events it rests on.")
def export(
    db: str,
    thread: str,
    file: str | None,
    output: str | None,
    plain: bool,
    proof: str | None,
    ancestors: bool,
    as_json: bool,
) -> None:
    """Write a thread as self-contained JSON Lines.

    A fork comes with its ancestry. With no FILE, it goes to standard output.
    """
    from eventpregel.log.admin.exports.writing import export
    from eventpregel.log.admin.verification.proof import export_proof

    with (
        logs.reading(db, thread) as log,
        progress("Exporting", lambda: logs.count_events(log, thread)) as step,
    ):
        how = export if proof is None else partial(export_proof, seal=proof, ancestors=ancestors)
        write = partial(how, database_of(log), thread, plain=plain, progress=step)
        target, count = _write(db, file, output, write)
        if proof is not None and database_of(log).keys and not plain:
            note("The proof is encrypted. To let an outsider read it as well, add --plain.")
    if target:
        said = f"Exported {counted(count, 'event')} of {thread} to {target}."
        conclude(as_json, {"file": target, "thread": thread, "events": count}, said)


@command("import", "agent.db refund-1.jsonl", "agent.db old refund-1")
@parameters.database
@click.argument("file")
@parameters.threads
@force_option
def import_(db: str, file: str, threads: Sequence[str], force: bool, as_json: bool) -> None:
    """Verify an export, and add all of it or nothing.

    DB is created if need be. It and FILE may come in either order. FILE may also be an archive,
    from which the THREADS come back, or else all of them.
    """
    if (is_export(db) or is_archive(db)) and not is_export(file):
        db, file = file, db
    if not os.path.exists(file):
        raise Failure(f"There is no file {file}. Check the path.")
    if is_archive(file):
        with logs.writing(db, create=True) as log, progress("Importing"):
            names = log.load(file, threads=threads or None, force=force)
            said = f"Imported {counted(len(names), 'thread')} into {logs.name_of(log)}."
        conclude(as_json, {"threads": names}, said)
        return
    if threads:
        raise click.UsageError(f"{file} is not an archive, so no threads can be chosen from it.")
    if not os.path.exists(db) and "://" not in db and os.path.isfile(file):
        with logs.unpacked(file) as (read, _):  # A refused file must not leave an empty log behind.
            if keys := database_of(read).keys:
                keys.require()
    with logs.writing(db, create=True) as log:
        threads, name = logs.load(log, file, force=force), database_of(log).name
        is_unfinished = status(log, threads[-1]).status == "crashed"
        forked = fork_points(database_of(log))
        stretches = [
            each for each in threads[:-1] if repository_of(log).locate(each).hash in forked
        ]
    conclude(as_json, {"threads": threads}, f"Imported {', '.join(threads)} into {name}.")
    for ancestor in stretches:
        note(
            f"Warning: {ancestor!r} is here only as far as its fork {threads[-1]!r} needs it. It"
            " may have gone on where it came from, so do not answer or resume it here."
        )
    if is_unfinished:
        note(
            f"Warning: the export holds {threads[-1]!r} only up to the middle of a run. Here it"
            " counts as crashed, and `eventpregel recover` would run the rest of it."
        )


@command("import-langgraph", "checkpoints.db agent.db")
@click.argument("old", metavar="OLD.db")
@click.argument("new", metavar="NEW.db")
@click.option("--graph", metavar="MODULE:GRAPH", help="The graph that will go on with the threads.")
@force_option
def import_langgraph(old: str, new: str, graph: str | None, force: bool, as_json: bool) -> None:
    """Bring threads over from LangGraph's SqliteSaver or PostgresSaver.

    OLD.db is a file or a postgresql:// URL. It is never changed, and whatever cannot be carried is
    listed. A thread that was paused can be resumed here. Exits with 1 if a whole thread
    was left behind.
    """
    from eventpregel.integrations.langgraph_import import import_langgraph
    from eventpregel.integrations.langgraph_import.importer import is_postgres, open_source

    if not (is_postgres(old) or os.path.isfile(old)):
        raise Failure(f"There is no file {shown(Path(old))}. Check the path.")
    refuse_target(new, old)
    compiled = load_graph(graph) if graph else None
    with open_source(old):  # A file that is refused must not leave an empty log behind.
        pass
    try:
        with logs.writing(new, create=True) as log, progress("Importing") as step:
            report = import_langgraph(old, log, graph=compiled, force=force, progress=step)
    except ModuleNotFoundError as error:  # It names the extra to install.
        raise Failure(str(error)) from error
    skipped = [{"thread": thread, "what": what} for thread, what in report.skipped]
    result = {"threads": report.threads, "skipped": skipped}
    conclude(as_json, result, *in_a_shell(str(report)).split("\n"))
    if report.left_whole:
        raise click.exceptions.Exit(Exit.FAILED)
