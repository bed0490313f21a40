"""The command line that the examples share: run a graph, then replay what it logged."""

from collections.abc import Callable
from typing import Any

import click
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import BaseMessage

from eventpregel import Command, CompiledGraph, EventLog, EventPregelError
from eventpregel.examples.chat_models import Script, choose_model

Build = Callable[[BaseChatModel, EventLog], CompiledGraph]


def command(build: Build, script: Script, inputs: Any, about: str | None) -> click.Command:
    @click.command(help=about)
    @click.option("--model", help="PROVIDER:NAME, or local:NAME from Hugging Face. [scripted]")
    @click.option("--record", type=click.Path(dir_okay=False), help="Export the run to this file.")
    @click.option("--ask", is_flag=True, help="Ask before approving, instead of saying yes.")
    def main(model: str | None, record: str | None, ask: bool) -> None:
        click.echo(f"Model: {model or 'scripted (fixed rules, not a language model)'}")
        with EventLog() as log:
            try:
                app = build(choose_model(model, script), log)
                _run(app, inputs, ask=ask)
                if record is not None:
                    click.echo(f"Wrote {log.export('example', record)} events to {record}.")
            except (EventPregelError, ImportError, OSError, ValueError) as error:
                raise click.ClickException(str(error)) from error
            report = app.replay(log, "example")
        click.echo(report)
        if not report.ok:
            raise SystemExit(1)

    return main


def _run(app: CompiledGraph, given: Any, *, ask: bool) -> None:
    config = {"configurable": {"thread_id": "example"}}
    while given is not None:
        for chunk in app.stream(given, config):
            for node, update in chunk.items():
                for line in _lines(update) if isinstance(update, dict) else ():
                    click.echo(f"{node}: {line}")
        answers = {q.id: _approve(q.value, ask=ask) for q in app.get_state(config).interrupts}
        given = Command(resume=answers) if answers else None


def _approve(question: Any, *, ask: bool) -> bool:
    if ask:
        return click.confirm(f"Paused: {question}")
    click.echo(f"Paused: {question} Answering yes.")
    return True


def _lines(update: dict[str, Any]) -> list[str]:
    values = [v for each in update.values() for v in (each if isinstance(each, list) else [each])]
    return [_line(value) for value in values]


def _line(value: Any) -> str:
    if not isinstance(value, BaseMessage):
        return str(value)
    calls = [f"calls {call['name']}({call['args']})" for call in getattr(value, "tool_calls", ())]
    return "; ".join(filter(None, [value.text, *calls]))
