"""The `demo` command: the refund agent pauses, resumes, is forked, and gets a new rule."""

import os
import shutil
import sys
from importlib.util import find_spec
from itertools import count, cycle, islice, product
from typing import Any, Final

import click

from eventpregel.audit import diff, status
from eventpregel.audit.comparing import diff_lines
from eventpregel.audit.timeline import Timeline
from eventpregel.cli import logs
from eventpregel.cli.commands.running import drive, narrator
from eventpregel.cli.graphs import on_log
from eventpregel.cli.parameters import command
from eventpregel.cli.terminal import command_line, note, paint, say, say_json, tell
from eventpregel.core.commands import Command
from eventpregel.core.errors import EncryptionKeyError, LogError
from eventpregel.log.eventlog import EventLog, database_of, repository_of

FILE: Final = "demo.db"
GRAPH: Final = "eventpregel.examples.refund:graph"
CAPPED: Final = "eventpregel.examples.refund:capped"
_PAST: Final = 24
_INBOX: Final = "http://127.0.0.1:2024/#view=inbox"
_TO_SERVE: Final = ("dotenv", "pydantic", "starlette", "uvicorn")


@command("demo", "", "/tmp/refunds.db")
@click.argument("db", required=False)
def demo(db: str | None, as_json: bool) -> None:
    """Watch a refund agent pause, resume and branch.

    It needs no key or network: the engine is real and the model is scripted. It leaves its log in
    DB, by default demo.db. A log that is already there gets new threads, and loses nothing.
    """
    log, db = _default_log() if db is None else (logs.writing(db, create=True), db)
    with log:
        taken = log.threads()
        names = (f"refund-{number}" for number in count(1))
        thread = next(name for name in names if not any(t.startswith(name) for t in taken))
        story = _Story(log, quiet=as_json)
        fork, paused_at = story.tell(thread)
        waiting, serve = story.leave_waiting(thread), command_line("serve", GRAPH, db)
        commands = _to_try(db, thread, paused_at, ["--plain"] if database_of(log).keys else [])
        if as_json:
            threads = [status(log, name) for name in (thread, fork, waiting)]
            lines = [*(line for _, line in commands), serve]
            say_json({"log": logs.name_of(log), "threads": threads, "commands": lines})
            return
        events = logs.count_events(log, thread) + logs.count_events(log, fork)
        story.chapter(
            f"The first refund took {events} events, all kept in {logs.name_of(log)}. Try:"
        )
    if shutil.which("eventpregel") is None:
        tell(
            f"  # `eventpregel` is not on your PATH: type {sys.executable} -m eventpregel", "notice"
        )
    for purpose, line in commands:
        if purpose:
            tell(f"  # {purpose}", "faint")
        tell(f"  {line}")
    story.chapter("Another refund waits for your approval. Answer it in the inbox:")
    if not all(map(find_spec, _TO_SERVE)):
        tell('  # The server is an extra. In the clone, first: pip install ".[serve]"', "notice")
    tell(f"  # Run this, and open {_INBOX}", "faint")
    tell(f"  {serve}")


def _default_log() -> tuple[EventLog, str]:
    try:
        return EventLog(FILE), FILE
    except EncryptionKeyError:
        raise  # Another folder is no cure for that.
    except LogError as error:
        import tempfile

        path = os.path.join(tempfile.mkdtemp(prefix="eventpregel-"), FILE)
        note(f"{str(error).partition('. ')[0]}. Using {path} instead.")
        return EventLog(path), path


class _Story:
    def __init__(self, log: EventLog, *, quiet: bool) -> None:
        self._log, self._quiet = log, quiet

    def tell(self, thread: str) -> tuple[str, int]:
        """Returns the fork's name, and the offset at which it parts."""
        from eventpregel.examples.refund import REQUEST

        if not self._quiet:
            tell("A refund agent, on the real engine. Its model is scripted: no key, no network.")
        self.chapter("1. A request comes in. Three lookups run in parallel, then the agent asks.")
        self._run(thread, {"request": REQUEST}, "customer")
        paused_at = status(self._log, thread).offset
        self.chapter("2. The manager approves. The run resumes from the log, and pays.")
        self._run(thread, Command(resume=True), "manager")
        self.chapter(f"3. What if the answer had been no? Fork at offset {paused_at}, and see.")
        fork = f"{thread}-declined"
        self._log.fork(thread, paused_at, into=fork, metadata={"actor": "auditor"})
        self._run(fork, Command(resume=False), "auditor", start=0)
        self.chapter("4. Both endings are kept, and the lookups ran only once.")
        if not self._quiet:
            say(*(f"  {line}" for line in diff_lines(diff(self._log, thread, None, fork), paint)))
            self._try_a_cap()
        return fork, paused_at

    def leave_waiting(self, thread: str) -> str:
        """Returns the name of a new thread, whose question is left for the inbox."""
        from eventpregel.examples.refund import graph

        name = f"{thread}-waiting"
        config = {"configurable": {"thread_id": name}, "metadata": {"actor": "customer"}}
        on_log(graph, self._log).invoke({"request": "My teapot, order A-1043, is broken."}, config)
        return name

    def _try_a_cap(self) -> None:
        from eventpregel.examples.refund import ORDERS, capped, graph
        from eventpregel.whatif.bulk import what_if

        self.chapter(f"5. What if refunds were capped at $30? Try that on {_PAST} past requests.")
        wishes = cycle(product(ORDERS, ["arrived cracked", "is not what I wanted"]))
        requests = [{"request": "Order {} {}.".format(*wish)} for wish in islice(wishes, _PAST)]
        configs = [{"configurable": {"thread_id": f"past-{number}"}} for number in range(_PAST)]
        with EventLog() as past:
            on_log(graph, past).batch(requests, configs)
            on_log(graph, past).batch([Command(resume=True)] * _PAST, configs)
            stand_ins: Any = {"answer": True, "fake": {"send_money": "pretended"}}
            report = what_if(capped, past, compare="amount", **stand_ins)
        say(*(f"  {line}" for line in str(report).split("\n")))
        tell("  No money was sent, and only the replies that changed were written again.", "faint")

    def chapter(self, title: str) -> None:
        if not self._quiet:
            say("", paint(title, "strong"))

    def _run(self, thread: str, given: Any, actor: str, start: int | None = None) -> None:
        from eventpregel.examples.refund import graph

        first = logs.count_events(self._log, thread) if start is None else start
        narrate = narrator(Timeline(repository_of(self._log), thread, first), quiet=self._quiet)
        config = {"configurable": {"thread_id": thread}, "metadata": {"actor": actor}}
        drive(on_log(graph, self._log), given, config, narrate)


def _to_try(db: str, thread: str, paused_at: int, plain: list[str]) -> list[tuple[str, str]]:
    stand_ins = "--answer", "true", "--fake", "send_money=pretended"
    return [
        ("List the threads, and read every event of one", command_line("threads", db)),
        ("", command_line("log", db, thread)),
        ("What did the manager see?", command_line("state", db, thread, "--at", paused_at)),
        ("Why was money sent?", command_line("why", db, thread, "receipt")),
        ("Has anyone changed the record?", command_line("verify", db)),
        ("Does today's code still do the same?", command_line("replay", GRAPH, db)),
        ("What would the cap have changed?", command_line("whatif", CAPPED, db, *stand_ins)),
        ("See it all in your browser", command_line("view", db, *plain)),
    ]
