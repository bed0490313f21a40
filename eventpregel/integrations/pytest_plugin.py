"""The `replay` fixture: record a scenario on request, and otherwise replay its recording."""

import copy
import os
import re
from collections.abc import Callable, Generator
from pathlib import Path
from typing import Any

import pytest

from eventpregel.core.values.plain import counted, printable
from eventpregel.graph.builder import StateGraph
from eventpregel.graph.compiled import CompiledGraph
from eventpregel.log.eventlog import EventLog
from eventpregel.recordings.suite import cause_of, compiled
from eventpregel.replay.report import ReplayReport
from eventpregel.runtime.drivers.flows import run_blocking

_OPTION = "--eventpregel-record"
_THREAD = "recording"
_CHANGES = ("fake", "answer", "max_live_calls")
_DIVERGED = "eventpregel_diverged"
"""The attribute of a failure, and then of its report, that holds the graph, cause and recording."""

Scenario = Callable[[CompiledGraph, dict[str, Any]], object]


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("eventpregel").addoption(
        _OPTION,
        action="store_true",
        help="Make the missing recordings of the `replay` fixture, and update those that diverge.",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(_Causes())


class _Causes:
    """Shows the diff of each cause once. The other tests that it breaks fail in a line each."""

    def __init__(self) -> None:
        # By graph and cause: the tests, each with its recording.
        self._broken: dict[tuple[str, str], list[tuple[str, str]]] = {}

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> Generator[None, Any, None]:
        outcome = yield
        # A report takes its attributes along, from an xdist worker to the process that prints.
        if call.excinfo and (diverged := getattr(call.excinfo.value, _DIVERGED, None)):
            setattr(outcome.get_result(), _DIVERGED, diverged)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed and hasattr(report, _DIVERGED):
            graph, cause, recording = getattr(report, _DIVERGED)
            if earlier := self._broken.setdefault((graph, cause), []):
                report.longrepr = f"{recording} diverges for the same cause as {earlier[0][0]}."
            earlier.append((report.nodeid, recording))

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        for (_, cause), broken in self._broken.items():
            if len(broken) > 1:
                terminalreporter.section(f"one cause breaks {counted(len(broken), 'recording')}")
                terminalreporter.line(f"They diverge{cause}. For the diff, see {broken[0][0]}.")
                for _, recording in broken:
                    terminalreporter.line(f"  {printable(recording)}")


@pytest.fixture
def replay(request: pytest.FixtureRequest) -> Callable[..., ReplayReport]:
    """`replay(graph, scenario)` fails the test if `graph` diverges from the test's recording.

    `scenario(app, config)` drives the graph, and is called only under --eventpregel-record.
    `path=` names the recording. `fake`, `answer` and `max_live_calls` serve to update it, as in
    `update_recording`; other keywords go to `CompiledGraph.replay`.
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
        app = compiled(graph)
        file = request.path.parent / (path or _default_path(request, len(used)))
        used.append(file)
        changes = {name: options.pop(name) for name in _CHANGES if name in options}
        if request.config.getoption(_OPTION) and file.exists():
            _update(app, scenario, file, options | changes)
        elif request.config.getoption(_OPTION) and scenario is not None:
            _record(app, scenario, file)
        elif not file.exists():
            cure = f"Run pytest {_OPTION}, and commit it."
            cure = cure if scenario else "Export a thread to it, or give a scenario."
            pytest.fail(f"There is no recording at {file}. {cure}")
        report = app.replay(file, **options)
        if report.divergence is not None:
            cure = f"If the change is meant, update {file.name} with {_OPTION}."
            failure = pytest.fail.Exception(f"{report}\n\n{cure}", pytrace=False)
            shown = os.path.relpath(file, request.config.rootpath)
            setattr(
                failure,
                _DIVERGED,
                [app._program.declaration.graph, cause_of(report.divergence), shown],
            )
            raise failure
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


def _update(
    graph: CompiledGraph, scenario: Scenario | None, file: Path, options: dict[str, Any]
) -> None:
    from eventpregel.whatif.updating import UpdateError, Updater

    __tracebackhide__ = True
    try:
        with Updater(graph, options) as updater:
            updater.update(file) if scenario is None else updater.update_by(file, scenario)
    except UpdateError as error:
        cure = "" if scenario is None else " To run the scenario for real, delete the file."
        raise pytest.fail.Exception(f"{error}{cure}", pytrace=False) from None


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
