"""The values of `UntrackedValue` keys: held by one run, and never copied or logged."""

from collections.abc import Sequence
from typing import Any

from eventpregel.core.barrier import Rejected, blame
from eventpregel.core.commands import MISSING, Command, Send
from eventpregel.core.projection import Task
from eventpregel.core.topology import Topology
from eventpregel.core.values.trees import Codec, Tree
from eventpregel.runtime.state.writes import Output


class UntrackedValues:
    def __init__(self) -> None:
        self.values: dict[str, Any] = {}
        self.pending: dict[str, Sequence[tuple[str, Any]]] = {}  # by task, until the barrier
        self.sent: dict[int, tuple[Tree, dict[str, Any]]] = {}  # by the identity of a Send's arg

    def __contains__(self, key: str) -> bool:
        return key in self.values

    def add(self, task: Task, output: Output) -> None:
        self.pending[task.id] = output.untracked
        for position, values in output.sent_untracked.items():
            arg = task.routes[position][2]
            self.sent[id(arg)] = (arg, values)

    def arg(self, tree: Tree, codec: Codec) -> Any:
        """A Send's argument, with the untracked keys that were kept out of the log."""
        arg, kept = codec.decode(tree), self.sent.get(id(tree))
        return arg | kept[1] if kept else arg

    def command(self, escape: Sequence[Any], codec: Codec) -> Command[Any]:
        """A subgraph's Command to its parent, as the parent's task is to return it."""
        task, writes, routes = escape
        update = [(key, codec.decode(tree)) for key, tree in writes]
        update += self.pending.get(task, ())
        goto = [Send(node, self.arg(arg[0], codec)) if arg else node for _, node, *arg in routes]
        is_dict = len(dict(update)) == len(update)
        return Command(update=dict(update) if is_dict else update, goto=goto)

    def merge(self, topology: Topology, authors: Sequence[Task]) -> list[str]:
        """Apply what these tasks wrote, and return the keys that changed."""
        written: dict[str, list[tuple[Task, Any]]] = {}
        for task in authors:
            for key, value in self.pending.pop(task.id, ()):
                written.setdefault(key, []).append((task, value))
        for key, writes in written.items():
            channel = topology.channels[key].from_checkpoint(self.values.get(key, MISSING))
            channel.key, tasks = key, [task for task, _ in writes]
            try:
                channel.update([value for _, value in writes])
            except Exception as error:
                raise Rejected(blame(error, key, tasks), [key], tasks) from None
            self.values[key] = channel.get()
        return list(written)
