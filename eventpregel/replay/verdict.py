"""Judging how a replayed attempt ended: with writes, an error or questions."""

from eventpregel.core import events as ev
from eventpregel.core.calls.scopes import is_inside
from eventpregel.core.commands import MISSING
from eventpregel.core.errors import LiveCallError
from eventpregel.replay.comparison import Comparison, failure_of
from eventpregel.replay.diffing import alike
from eventpregel.replay.recorder import ReplayRecorder
from eventpregel.runtime.control_flow import GraphInterrupt
from eventpregel.runtime.state.attempt import Attempt
from eventpregel.runtime.state.writes import Output


def judge(recorder: ReplayRecorder, attempt: Attempt, outcome: Output | BaseException) -> None:
    """Compare the outcome with the recording's, unless the attempt has diverged on the way."""
    comparison, check = recorder.comparison, recorder.check
    if isinstance(outcome, LiveCallError) and not comparison.found:
        comparison.refused(outcome)
    if comparison.found or recorder.ran_out:
        return
    if isinstance(outcome, GraphInterrupt):
        _paused(recorder)
    elif isinstance(outcome, BaseException):
        comparison.error(attempt, outcome)
    else:
        _finished(comparison, outcome)
    if comparison.found and isinstance(outcome, BaseException):
        return  # Ending early explains any call that it did not get to.
    for _, record, moment in recorder.missed_effects()[:1]:
        summary = f"it no longer calls {record.name}()"
        comparison.differ("effect", summary, record.args, moment=moment)
    for call in recorder.missed_subgraphs()[:1]:
        comparison.differ("graph", "it no longer calls a subgraph", moment=check.calls[call].moment)


def _finished(comparison: Comparison, output: Output) -> None:
    check = comparison.check
    if isinstance(check.body, ev.TaskWrote):
        if check.body.to_parent != output.to_parent:
            comparison.differ("route", "its Command is now for another graph")
        else:
            comparison.output(check.fields["writes"], check.fields["routes"], output)
    elif check.questions:
        comparison.differ("question", "it no longer asks", check.questions[0]["value"])
    elif not comparison.was_cut_short:
        comparison.differ("error", "it no longer fails", failure_of(check.fields["error"]))


def _paused(recorder: ReplayRecorder) -> None:
    """Questions inside a suspended effect are not asked again, since it is not called."""
    comparison, asked = recorder.comparison, recorder.questions.asked.values()
    expected = [
        recorder.tolerance.apply(question["value"])
        for question in recorder.check.questions
        if not is_inside(recorder.task, question["scope"], recorder.suspended)
    ]
    for question, _ in asked:
        value = recorder.tolerance.apply(question.value)
        match = next((i for i, other in enumerate(expected) if alike(other, value)), None)
        if match is not None:
            del expected[match]
        elif question.id not in recorder.task.questions and not comparison.was_cut_short:
            summary = "its question changed" if expected else "it now asks a question"
            comparison.differ("question", summary, expected[0] if expected else MISSING, value)
            return
    if expected and not any(each.aside for each in asked):
        comparison.differ("question", "it no longer asks", expected[0])
    elif not (comparison.was_cut_short or recorder.check.questions):
        comparison.differ("question", "it now pauses")
