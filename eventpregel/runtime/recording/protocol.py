"""The protocol through which effects, questions and tools reach the log.

Each attempt has one recorder. A live run's writes the log (`CallRecorder`), a replay's only reads
it (`ReplayRecorder`), and a Ray worker's forwards to the driver's (`RemoteRecorder`).
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple, NoReturn, Protocol

from eventpregel.core.calls.decision import Call
from eventpregel.core.events import Outcome
from eventpregel.core.projection import Task
from eventpregel.core.values.trees import Codec, Tree
from eventpregel.log.writer import Writer
from eventpregel.runtime.drivers.flows import Flow
from eventpregel.runtime.recording.activity import Activity


class RecordedResult(NamedTuple):
    """An outcome that needs no call."""

    outcome: Outcome
    value: Tree
    tries: int = 1


class StartedCall(NamedTuple):
    """A call that is logged as started, and is now to be made."""

    call: Call
    idempotency_key: str
    began: float
    is_isolated: bool = False  # an experiment runs it only for the graph inside


class CallOutcome(NamedTuple):
    """How a call ended. The value is its result, or its error."""

    outcome: Outcome
    value: Tree = None
    failed: bool = False  # the result reports a failure, as an HTTP 500 does
    changed: Sequence[str] = ()  # the traits of its receiver that it changed


class Position(NamedTuple):
    """Where in the task a call comes from. Only the process that makes it can tell."""

    strand: int  # see `Activity.strand`
    in_order: bool  # from its scope's own code, so that no other call can have overtaken it
    job: str = ""  # see `Call.job`


class Answer(NamedTuple):
    value: Tree
    branch: str = ""  # its seed, if that is not the branch on which the asking call began


class Recorder(Protocol):
    writer: Writer
    codec: Codec
    task: Task
    activity: Activity
    is_replay: bool

    def claim(self, call: Call) -> Call:
        """The call with its id, which is the same in every attempt."""

    def release(self, call: Call) -> None:
        """The next equal call is this one again, not one more."""

    def cancel(self, call: Call) -> None:
        """The call was cancelled midway, so nobody knows its outcome."""

    def begin(self, call: Call, position: Position) -> Flow[RecordedResult | StartedCall]:
        """Serve a claimed call, log that it starts, or pause the task to ask about it."""

    def end(self, started: StartedCall, ending: CallOutcome) -> Flow[None]: ...

    def retry(self, scope: str, causes: Collection[str]) -> None:
        """Part of this attempt has failed by the errors of these calls, and will run again."""

    def enter(self, scope: str) -> None:
        """A scope's code starts from the top."""

    def count(self, scope: str, what: str) -> int:
        """How many times `what` has come up in `scope` before."""

    def ask(self, scope: str, value: Tree, schema: Tree, *, bind: bool, aside: bool) -> Answer:
        """The answer to a question, or `Paused` if it has none yet."""

    def refuse_answer(self, scope: str, value: Tree, error: Exception, *, aside: bool) -> NoReturn:
        """The answer that `ask` just gave is invalid: open its question again, and say why."""

    def stood_until(self, call: Call, undone: list[str]) -> bool:
        """Whether no other scope of the task replaced those writes to the store before `call`."""

    def awaits_claims(self) -> bool:
        """Whether the attempt has paused over a record that other code of its own may yet claim."""

    def may_cache(self, *, is_first_attempt: bool) -> bool:
        """Whether other threads may be given what this attempt computes."""
