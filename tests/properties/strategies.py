"""Drawing whole programs.

Plain edges and joins only lead to later nodes, and a jump goes back only while the state's clock is
below its fuel, so every program ends.
"""

from typing import NamedTuple

from hypothesis import assume, event
from hypothesis import strategies as st

from tests.properties import model
from tests.properties.model import Graph, Jump, Node, Program
from tests.properties.oracle import MAX_TASKS, TooLong, interpret


class Allowed(NamedTuple):
    """What a drawn program may do."""

    pauses: bool = True  # questions, breakpoints, and failures that end a run
    conflicts: bool = True
    plain: bool = True  # a state without reducers, for which the engine has fast paths
    portable: bool = False  # only what LangGraph is meant to do alike
    max_tasks: int = MAX_TASKS


def one_in(n):
    return st.sampled_from([False] * (n - 1) + [True])


def some(items, most, least=0, unique=True):
    if not items:
        return st.just(())
    return st.lists(st.sampled_from(items), min_size=least, max_size=most, unique=unique).map(tuple)


@st.composite
def jumps(draw, names, index):
    later = names[index + 1 :]
    sends = draw(some(later, 3, 1, unique=False)) if draw(st.booleans()) else ()
    return Jump(draw(some(later, 2)), draw(some(names[: index + 1], 1)), sends)


@st.composite
def nodes(draw, allowed, keys, names, index, depth, exits):
    acts = [act for act in model.ACTS if allowed.pauses or "ask" not in act]
    node = Node(
        names[index],
        writes=draw(some(("prompt", *keys), 4)),
        overwrites=draw(some([k for k in ("trail", *keys) if k in ("trail", "pile")], 1, 1))
        if draw(one_in(10))
        else (),
        acts=draw(some(acts, 3, unique=False)) if draw(st.booleans()) else (),
        edges=draw(some(names[index + 1 :], 2)),
        router=draw(jumps(names, index)) if draw(one_in(3)) else None,
        goto=draw(jumps(names, index)) if draw(one_in(4)) else None,
        escape=draw(some(exits, 1)) if exits is not None and draw(one_in(2)) else None,
        defer=draw(one_in(6)),
        retries=not allowed.pauses or draw(st.booleans()),
    )
    return node._replace(doomed=True, retries=True) if draw(one_in(12)) else node


@st.composite
def graphs(draw, allowed, keys, prefix="", depth=0, exits=None, memory=None):
    count = draw(st.integers(1, 3) if depth else st.integers(2, 5))
    # Shuffled, so that the order of writes is not the order in which nodes were added.
    names = [prefix + letter for letter in draw(st.permutations("abcde"[:count]))]
    drawn = [draw(nodes(allowed, keys, names, i, depth, exits)) for i in range(count)]
    entry = (names[0], *draw(some(names[1:], 1)))
    joins = ()
    if count > 2 and draw(st.booleans()):
        target = draw(st.integers(2, count - 1))
        joins = ((tuple(sorted(draw(some(names[:target], 3, 2)))), names[target]),)
    _connect(drawn, entry, joins)
    # Two in three root graphs get a subgraph, and one in three of those gets one of its own.
    if depth < 2 and memory is None and draw(one_in(3)) == bool(depth):
        index = draw(st.integers(0, count - 1))
        drawn[index] = draw(_with_subgraph(allowed, keys, drawn, index, depth))
    stops = some(names, 2) if allowed.pauses and memory is not False else st.just(())
    before, after = (draw(stops) if draw(one_in(4)) else () for _ in range(2))
    return Graph(tuple(drawn), entry, joins, before, after, memory)


def _targets(node):
    for jump in filter(None, (node.router, node.goto)):
        yield from (*jump.ahead, *jump.sends)
    yield from node.edges


def _connect(drawn, entry, joins):
    """Give each node that nothing leads to an edge from the one before it."""
    reached = {*entry, *(target for _, target in joins)}
    for index, node in enumerate(drawn):
        if node.name not in reached:
            previous = drawn[index - 1]
            drawn[index - 1] = previous._replace(edges=(*previous.edges, node.name))
        reached.update(_targets(node))


