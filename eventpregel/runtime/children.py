"""Which of its task's earlier subgraph calls a call repeats.

Like an effect, a call is known by its graph and its input, and one with another input is a new
call. But a subgraph that was paused or cut short has to go on, though its parent may have been
edited, so the call that comes in its place takes it over. The log notes that, for later attempts.
"""

from collections.abc import Hashable, Mapping, Sequence
from itertools import count
from typing import TYPE_CHECKING, Any, Final, NamedTuple

from eventpregel.core.commands import START
from eventpregel.core.deltas import same
from eventpregel.core.digest import digest
from eventpregel.core.errors import GraphChangedError, InvalidUpdateError
from eventpregel.core.projection import IMPORTED, Child, Status, Task
from eventpregel.core.trees import Tree
from eventpregel.runtime.claims import Claims
from eventpregel.runtime.flow import Flow, Sleep
from eventpregel.runtime.outputs import complain
from eventpregel.runtime.program import UNNAMED

if TYPE_CHECKING:
    from eventpregel.runtime.run import Run

_GRACE: Final = 50
"""Hundredths of a second. A paused call's own caller is served all the way, so it is soon there."""


class ChildCall(NamedTuple):
    run: "Run"
    scope: str
    given: Tree
    in_order: bool = True
    """False if it runs beside other calls, and so may have overtaken them."""
    by_position: bool = False
    """Whether its place says which call it is, as for a node that is a graph."""


