"""Commands for keys and encrypted logs. No key is an argument, since others can see those."""

from contextlib import ExitStack

import click

from eventpregel.cli import logs, parameters
from eventpregel.cli.failures import Failure
from eventpregel.cli.parameters import command
from eventpregel.cli.terminal import conclude, note, progress, say_json, tell
from eventpregel.core.errors import first_few
from eventpregel.core.values.plain import counted
from eventpregel.log.database import RESERVED
from eventpregel.log.encryption.keys import VARIABLE, generate_key, services
from eventpregel.log.eventlog import EventLog, database_of


@command("keygen", "", "--signing acme")
@click.option("--signing", metavar="NAME", help="Write a key pair for seals: NAME and NAME.pub.")
def keygen(signing: str | None, as_json: bool) -> None:
    """Make a key, to encrypt a log or to sign its seals.

    A log's key is printed. Keep it with your other secrets, and pass it in EVENTPREGEL_KEY.
    Without it, nobody can read the log.
    """
    if signing is not None:
        from eventpregel.log.admin.verification.signing import generate_signing_key

        public = generate_signing_key(signing)
        said = f"Wrote {signing}, to keep secret, and {signing}.pub, for whoever checks seals."
        conclude(
            as_json, {"private": signing, "public": f"{signing}.pub", "verifier": public}, said
        )
    else:
        key = generate_key()
        conclude(as_json, {"key": key}, key)


@command("encrypt", "agent.db encrypted.db")
@click.argument("old", metavar="OLD.db")
@click.argument("new", metavar="NEW.db")
def encrypt(old: str, new: str, as_json: bool) -> None:
    """Copy a log into a new, encrypted one.

    The key is in EVENTPREGEL_KEY. NEW.db gets all of OLD.db or nothing, and records the heads
    that it came from. OLD.db stays as it is.
    """
    from eventpregel.log.admin.encrypting import copy_log, other_copies
    from eventpregel.log.sqlite.schema import other_tables

    if not services(None):
        raise Failure(f"Set {VARIABLE} to the new log's key, which `eventpregel keygen` prints.")
    with ExitStack() as stack:
        source = stack.enter_context(EventLog(old, readonly=True, key=False))
        if database_of(source).keys:
            source = stack.enter_context(EventLog(old, readonly=True))
        target = stack.enter_context(logs.writing(new, create=True))
        with progress("Encrypting", lambda: logs.count_events(source)) as step:
            heads = copy_log(database_of(source), database_of(target), step)
        database, old, new = database_of(source), *map(logs.name_of, (source, target))
        copies = other_copies(database)
        tables = other_tables(database.query) if database.files else []
    if as_json:
        origins = [head._asdict() for head in heads]
        say_json({"origins": origins, "other_copies": copies, "tables_not_copied": tables})
        return
    threads = counted(sum(not head.thread.startswith(RESERVED) for head in heads), "thread")
    tell(f"Copied {threads} into {new}. Seal it anew, and remove {old}, which is unchanged.")
    for path in copies:
        tell(f"Remove {path} with it, which holds its text too.")
    if tables:
        note(f"Warning: first move your own tables, which were not copied: {first_few(tables)}.")


@command("rotate-key", "agent.db")
@parameters.database
def rotate_key(db: str, as_json: bool) -> None:
    """Change an encrypted log's key, and rewrite no event.

    Set EVENTPREGEL_KEY to NEW,OLD first. It is one commit, and can be run again.
    """
    keys = services(None)
    if len(keys) < 2:
        raise Failure(f"Set {VARIABLE} to the new key, a comma and the old key.")
    with logs.writing(db) as log, progress("Rotating"):
        count, name = log.rotate_key(keys[0]), logs.name_of(log)
    said = f"Only the new key now opens {name} and its {counted(count, 'thread')}."
    caution = "Earlier backups, exports and archives still need the old one."
    conclude(as_json, {"threads": count}, said, caution)
