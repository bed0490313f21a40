"""What happens to a call: it is served from the log, it is made, or a person is asked.

`decide` is the whole rule, for live runs, Ray, replays and forks. It is pure: `evidence` finds
the logged calls that bear on this one, and a recorder carries the decision out. The numbers in the
comments are the rows of the table in docs/effects.md.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Final, Literal, NamedTuple, TypeAlias

import attrs

from eventpregel.core import structs
from eventpregel.core.events import EMPTY
from eventpregel.core.projection import EffectRecord
from eventpregel.core.values.trees import Tree

Kind: TypeAlias = Literal["read_only", "ordinary", "at_most_once"]

Relation: TypeAlias = Literal["lookalike", "edited", "drifted"]
"""A rival has the same arguments; other arguments, after an edit; or other ones, with no edit."""

Path: TypeAlias = Sequence[str | int]

HANDLER: Final = "handler"
"""The scope of a node's error handler. The node's own is "", and an effect's is its call's id."""

AFTER: Final = "after"
HEADERS: Final = "headers"
"""Two hints that must agree in a live run: a task's earlier writes to an item of the store, and
the headers that say whom a request is for."""

CREDENTIALS: Final = "credentials"
TOOL_CALL: Final = "tool_call"
"""Two hints that may change without making it another call: keys rotate, and ids are made up."""

MODULE: Final = "module"
"""The hint that says where a function with a default name was defined."""


@structs.frozen
class Call:
    """One call of an effect. `id` is empty until a recorder has claimed it."""

    name: str
    scope: str
    args: Tree
    digest: str
    kind: Kind = "ordinary"
    key: str | None = None
    fresh_on_retry: bool = False
    traits: Mapping[str, str] = EMPTY
    """Digests of what else says which call it is, such as its receiver's public attributes."""
    hints: Mapping[str, str] = EMPTY
    """Digests of what only chooses among equal calls, such as its receiver's private attributes."""
    is_closure: bool = False  # defined inside the task, so it may read state that it is not passed
    is_racing: bool = False  # beside other calls, so its turn says nothing of which one it is
    job: str = ""
    """Names the coroutine, pool job or thread that makes it, alike in each attempt.

    Once it is claimed, this also names its turn among that job's equal calls.
    """
    may_swap: bool = False  # with the writes of its AFTER hint, since it runs beside them
    receiver: Tree = None  # for a person who is asked about the call
    secrets: Sequence[str] = attrs.field(default=(), repr=False)  # to keep out of stored errors
    implied: Collection[str] = ()  # arguments that format 1 did not log, such as defaults
    incidental: Collection[str] = ()  # arguments that a replay does not compare
    varies: Sequence[Path] = ()  # what differs on every attempt, as a person has accepted
    id: str = ""


class Rival(NamedTuple):
    """An earlier call that a new one may be about to repeat."""

    record: EffectRecord
    relation: Relation


class Evidence(NamedTuple):
    """What the log holds that bears on a call."""

    record: EffectRecord | None = None  # of the same call, in this task
    is_spoiled: bool = False  # a retry inside this attempt has dropped that record's outcome
    failed_try: EffectRecord | None = None  # the same call, which this attempt has just seen fail
    rival: Rival | None = None
    left: EffectRecord | None = None  # the same call, in a history that was left
    reusable: EffectRecord | None = None  # the same call, by an ancestor after the cut
    is_experiment: bool = False
    is_allowed: bool = False  # a person let this experiment make it, and it paused midway
    runs_graph: bool = False


class Serve(NamedTuple):
    record: EffectRecord


class Make(NamedTuple):
    repeats: EffectRecord | None = None  # the earlier try, whose idempotency key it keeps


class Enter(NamedTuple):
    """Run an experiment's call for the graph inside it, whose calls are decided one by one."""


class Ask(NamedTuple):
    reason: str
    earlier: EffectRecord | None = None


_RIVALRIES: Final = {
    "lookalike": "it was made with these arguments, but perhaps for something else",
    "edited": "it was made with other arguments",
    "drifted": "it was made with other arguments",
}


def decide(call: Call, seen: Evidence) -> Serve | Make | Enter | Ask:
    """The first row that fits decides. To a replay, anything but `Serve` is a divergence (3)."""
    record, rival = seen.record, seen.rival
    if record is not None and record.settled and not seen.is_spoiled:  # 1, 2
        return Serve(record)
    if seen.is_experiment and seen.runs_graph:
        return Enter()
    if seen.reusable is not None:  # 4
        return Serve(seen.reusable)
    if call.kind == "read_only":
        return Make(record)
    if seen.is_experiment and not seen.is_allowed:  # 5
        return Ask("this thread is an experiment, and the call could change the world", record)
    if (tried := record or seen.failed_try) is not None:  # 6
        if tried.status == "unstorable":
            return Ask("it returned, but its result could not be stored", tried)
        if tried.status == "abandoned":
            return Ask("it was cancelled midway, and the node went on to another call", tried)
        if call.kind == "ordinary" or tried.status == "suspended":
            return Make(tried)
        if tried.status == "started":
            return Ask("its outcome is unknown", tried)
        return Ask("it raised an error, and may have taken effect all the same", tried)
    if rival is not None and (rival.relation != "edited" or call.kind == "at_most_once"):  # 7 to 9
        return Ask(_RIVALRIES[rival.relation], rival.record)
    if seen.left is not None and call.kind == "at_most_once":  # 10
        return Ask("it was made before a rewind, a fork or a new input", seen.left)
    return Make()  # 11
