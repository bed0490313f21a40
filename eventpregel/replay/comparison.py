"""Judging one check: comparing what today's code did with what the recording says."""

import re
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from eventpregel.core import events as ev
from eventpregel.core.barrier import Rejected
from eventpregel.core.calls.decision import Call
from eventpregel.core.calls.identity import differences, logged_args, without_implied
from eventpregel.core.commands import MISSING
from eventpregel.core.fold import writes_by_key
from eventpregel.core.joins import is_join, parse_join
from eventpregel.core.projection import EffectRecord, Task
from eventpregel.core.values.plain import class_name, plain
from eventpregel.core.values.trees import Tree
from eventpregel.replay.diffing import alike, describe_changes
from eventpregel.replay.plan import Check, EventPosition
from eventpregel.replay.report import Divergence, What
from eventpregel.replay.tolerance import Tolerance
from eventpregel.runtime.execution.task import what_next
from eventpregel.runtime.program import PACKAGE_FOLDER
from eventpregel.runtime.state.attempt import Attempt
from eventpregel.runtime.state.writes import Output

_IMPOSED = ("eventpregel:NodeTimeoutError", "eventpregel:LiveCallError")
"""Failures that come from outside a node, so that replay takes them as given."""

_ADDRESS = re.compile(r"0x[0-9a-fA-F]{6,}")


class Comparison:
    def __init__(self, check: Check, tolerance: Tolerance) -> None:
        self.check, self.tolerance = check, tolerance
        self.node = check.task.node if check.task else None
        self.found: list[tuple[int, Divergence]] = []
        body = check.body
        stopped = isinstance(body, ev.TaskFailed) and body.error["type"] in _IMPOSED
        # Why the engine asked about a call, only the thread's ancestors and earlier runs could say.
        has_doubted = any(":" in question["scope"] for question in check.questions)
        self.was_cut_short = body is None or stopped or has_doubted

    def differ(
        self,
        what: What,
        summary: str,
        expected: Tree = MISSING,
        actual: Tree = MISSING,
        moment: EventPosition | None = None,
    ) -> None:
        order, thread, offset = moment or self.check.moment
        frame, diff = self.check.frame, "\n".join(describe_changes(expected, actual))
        shown = [None if tree is MISSING else plain(tree) for tree in (expected, actual)]
        where = thread, offset, frame.ns, frame.step + 1, self.node
        self.found.append((order, Divergence(*where, what, summary, diff, *shown)))

    def compare(
        self,
        what: What,
        summary: str,
        expected: Tree,
        actual: Tree,
        moment: EventPosition | None = None,
        *,
        exactly: bool = False,
    ) -> bool:
        """Whether the two agree. Unless `exactly`, what is ignored or masked does not count."""
        if not exactly:
            expected, actual = self.tolerance.apply(expected), self.tolerance.apply(actual)
        if not (agree := alike(expected, actual)):
            self.differ(what, summary, expected, actual, moment)
        return agree

    def compared(self, call: Call, record: EffectRecord) -> tuple[Tree, Tree]:
        """The part of the arguments that counts: those recorded, and those of `call`."""
        was, now = (
            self.tolerance.apply({n: tree for n, tree in args.items() if n not in call.incidental})
            for args in (
                logged_args(record),
                without_implied(call) if record.traits is None else call.args,
            )
        )
        return was, now

    def changed_call(
        self, call: Call, missed: Sequence[tuple[str, EffectRecord, EventPosition]]
    ) -> None:
        """`call` matches no recorded one. Of several candidates, the most similar is shown."""
        _, record, moment = min(
            missed[:50], key=lambda entry: len(describe_changes(entry[1].args, call.args))
        )
        summary = f"the arguments of {call.name}() changed"
        if not alike(*(arguments := self.compared(call, record))):
            self.differ("effect", summary, *arguments, moment)
        else:
            traits = differences(record.traits or {}, call.traits, self.check.projection.counters)
            what = ", ".join(sorted(traits)) or "the key"
            self.differ("effect", f"{what} of a call of {call.name}() changed", moment=moment)

    def refused(self, error: Exception) -> None:
        """Today's code tried to reach the world, so what it would do next cannot be checked."""
        self.differ("effect", str(error).removesuffix("."))

    def output(self, writes: Sequence[ev.Write], routes: Sequence[ev.Route], now: Output) -> None:
        if self.compare("write", "its writes changed", _written(writes), _written(now.writes)):
            before, after = _routed(writes, routes), _routed(now.writes, now.routes)
            moved = _targets(before) != _targets(after)  # A mask must not hide a node's name.
            self.compare("route", "its routes changed", before, after, exactly=moved)

    def error(self, attempt: Attempt, outcome: BaseException) -> None:
        body = self.check.body
        error = outcome.error if isinstance(outcome, Rejected) else outcome
        actual = failure_of(attempt.run.codec.encode_error(error))
        if not isinstance(body, ev.TaskFailed | ev.WritesRejected) or self.was_cut_short:
            self.differ("error", f"it now raises {actual['type']}{_place(error)}", MISSING, actual)
        elif not self._fails_alike(failure_of(body.error), actual):
            self.differ("error", "it fails in another way", failure_of(body.error), actual)
        elif isinstance(body, ev.TaskFailed) and isinstance(error, Exception):
            then, _ = what_next(attempt, error)
            self.compare("error", "what follows its failure changed", body.then, then, exactly=True)

    def _fails_alike(self, old: dict[str, str], new: dict[str, str]) -> bool:
        was, now = (self.tolerance.apply(failure["message"]) for failure in (old, new))
        return (old["type"], was) == (new["type"], now)


def _place(error: BaseException) -> str:
    """Where in the user's code it was raised."""
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [frame for frame in frames if not frame.filename.startswith(PACKAGE_FOLDER)]
    return f" at {Path(theirs[-1].filename).name}:{theirs[-1].lineno}" if theirs else ""


def failure_of(error: Tree) -> dict[str, str]:
    return {"type": class_name(error), "message": _ADDRESS.sub("0x…", error.get("message", ""))}


def _written(writes: Sequence[ev.Write]) -> dict[str, Tree]:
    grouped = writes_by_key([Task("", "", (), writes)])
    return {
        key: values[0] if len(values) == 1 else {"several writes": values}
        for key, values in grouped.items()
        if not is_join(key)
    }


def _routed(writes: Sequence[ev.Write], routes: Sequence[ev.Route]) -> dict[str, Any]:
    """What is to run next. Whether by an edge, a router or a Command makes no difference."""
    parts = [parse_join(key) for key, _ in writes if is_join(key)]
    joins = [f"{target}, once {' and '.join(sources)} have run" for sources, target in parts]
    return {
        "next": sorted({route[1] for route in routes if len(route) == 2}.union(joins)),
        "sends": [{"node": route[1], "arg": route[2]} for route in routes if len(route) == 3],
    }


def _targets(routed: dict[str, Any]) -> tuple[list[str], list[str]]:
    return routed["next"], [send["node"] for send in routed["sends"]]
