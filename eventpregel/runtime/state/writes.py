"""From what user code returns to the writes and routes that are logged."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any
from weakref import ref

from eventpregel.codec.codec import is_own_tree
from eventpregel.core.channels import LastValue
from eventpregel.core.commands import END, MISSING, START, Command, Overwrite, Send
from eventpregel.core.errors import (
    InvalidUpdateError,
    UnstorableValueError,
    did_you_mean,
)
from eventpregel.core.events import Route, Write
from eventpregel.core.ids import minter, new_seed
from eventpregel.core.values.trees import Codec, Encoded, Tree
from eventpregel.runtime.foreign import native, natives
from eventpregel.runtime.program import Items, LoggedWrites, Node, Program
from eventpregel.runtime.state.passing import arrives_unchanged, as_value


def encode(codec: Codec, value: Any, key: str, node: str | None) -> Tree:
    try:
        return codec.encode(value)
    except UnstorableValueError as error:
        error.key, error.node = key, node or None
        raise


class Output:
    """Gathers one author's writes and routes, encoded."""

    parent: Program | None = None
    _mint: Callable[[], str] | None = None

    def __init__(
        self, program: Program, codec: Codec, author: str, seed: str, task: str | None
    ) -> None:
        """`task` is None for an input, whose messages get their ids from the START task."""
        self.program, self.codec, self.author = program, codec, author
        self.seed, self.task, self.to_parent = seed, task, False
        self.writes: list[Write] = []
        self.routes: list[Route] = []
        self.untracked: list[tuple[str, Any]] = []
        self.sent_untracked: dict[int, dict[str, Any]] = {}  # by the Send's position

    @property
    def who(self) -> str:
        return f"Node {self.author!r}" if self.author not in ("", START) else "The caller"

    def take(self, node: Node | None, result: Any) -> None:
        """Add all that a node's return value asks for."""
        if node is not None and node.translate is not None and not _is_logged(result):
            self.write(node.translate(result))
        elif type(result) is dict:
            items = self.program.updates(result) if self.program.shown.bare else result.items()
            self.write(items, None, node is not None and node.is_subgraph)
        elif isinstance(result := natives(result), Send):
            self.go("command", result)
        elif isinstance(result, list | tuple) and any(isinstance(r, Command) for r in result):
            self._take_all(result)
        else:
            self._take_all([result])

    def _take_all(self, results: Sequence[Any]) -> None:
        leaving = [r for r in results if isinstance(r, Command) and r.graph is not None]
        for result in leaving or results:
            if not isinstance(result, Command):
                self.write(self._items(result))
            elif result.resume is not MISSING and result.resume is not None:
                raise InvalidUpdateError(
                    f"{self.who} returned Command(resume=...), which is only an input to a run."
                )
            elif leaving:
                self._leave(result)
            else:
                self.command(result)

    def _items(self, update: Any) -> Items:
        if type(update) is LoggedWrites:
            return update
        try:
            return () if update is None else self.program.updates(update)
        except InvalidUpdateError as error:
            raise InvalidUpdateError(f"{self.who} gave {error}") from None

    def command(self, command: Command[Any]) -> None:
        self.write(self._items(command.update))
        self.go("command", command.goto)

    def _leave(self, command: Command[Any]) -> None:
        """The parent graph checks these writes and routes, when its task returns them."""
        if command.graph != Command.PARENT:
            raise InvalidUpdateError(
                f"{self.who} returned a Command for graph {command.graph!r}."
                " Use Command.PARENT, or leave `graph` out."
            )
        self.to_parent = True
        for key, value in self._items(command.update):
            if key in self._untracked_keys():
                self.untracked.append((key, value))
            else:
                self.writes.append((key, encode(self.codec, native(value), key, self.author)))
        for target in _as_list(natives(command.goto)):
            self._route("command", target)

    def _untracked_keys(self) -> frozenset[str]:
        ours = self.program.topology.untracked
        return ours | self.parent.topology.untracked if self.to_parent and self.parent else ours

    def write(
        self, items: Items, keys: Collection[str] | None = None, quietly: bool = False
    ) -> None:
        program = self.program
        topology, keys = program.topology, program.writable if keys is None else keys
        for key, value in items:
            if type(key) is not str and isinstance(key, str):  # such as a `StrEnum`
                key = str.__str__(key)
            if key not in keys:
                if not quietly and key not in program.ignored_keys:
                    problem = f"{self.who} wrote {key!r}, which is not a key that it can write."
                    program.warn_or_raise(f"{problem} {did_you_mean(key, keys)}")
            elif key in topology.untracked:
                self.untracked.append((key, as_value(value)))
            elif type(value) is Encoded and self._can_take(key, value):
                self.writes.append((key, value.tree))
            elif is_own_tree(value) and key not in topology.tree_reducers:
                self.writes.append((key, value))
            else:
                if type(value) is not list or key in topology.tree_reducers:
                    value = self._prepare(key, as_value(value))
                self.writes.append((key, encode(self.codec, value, key, self.author)))

    def _can_take(self, key: str, passed: Encoded) -> bool:
        reducer = None if self.task is None else self.program.topology.tree_reducers.get(key)
        prepare = partial(reducer.prepare, mint=new_seed) if reducer else list
        where = ref(self.program), key, bool(reducer)  # The cache may outlive the graph.
        return arrives_unchanged(passed, self.codec, where, prepare)

    def _prepare(self, key: str, value: Any) -> Any:
        topology, value = self.program.topology, native(value)
        if type(value) is dict and len(value) == 1 and "__overwrite__" in value:
            value = Overwrite(value["__overwrite__"])
        elif type(value) is dict and len(value) == 2 and _is_overwrite(value):
            value = Overwrite(value["value"])
        if type(value) is Overwrite:
            plain = self._prepare(key, value.value)
            return plain if type(topology.channels[key]) is LastValue else Overwrite(plain)
        if self.task is not None and key in topology.tree_reducers:
            self._mint = self._mint or minter(f"{self.seed}/{self.task}")
            return topology.tree_reducers[key].prepare(value, self._mint)
        return value

    def follow_edges(self, node: Node) -> None:
        for target in node.edges:
            self.routes.append(("edge", target))
        for join in node.joins:
            self.writes.append((join, node.name))

    def go(self, via: str, choice: Any, targets: Mapping[Any, str] | None = None) -> None:
        """Add the routes of a `goto`, or of a router's choice."""
        for target in (choice,) if type(choice) is str else _as_list(natives(choice)):
            if targets is not None and not isinstance(target, Send):
                if target not in targets:
                    raise KeyError(
                        f"The router of {self.author!r} chose {target!r}, which is not in its"
                        f" path map. {did_you_mean(target, map(str, targets))}"
                    )
                target = targets[target]
            if type(target) is str and target in self.program.nodes and target != START:
                self.routes.append((via, target))
            elif target != END:
                self._check_target(via, target)
                self._route(via, target)

    def _check_target(self, via: str, target: Any) -> None:
        name = target.node if isinstance(target, Send) else target
        nodes = self.program.nodes
        if isinstance(name, str) and name in nodes and name != START:
            return
        who = f"The router of {self.author!r}" if via == "router" else self.who
        if target is None or target == START:
            raise ValueError(f"{who} chose {target!r}. Choose a node, END, or a list of those.")
        raise InvalidUpdateError(
            f"{who} routed to {name!r}, which is not a node."
            f" {did_you_mean(name, (node for node in nodes if node != START))}"
        )

    def _route(self, via: str, target: Any) -> None:
        if not isinstance(target, Send):
            self.routes.append((via, str.__str__(target)))
            return
        arg, untracked = target.arg, self._untracked_keys()
        if untracked and type(arg) is dict and not untracked.isdisjoint(arg):
            self.sent_untracked[len(self.routes)] = {k: v for k, v in arg.items() if k in untracked}
            arg = {key: value for key, value in arg.items() if key not in untracked}
        tree = encode(self.codec, arg, f"Send({target.node!r})", self.author)
        self.routes.append((via, str.__str__(target.node), tree))


def _is_logged(result: Any) -> bool:
    return type(result) is Command and type(result.update) is LoggedWrites


def _is_overwrite(value: dict[Any, Any]) -> bool:
    """An Overwrite as it comes through JSON."""
    return (
        "value" in value and isinstance(kind := value.get("type"), str) and kind == "__overwrite__"
    )


def _as_list(choice: Any) -> Sequence[Any]:
    return choice if isinstance(choice, list | tuple) else (choice,)
