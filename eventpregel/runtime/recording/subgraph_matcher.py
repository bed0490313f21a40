"""Which of its task's earlier subgraph calls a call repeats.

A subgraph call is its graph and its input, or its position if it is the node itself. Any other is a
new call. If that is about to repeat an effect of one that it displaced, `evidence` notices.
"""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from contextlib import suppress
from itertools import count, islice
from typing import Any, Final, NamedTuple

from eventpregel.core.calls.decision import Call
from eventpregel.core.calls.guesses import SUBGRAPH
from eventpregel.core.calls.matcher import CallMatcher
from eventpregel.core.commands import START
from eventpregel.core.errors import GraphChangedError, InvalidUpdateError
from eventpregel.core.projection import IMPORTED, Status, SubgraphRecord
from eventpregel.core.values.deltas import same
from eventpregel.core.values.digest import digest
from eventpregel.core.values.trees import Tree
from eventpregel.runtime.control_flow import NOT_THE_NODES_FAULT
from eventpregel.runtime.program import UNNAMED, Program
from eventpregel.runtime.recording.site import Site

_FROM_THE_LOG: Final = (
    "This is the logged error of an earlier attempt, from which the node had gone on. To call the"
    " subgraph again, fork the thread before the error."
)


class SubgraphCall(NamedTuple):
    program: Program
    graph: str  # its fingerprint
    scope: str
    given: Tree
    in_order: bool = True
    """False if it runs beside other calls, and so may have overtaken them."""
    by_position: bool = False
    """Whether its place says which call it is, as for a node that is a graph."""
    is_closure: bool = False
    """Whether the task built the graph, whose nodes may then read more than its input."""
    job: str = ""