@st.composite
def _with_subgraph(draw, allowed, keys, drawn, index, depth):
    node = drawn[index]
    jumps = [jump for other in drawn for jump in (other.router, other.goto) if jump]
    may_overlap = depth or any(node.name in jump.sends for jump in jumps)
    memory = draw(st.sampled_from([None, None, False] + [True] * (not may_overlap)))
    exits = None if memory else [later.name for later in drawn[index + 1 :]]
    graph = draw(graphs(allowed, keys, f"{node.name}_", depth + 1, exits, memory))
    if draw(st.booleans()):
        return node._replace(graph=graph, wraps=True, doomed=False)
    wiring = {key: getattr(node, key) for key in ("edges", "router", "defer", "retries")}
    return Node(node.name, graph=graph, **wiring)


def _in_single_file(graph):
    """The graph with its forks taken out, so that it needs no reducer."""
    names, rewired = [node.name for node in graph.nodes], []
    for index, node in enumerate(graph.nodes):
        following, jump = tuple(names[index + 1 : index + 2]), node.router or node.goto
        jump = jump and jump._replace(ahead=following, sends=jump.sends[:1], alone=True)
        rewired.append(
            node._replace(
                edges=() if jump else following,
                router=node.router and jump,
                goto=None if node.router else jump,
                escape=None,
                overwrites=(),
                graph=node.graph and _in_single_file(node.graph),
            )
        )
    return graph._replace(nodes=tuple(rewired), entry=graph.entry[:1], joins=())


@st.composite
def inputs(draw, most_fuel, padding):
    given = {"fuel": draw(st.integers(0, most_fuel)), "chain": draw(st.integers(0, 99))}
    given |= {key: model.sample(n, exotic=False) for n, key in enumerate(padding[1:])}
    return given | {"clock": 0, "prompt": ["be brief " * 20]}


@st.composite
def programs(draw, **limits):
    allowed = Allowed(**limits)
    # LangGraph cannot save a subgraph's untracked value unless it is one that it could store.
    keys = [key for key in model.EXTRA_KEYS if key != "scratch" or not allowed.portable]
    plain = allowed.plain and draw(one_in(7))
    keys = ("last",) if plain else draw(some(keys, 6, 2))
    padding = model.PADDING if draw(one_in(6)) else ()
    graph = draw(graphs(allowed, keys + padding[:2]))
    graph = _in_single_file(graph) if plain else graph
    turns = [draw(inputs(4, padding))]
    if allowed.pauses and draw(one_in(4)):
        turns.append(draw(inputs(8, padding)))
    # A subgraph that keeps no log starts over when resumed, so it would never get past a low limit.
    forgetful = any(node.graph and node.graph.memory is False for node in graph.walk())
    hurried = allowed.pauses and not allowed.portable and not forgetful and draw(one_in(4))
    limit = 2 if hurried else 100
    program = Program(graph, keys + padding, tuple(turns), limit, not allowed.portable, plain)
    return _settled(program, allowed, keep_conflict=allowed.conflicts and draw(one_in(3)))


def _settled(program, allowed, keep_conflict):
    """Most programs would end early in a conflict of writes, so take the offending writes out."""
    while True:
        try:
            expected = interpret(program, allowed.max_tasks)
        except TooLong:
            assume(len(program.turns) > 1 or program.turns[0]["fuel"])
            first = program.turns[0]
            program = program._replace(turns=(first | {"fuel": first["fuel"] // 2},))
            continue
        if expected.conflict is None or keep_conflict:
            return program
        program = program._replace(graph=_without(program.graph, *expected.conflict.args))


def _without(graph, key, culprit):
    def mend(node):
        node = node._replace(graph=node.graph and _without(node.graph, key, culprit))
        # A subgraph's node answers for the Commands that come out of it.
        if node.name != culprit and not (node.escape is not None and node.name.startswith(culprit)):
            return node
        return node._replace(writes=tuple(k for k in node.writes if k != key), overwrites=())

    return graph._replace(nodes=tuple(map(mend, graph.nodes)))


def features(program, expected):
    """What the program really does when it runs, as opposed to what it merely contains."""
    facts = {
        "a conflict of writes": expected.conflict,
        "a breakpoint": expected.breakpoints,
        "no reducers": program.plain,
        "a wide state": model.PADDING[0] in program.keys,
        "two turns": len(program.turns) > 1,
        "the recursion limit": len(expected.barriers) > 4 > program.limit,
        "a subgraph in a subgraph": any(n.count("_") > 1 for n in +expected.tasks),
    }
    return expected.features | {name for name, holds in facts.items() if holds}


def expect(program):
    """The oracle's verdict. Also feeds `--hypothesis-show-statistics`."""
    expected = interpret(program)
    for feature in features(program, expected):
        event(feature)
    return expected