class Children(Claims):
    def __init__(self, run: "Run", task: Task, attempt: int) -> None:
        super().__init__(run, task, attempt)
        self._taken_over: list[str] = []
        self.reclaimed: list[str] = []  # Each was taken over, and then its own caller came.
        self._earlier = set(task.children) if attempt == 1 and run.writer.durable else set()
        """The calls made by an earlier run, whose code may have been different."""
        self._passed: set[str] = set()  # A new call has come in the place of each.
        self._digests: dict[str, str] = {}
        self._side_by_side: dict[tuple[str, str], dict[Hashable, list[Tree]]] = {}

    def give_way(self, new: ChildCall) -> Flow[None]:
        """Let the code beside this call claim a paused one, before this takes it over."""
        for _ in range(0 if new.in_order else _GRACE):
            with self.writer.lock:
                children, taken = self.task.children, self._claims(new.scope)
                free = self._of_its_graph([call for call in children if call not in taken], new)
                waiting = [c for c in free if self._paused(c) and not children[c].taken_over]
                if not waiting or self._with_input(free, new.given) is not None:
                    return
            yield Sleep(0.01)

    def claim_child(self, new: ChildCall) -> tuple[str, bool]:
        """The call's id, and whether it takes over an earlier call that had another input."""
        with self.writer.lock:
            may_repeat = self.writer.durable or self.run.program.nodes[self.task.node].retry
            if may_repeat and not new.in_order:
                self._check_distinct(new)
            children, taken = self.task.children, set().union(*self._claimed.values())
            unclaimed = [call for call in children if call not in taken]
            free = self._of_its_graph(unclaimed, new)
            call = self._with_input(free, new.given)
            if call is None and not new.by_position:
                self._check_not_displaced(new)
            heir = self._in_place_of(free, new) if call is None and free else None
            if call is None and heir is None and unclaimed:
                self._check_not_renamed([call for call in unclaimed if call not in free], new)
            unused = (n for n in map(str, count()) if n not in children and n not in taken)
            call = call or heir or next(unused)
            self._claims(new.scope).add(call)
            if heir is not None:
                self._taken_over.append(heir)
            return call, heir is not None

    def could_catch(self, child: Child) -> bool:
        """Whether the log would show that this call's error had failed the task."""
        is_hosted = self.run.session.host is not None
        return not (self._is_node or is_hosted or IMPORTED in self._outline(child))

    @property
    def _is_node(self) -> bool:
        return self.run.program.nodes[self.task.node].is_subgraph

    def _outline(self, child: Child) -> Mapping[str, Any]:
        return self.writer.thread.graphs[child.graph].outline

    def _of_its_graph(self, calls: Sequence[str], new: ChildCall) -> list[str]:
        """Those made of this very graph, or else of what may be an earlier version of it."""
        children = self.task.children
        fitting = [call for call in calls if self._may_fit(call, new)]
        return [c for c in fitting if children[c].graph == new.run.declaration.graph] or fitting

    def _may_fit(self, call: str, new: ChildCall) -> bool:
        child, program = self.task.children[call], new.run.program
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

    def _shares_a_node(self, child: Child, new: ChildCall) -> bool:
        nodes = new.run.program.nodes
        return any(node != START and node in nodes for node in self._outline(child)["nodes"])

    def _check_not_renamed(self, others: Sequence[str], new: ChildCall) -> None:
        """Changed code, in which a graph may be one that has run already, or may be another."""
        if not new.in_order or self._has_new_answers():
            return
        children, edits = self.task.children, self.writer.thread.edits
        alike = [
            call
            for call in others
            if call in self._earlier
            and (children[call].scope, children[call].edits) == (new.scope, edits)
            and self._shares_a_node(children[call], new)
        ]
        if (call := self._with_input(alike, new.given)) is None:
            return
        if self._status(call) == "failed":  # To turn to another graph is then a usual cure.
            complain(
                self.run.program,
                f"Node {self.task.node!r} now gives {new.run.program.name!r} the input of a like"
                " subgraph that failed. It counts as another graph, and runs with all its effects.",
                GraphChangedError,
            )
        else:
            outline = self._outline(children[call])
            raise GraphChangedError(
                f"Node {self.task.node!r} called the subgraph {outline['name']!r} with the nodes"
                f" {outline['nodes']}. It now gives that input to {new.run.program.name!r} with"
                f" {list(new.run.program.nodes)}. If that is the same graph, finish this thread"
                " with the old code. To run it anew, with its effects, first call"
                " update_state(config, {})."
            )

    def _with_input(self, calls: Sequence[str], given: Tree) -> str | None:
        children = self.task.children
        call = next((call for call in calls if same(children[call].input, given)), None)
        if call is None and calls:
            wanted = digest(given)
            call = next((call for call in calls if self._input_digest(call) == wanted), None)
        return call

    def _input_digest(self, call: str) -> str:
        if call not in self._digests:
            self._digests[call] = self.digest_today(self.task.children[call].input)
        return self._digests[call]

    def _in_place_of(self, free: list[str], new: ChildCall) -> str | None:
        """The call that `new` goes on with, although none had its input."""
        children, is_expected = self.task.children, self._has_new_answers()
        free = [call for call in free if not (call in self._passed or children[call].is_reclaimed)]
        if is_expected:
            free = [call for call in free if self._paused(call)]  # The rest had the old answers.
        if not free or not (new.in_order or len(free) == 1):
            return None
        first, child = free[0], children[free[0]]
        is_imported = IMPORTED in self._outline(child)
        if child.taken_over or ((new.by_position or is_imported) and new.in_order):
            return first
        status = self._status(first)
        goes_on = status == "paused" or (new.in_order and status in ("running", "cancelled"))
        if not (is_expected or new.by_position) and (goes_on or new.in_order):
            self._warn(new, goes_on)
        if new.in_order and not goes_on:
            self._passed.add(first)
        return first if goes_on else None

    def _warn(self, new: ChildCall, goes_on: bool) -> None:
        outcome = "goes on with the input that it had" if goes_on else "runs anew, with its effects"
        complain(
            self.run.program,
            f"Node {self.task.node!r} now calls the subgraph {new.run.program.name!r} with another"
            f" input than before, so it {outcome}. If that is not meant, pass it only the keys that"
            " it needs, and take whatever varies from an @effect.",
        )

    def _check_not_displaced(self, new: ChildCall) -> None:
        own = self._with_input(self._of_its_graph(self._taken_over, new), new.given)
        if own is not None:
            self.reclaimed.append(own)
            raise InvalidUpdateError(
                f"In node {self.task.node!r}, an unfinished call of the subgraph"
                f" {new.run.program.name!r} went on in the place of a new call that came before it."
                " Invoke the thread with None, and each will be a call of its own."
            )

    def _check_distinct(self, new: ChildCall) -> None:
        """Two graphs that the log cannot tell apart could swap places in the next attempt."""
        sources = (node.source for node in new.run.program.nodes.values())
        code = tuple(getattr(source, "__code__", None) for source in sources)
        inputs = self._side_by_side.setdefault((new.scope, new.run.declaration.graph), {})
        others = (given for other in inputs if other != code for given in inputs[other])
        if any(same(given, new.given) for given in others):
            raise InvalidUpdateError(
                f"Node {self.task.node!r} calls two graphs of the same name and shape at once, with"
                " the same input. Tell them apart with compile(name=...)."
            )
        inputs.setdefault(code, []).append(new.given)

    def _has_new_answers(self) -> bool:
        """Whether a retry has thrown away a result from which an input may have been made."""
        return any(
            record.fresh_on_retry and (record.starts > 1 or record.status == "forgotten")
            for record in self.task.effects.values()
        )

    def _paused(self, call: str) -> bool:
        return self._status(call) == "paused"

    def _status(self, call: str) -> Status:
        frame = self.writer.thread.frames.get(self.task.children[call].ns)
        return "done" if frame is None else frame.status