class SubgraphMatcher:
    def __init__(self, site: Site, calls: CallMatcher, digest_today: Callable[[Tree], str]) -> None:
        self._site, self.task, self.writer, self._calls = site, site.task, site.writer, calls
        self._digest_today = digest_today
        self._earlier = (
            set(self.task.children) if site.attempt == 1 and site.writer.durable else set()
        )
        """The calls made by an earlier run, whose code may have been different."""
        self._displaced: list[str] = []
        self._numbers = map(str, count())
        self._by_input: dict[str, list[str]] = {}  # by digest, for the first `_indexed` calls
        self._indexed = 0
        children = self.task.children
        self._unfinished = [call for call, child in children.items() if child.values is None]
        self._has_unknown_inputs = any(map(self._has_unknown_input, children.values()))
        self._has_errors = any(child.error is not None for child in children.values())
        self._side_by_side: dict[tuple[str, str], dict[Hashable, list[Tree]]] = {}

    def claim(self, new: SubgraphCall) -> tuple[str, list[str]]:
        """The call's id and, if it is new, the unfinished calls in whose place it comes."""
        with self.writer.lock:
            may_repeat = self.writer.durable or self._site.program.nodes[self.task.node].retry
            if may_repeat and not new.in_order:
                self._check_distinct(new)
            children, unclaimed = self.task.children, self._calls.unclaimed.subgraphs()
            equal = self._with_input(unclaimed, new) if unclaimed else []
            fitting, displaced = self._of_its_graph(equal, new), []
            call = self._choose(fitting, new)
            if unclaimed and not fitting and (call := self._by_position(new)) is None:
                self._check_not_renamed(equal, new)
                unfinished = [each for each in self._unfinished if each in unclaimed]
                displaced = self._of_its_graph(unfinished, new)
                self._displaced += (c for c in displaced if not children[c].is_displaced)
            call = call or next(number for number in self._numbers if number not in children)
            self._calls.take(new.scope, call)
            return call, displaced

    def _choose(self, fitting: list[str], new: SubgraphCall) -> str | None:
        """The oldest, unless a call has failed, which has to go back to the job that made it."""
        if not self._has_errors:
            return next(iter(fitting), None)
        call = Call(SUBGRAPH, new.scope, new.given, f"{new.graph}/{digest(new.given)}", job=new.job)
        return self._calls.guesses.choose(call, fitting)

    def _with_input(self, unclaimed: Collection[str], new: SubgraphCall) -> list[str]:
        children, edits = self.task.children, self.writer.projection.edits
        first = children[oldest := next(iter(unclaimed))]
        is_alike = (first.scope, first.graph) == (new.scope, new.graph) and not self._has_errors
        if is_alike and same(first.input, new.given):  # The usual case needs no digests.
            equal = [oldest]
        else:
            for call in islice(children, self._indexed, None):
                self._by_input.setdefault(self._digest_today(children[call].input), []).append(call)
            self._indexed = len(children)
            equal = [
                call for call in self._by_input.get(digest(new.given), ()) if call in unclaimed
            ]
        if new.is_closure:  # Its result is in doubt after an edit.
            return [c for c in equal if children[c].values is None or children[c].edits == edits]
        return equal

    def _by_position(self, new: SubgraphCall) -> str | None:
        """Neither an import nor format 1, after a take-over, knows the input of a call."""
        if not (new.by_position or self._has_unknown_inputs):
            return None
        free = self._of_its_graph(self._calls.unclaimed.subgraphs(), new)
        if not free or not (new.in_order or len(free) == 1):
            return None
        is_unknown = self._has_unknown_input(self.task.children[free[0]])
        return free[0] if new.by_position or is_unknown else None

    def _has_unknown_input(self, child: SubgraphRecord) -> bool:
        return child.taken_over or IMPORTED in self._outline(child)

    def unused_answer(self) -> Exception | None:
        """An error, if a displaced call was answered and no edit explains the other input."""
        projection = self.writer.projection
        for call in self._displaced:
            child = self.task.children[call]
            is_left = child.is_displaced and call in self._calls.unclaimed.subgraphs()
            if is_left and child.edits == projection.edits and self._paused(call):
                tasks = projection.frames[child.ns].unfinished()
                if any(q.status == "answered" for task in tasks for q in task.questions.values()):
                    return GraphChangedError(
                        f"Node {self.task.node!r} now gives another input to the subgraph"
                        f" {self._outline(child)['name']!r}, so that started anew, and the answer"
                        " was not used. Pass it only the keys that it needs, and take whatever"
                        " varies from an @effect."
                    )
        return None

    def caught_error(self, call: str) -> BaseException | None:
        """What a subgraph call failed with, if the node went on from that and so must again."""
        is_spoiled = call in self._calls.spoiled
        self._calls.spoiled.discard(call)
        child = self.task.children.get(call)
        if child is None or child.error is None or is_spoiled or not self._could_catch(child):
            return None
        error = self._site.codec.decode_error(child.error)
        if isinstance(error, NOT_THE_NODES_FAULT):
            return None
        self._calls.served.add(call)
        with suppress(AttributeError):  # a frozen exception
            error.add_note(_FROM_THE_LOG)
        return error

    def _could_catch(self, child: SubgraphRecord) -> bool:
        """Whether the log would show that this call's error had failed the task."""
        return not (self._is_node or self._site.is_hosted or IMPORTED in self._outline(child))

    @property
    def _is_node(self) -> bool:
        return self._site.program.nodes[self.task.node].is_subgraph

    def _outline(self, child: SubgraphRecord) -> Mapping[str, Any]:
        return self.writer.projection.graphs[child.graph].outline

    def _of_its_graph(self, calls: Collection[str], new: SubgraphCall) -> list[str]:
        """Those made of this very graph, or else of what may be an earlier version of it."""
        children = self.task.children
        fitting = [call for call in calls if self._may_fit(call, new)]
        return [c for c in fitting if children[c].graph == new.graph] or fitting

    def _may_fit(self, call: str, new: SubgraphCall) -> bool:
        child, program = self.task.children[call], new.program
        outline = self._outline(child)
        if IMPORTED in outline:  # An import knows neither its name nor which tool called it.
            return child.scope == new.scope or len(self.task.children) == 1
        if child.scope != new.scope or outline["name"] != program.name:
            return child.scope == new.scope == "" and self._is_node
        if new.by_position or program.name != UNNAMED or self._paused(call):
            return True
        old, now = set(outline["nodes"]), program.nodes.keys()
        # Nothing checks a finished call against the graph, so a shared node is not enough.
        return self._shares_a_node(child, new) and (
            child.values is None or old <= now or old >= now
        )

    def _shares_a_node(self, child: SubgraphRecord, new: SubgraphCall) -> bool:
        nodes = new.program.nodes
        return any(node != START and node in nodes for node in self._outline(child)["nodes"])

    def _check_not_renamed(self, others: Sequence[str], new: SubgraphCall) -> None:
        """Changed code, in which a graph may be one that has run already, or may be another."""
        if not (others and new.in_order):
            return
        children, edits = self.task.children, self.writer.projection.edits
        alike = [
            call
            for call in others
            if call in self._earlier
            and (children[call].scope, children[call].edits) == (new.scope, edits)
            and self._shares_a_node(children[call], new)
        ]
        if (call := next(iter(alike), None)) is None:
            return
        if self._status(call) == "failed":  # To turn to another graph is then a usual cure.
            self._site.program.warn_or_raise(
                f"Node {self.task.node!r} now gives {new.program.name!r} the input of a like"
                " subgraph that failed. It counts as another graph, and runs with all its effects.",
                GraphChangedError,
            )
        else:
            outline = self._outline(children[call])
            raise GraphChangedError(
                f"Node {self.task.node!r} called the subgraph {outline['name']!r} with the nodes"
                f" {outline['nodes']}. It now gives that input to {new.program.name!r} with"
                f" {list(new.program.nodes)}. If that is the same graph, finish this thread"
                " with the old code. To run it anew, with its effects, first call"
                " update_state(config, {})."
            )

    def _check_distinct(self, new: SubgraphCall) -> None:
        """Two graphs that the log cannot tell apart could swap places in the next attempt."""
        sources = (node.source for node in new.program.nodes.values())
        code = tuple(getattr(source, "__code__", None) for source in sources)
        inputs = self._side_by_side.setdefault((new.scope, new.graph), {})
        others = (given for other in inputs if other != code for given in inputs[other])
        if any(same(given, new.given) for given in others):
            raise InvalidUpdateError(
                f"Node {self.task.node!r} calls two graphs of the same name and shape at once, with"
                " the same input. Tell them apart with compile(name=...)."
            )
        inputs.setdefault(code, []).append(new.given)

    def _paused(self, call: str) -> bool:
        return self._status(call) == "paused"

    def _status(self, call: str) -> Status:
        frame = self.writer.projection.frames.get(self.task.children[call].ns)
        return "done" if frame is None else frame.status
