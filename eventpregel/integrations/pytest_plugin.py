"""The `replay` fixture: record a scenario on request, and otherwise replay its recording."""

import copy
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest

from eventpregel.graph.builder import StateGraph
from eventpregel.graph.compiled import CompiledGraph, run_blocking
from eventpregel.log.eventlog import EventLog
from eventpregel.replay.report import ReplayReport
from eventpregel.runtime.bridge import adopted

_OPTION = "--eventpregel-record"
_THREAD = "recording"

Scenario = Callable[[CompiledGraph, dict[str, Any]], object]


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("eventpregel").addoption(
        _OPTION,
        action="store_true",
        help="Run the scenarios of the `replay` fixture for real, and write their recordings.",
    )


@pytest.fixture
def replay(request: pytest.FixtureRequest) -> Callable[..., ReplayReport]:
    """`replay(graph, scenario)` fails the test if `graph` diverges from the test's recording.

    `scenario(app, config)` drives the graph, and is called only under --eventpregel-record.
    `path=` names the recording; other keywords go to `CompiledGraph.replay`.
    """
    used: list[Path] = []

    def check(
        graph: CompiledGraph | StateGraph[Any],
        scenario: Scenario | None = None,
        *,
        path: str | Path | None = None,
        **options: Any,
    ) -> ReplayReport:
        __tracebackhide__ = True
        app = graph.compile() if isinstance(graph, StateGraph) else adopted(graph)
        if not isinstance(app, CompiledGraph):
            raise TypeError(f"replay takes a StateGraph or a compiled graph, not {graph!r}.")
        file = request.path.parent / (path or _default_path(request, len(used)))
        used.append(file)
        if scenario is not None and request.config.getoption(_OPTION):
            _record(app, scenario, file)
        elif not file.exists():
            pytest.fail(f"There is no recording at {file}. Run pytest {_OPTION}, and commit it.")
        report = app.replay(file, **options)
        if not report.ok:
            cure = f"If the change is meant, record {file.name} again with {_OPTION}."
            pytest.fail(f"{report}\n\n{cure}", pytrace=False)
        return report

    return check


def _default_path(request: pytest.FixtureRequest, number: int) -> Path:
    test = request.node.nodeid.partition("::")[2]
    name = re.sub(r"[^\w.-]", lambda found: _spelled(found[0]), test.replace("::", "."))
    return Path(
        "recordings", request.path.stem, f"{name}{f'~{number + 1}' if number else ''}.jsonl"
    )


def _spelled(character: str) -> str:
    """Safe in any file system, without letting two tests share a file."""
    return character if character in "[]" else "".join(f"%{b:02X}" for b in character.encode())


def _record(graph: CompiledGraph, scenario: Scenario, file: Path) -> None:
    __tracebackhide__ = True
    with EventLog() as log:
        app = copy.copy(graph)
        app.checkpointer = log
        outcome = scenario(app, {"configurable": {"thread_id": _THREAD}})
        if hasattr(outcome, "__await__"):
            run_blocking(outcome)  # type: ignore[arg-type]
        if log.threads() != [_THREAD]:
            pytest.fail(
                f"The scenario ran the threads {log.threads()}, and a recording holds just"
                f" {_THREAD!r}. Call the app that it is given, with the config that it is given."
            )
        file.parent.mkdir(parents=True, exist_ok=True)
        log.export(_THREAD, file)
