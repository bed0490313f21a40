"""What a migration is asked to do, and which of that applies in which graph."""

from collections.abc import Callable, Collection, Mapping
from functools import cached_property
from typing import Any, TypeAlias

import attrs

from eventpregel.core.commands import END, START
from eventpregel.core.errors import did_you_mean
from eventpregel.core.joins import is_join, join_name, parse_join
from eventpregel.core.renaming import Names, Renames
from eventpregel.core.values.digest import digest
from eventpregel.graph.subgraphs import family, programs_in
from eventpregel.runtime.program import Program
from eventpregel.runtime.state.writes import encode

Transform: TypeAlias = Callable[[dict[str, Any]], Mapping[str, Any] | None]


@attrs.frozen(slots=False)
class Migration:
    """A migration to `program`. With nothing else given, it changes nothing."""

    program: Program
    nodes: Names = attrs.Factory(dict)
    keys: Names = attrs.Factory(dict)
    effects: Names = attrs.Factory(dict)
    values: Mapping[str, Any] = attrs.Factory(dict)
    drop: Collection[str] = ()
    transform: Transform | None = None
    given_name: str | None = None

    @cached_property
    def name(self) -> str:
        """By default it comes from what is asked for, so that the same command is known again."""
        values = {k: encode(self.program.codec, v, k, None) for k, v in self.values.items()}
        parts = [dict(self.nodes), dict(self.keys), dict(self.effects), values, sorted(self.drop)]
        return self.given_name or digest(parts)[:12]

    @cached_property
    def family(self) -> list[Program]:
        return family(self.program)

    @cached_property
    def subgraphs(self) -> dict[tuple[Program, str], list[Program]]:
        """By graph and node. Finding them reads the node's code, so it is done once."""
        return {(p, name): programs_in(node) for p in self.family for name, node in p.nodes.items()}

    @property
    def changes_values(self) -> bool:
        """Whether it would be wrong to apply it twice, or to a thread that new code began."""
        is_reset = not self.program.writable.isdisjoint(self.drop)
        return bool(self.values or self.transform or is_reset)

    def nodes_in(self, program: Program | None) -> dict[str, str]:
        return _fitting(self.nodes, program.nodes if program else None)

    def keys_in(self, program: Program | None) -> dict[str, str]:
        return _fitting(self.keys, program.writable if program else None)

    def name_of(self, outline: Mapping[str, Any]) -> str:
        """What a graph is called today. An entrypoint has the name of its one node."""
        name: str = outline["name"]
        return self.nodes.get(name, name) if outline["nodes"] == [name] else name

    def renames(self, outline: Mapping[str, Any], program: Program | None) -> Renames:
        """Those that take a graph with this outline towards `program`, if that is known."""
        nodes = {o: n for o, n in self.nodes_in(program).items() if o in outline["nodes"]}
        keys = self.keys_in(program)
        for channel in filter(is_join, outline["channels"]):
            sources, target = parse_join(channel)
            now = join_name(sorted({nodes.get(s, s) for s in sources}), nodes.get(target, target))
            keys |= {} if now == channel else {channel: now}
        return Renames({"nodes": nodes, "keys": keys})

    def validate(self, is_hidden: Callable[[str, str], bool]) -> None:
        """`is_hidden` says if a node or key is in a subgraph that no node can be seen to call."""
        for what, names in ("node", self.nodes), ("key", self.keys), ("effect", self.effects):
            _check_names(what, names)
        nodes: list[Collection[str]] = [program.nodes for program in self.family]
        keys: list[Collection[str]] = [program.writable for program in self.family]
        for what, names, graphs in ("node", self.nodes, nodes), ("key", self.keys, keys):
            for old, new in names.items():
                if any(_fitting({old: new}, each) for each in graphs) or is_hidden(what, old):
                    continue
                if any(new in each for each in graphs):
                    raise ValueError(
                        f"Cannot rename the {what} {old!r}, which the graph still has. Give the"
                        " new graph, in which only the new name is left."
                    )
                hint = did_you_mean(new, set().union(*graphs) - {START})
                raise ValueError(f"The graph has no {what} {new!r} to rename {old!r} to. {hint}")
        for key in self.values.keys() - (known := set().union(*keys)):
            raise ValueError(f"The graph has no key {key!r} to set. {did_you_mean(key, known)}")
        for key in self.drop:
            if key in self.keys or key in self.values:
                raise ValueError(f"The key {key!r} is both dropped and renamed or set. Choose one.")
        if self.transform is not None and not self.given_name:
            raise ValueError(
                "A migration with a transform needs a name, such as name='amounts in cents'. No"
                " thread gets the same name twice, which makes it safe to run again."
            )


def _fitting(names: Names, today: Collection[str] | None) -> dict[str, str]:
    """A rename applies in each graph that has the new name and lacks the old one."""
    return {o: n for o, n in names.items() if today is None or (n in today and o not in today)}


def _check_names(what: str, names: Names) -> None:
    for old, new in names.items():
        if not all(type(name) is str and name not in ("", START, END) for name in (old, new)):
            raise ValueError(f"Cannot rename the {what} {old!r} to {new!r}. Give two names.")
        if new in names:
            raise ValueError(
                f"The {what} {new!r} is both an old name and a new one, so a second run could not"
                " tell which it is. Go through a name that is free, in two deployments."
            )
    if what == "key" and len(set(names.values())) < len(names):
        raise ValueError("Two keys are renamed to the same one. Merge them with a transform.")
