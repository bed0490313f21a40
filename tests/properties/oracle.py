"""What a program must compute: a bulk-synchronous interpreter with no log and no concurrency.

It imports nothing from the engine. It never pauses or fails: questions are answered on the spot.
"""

from collections import Counter
from copy import deepcopy
from dataclasses import dataclass, field

from tests.properties import model
from tests.properties.model import Outcome, Push, Replace

MAX_TASKS = 24


def merge_messages(old, new):
    [message] = new
    if message["id"] is not None and any(known["id"] == message["id"] for known in old):
        return [message if known["id"] == message["id"] else known for known in old]
    return old + new


REDUCERS = {
    "messages": (list, merge_messages),
    "trail": (list, lambda old, new: old + new),
    "text": (str, lambda old, new: old + new),
    "chain": (int, model.chain),
    "clock": (int, model.highest),
    "pile": (list, model.pile),
    "table": (dict, model.table),
}
ONE_WRITE = ("last", "prompt", *model.PADDING)
FLEETING = ("topic", "flash", "any")


class Conflict(Exception):
    """Two tasks of one step wrote a key that takes one write. Its args are the key and a node."""


class TooLong(Exception):
    pass


@dataclass
class Expected:
    barriers: list = field(default_factory=list)  # the root's state after each step
    tasks: Counter = field(default_factory=Counter)  # by node, in graphs that keep a log
    effects: Counter = field(default_factory=Counter)  # by name and token, those that return
    questions: Counter = field(default_factory=Counter)
    breakpoints: int = 0
    conflict: Conflict | None = None
    features: set = field(default_factory=set)

    @property
    def ending(self):
        return self.barriers[-1], self.conflict is not None


def interpret(program, max_tasks=MAX_TASKS):
    oracle = Oracle(program, max_tasks)
    memory = oracle.blank(program.graph)
    try:
        for given in program.turns:
            oracle.run(program.graph, memory, given)
    except Conflict as conflict:
        oracle.expected.conflict = conflict
    return oracle.expected


def apply(values, updates, plain):
    """The values after the (node, update) pairs, taken in order."""
    values = {key: value for key, value in values.items() if key not in FLEETING}
    for key in {key: None for _, update in updates for key in update if key != "scratch"}:
        writers = [node for node, update in updates if key in update]
        writes = deepcopy([update[key] for _, update in updates if key in update])
        replacing = [n for n, w in zip(writers, writes, strict=True) if isinstance(w, Replace)]
        if len(replacing) > 1 or (key in ONE_WRITE and len(writes) > 1):
            raise Conflict(key, (replacing or writers)[-1])
        values[key] = writes[-1] if plain else _merge(key, deepcopy(values.get(key)), writes)
    return values


def _merge(key, old, writes):
    for write in writes:
        if isinstance(write, Replace):
            return write.value
    if key in REDUCERS:
        for write in writes:
            old = REDUCERS[key][1](old, write)
        return old
    if key in ("topic", "archive"):
        items = [item for w in writes for item in (w if isinstance(w, list) else [w])]
        return items if key == "topic" else (old or []) + items
    if key == "mean":
        return (old or []) + writes
    return writes[-1]


def shown(values):
    state = dict(values)
    if "mean" in state:
        state["mean"] = sum(state["mean"]) / len(state["mean"])
    return state


class Oracle:
    def __init__(self, program, max_tasks):
        self.program, self.budget = program, max_tasks
        self.expected = Expected()
        self.note = self.expected.features.add
        self.memories = {}

    def blank(self, graph):
        keys = () if self.program.plain else (*model.CORE_KEYS, *self.program.keys)
        values = {key: REDUCERS[key][0]() for key in keys if key in REDUCERS}
        return {"values": values, "arrived": {join: set() for join in graph.joins}}

    def run(self, graph, memory, given):
        """One turn. Returns the final state, or a node's Outcome for the parent graph."""
        nodes = {node.name: node for node in graph.nodes}
        self.barrier(graph, memory, [("input", given)])
        due, pushes, opened, ran = set(graph.entry), [], set(), []
        history = set()
        while True:
            ready = {name for name in due if not nodes[name].defer}
            pulls = ready if ready or pushes else set(due)
            if due - pulls:
                self.note("a deferred node waits")
            if due and pushes and not ready:
                self.note("a deferred node waits for Sends alone")
            if pulls & history:
                self.note("a node runs again")
            history |= pulls
            due -= pulls
            state = shown(memory["values"])
            tasks = [(name, state) for name in sorted(pulls)] + pushes
            stops = set(ran) & set(graph.after) or {name for name, _ in tasks} & set(graph.before)
            self.expected.breakpoints += bool(stops)
            if not tasks:
                return state

            outcomes = [self.task(graph, nodes[name], seen, memory) for name, seen in tasks]
            for outcome in outcomes:
                if outcome.to_parent:
                    self.note("a Command goes to the parent")
                    if len(outcomes) > 1:
                        self.note("a Command goes to the parent beside other tasks")
                    return outcome._replace(to_parent=False)
            names = [name for name, _ in tasks]
            self.barrier(
                graph, memory, [(n, o.update) for n, o in zip(names, outcomes, strict=True)]
            )

            targets = [target for outcome in outcomes for target in outcome.goto]
            pushes = [target for target in targets if isinstance(target, Push)]
            due |= {target for target in targets if not isinstance(target, Push)}
            ran = [name for name in names if not nodes[name].doomed]
            for join, arrived in memory["arrived"].items():
                sources, target = join
                if join in opened and target in pulls:
                    opened.remove(join)
                    arrived.clear()
                arrived |= set(ran) & set(sources)
                if arrived == set(sources):
                    self.note("a join opens")
                    opened.add(join)
                    due.add(target)

    def barrier(self, graph, memory, updates):
        memory["values"] = apply(memory["values"], updates, self.program.plain)
        if len(updates) > 1:
            self.note("tasks run side by side")
        if graph is self.program.graph:
            self.expected.barriers.append(model.picture(shown(memory["values"])))

    def task(self, graph, node, seen, memory):
        """The node's outcome, with its edges and its router's choice added."""
        self.budget -= 1
        if self.budget < 0:
            raise TooLong
        self.expected.tasks[node.name] += graph.memory is not False
        outcome = self.call(node, seen)
        if outcome.to_parent or node.doomed:
            return outcome
        goto = [*outcome.goto, *node.edges]
        if outcome.goto:
            self.note("a Command routes")
        if node.router:
            self.note("a router runs")
            if any(key in memory["values"] and key not in outcome.update for key in FLEETING):
                self.note("a router follows a fleeting value")
            preview = apply(memory["values"], [(node.name, outcome.update)], self.program.plain)
            goto += model.route(node, shown(preview))
        if any(isinstance(target, Push) for target in goto):
            self.note("a Send")
        return outcome._replace(goto=goto)

    def call(self, node, seen):
        name = model.token(node, seen)
        results = [self.act(act, name, index) for index, act in enumerate(node.acts)]
        if node.doomed:
            self.note("an error handler runs")
            return model.handle(node, seen)
        if node.graph:
            self.note(f"a subgraph with checkpointer={node.graph.memory}")
            memory = self.blank(node.graph)
            if node.graph.memory:
                if node.name in self.memories:
                    self.note("a subgraph remembers an earlier call")
                memory = self.memories.setdefault(node.name, memory)
            state = self.run(node.graph, memory, model.passed_on(seen))
            if isinstance(state, Outcome):
                return state
            results.append({key: state[key] for key in model.HANDED_BACK})
            if not node.wraps:
                return Outcome(results[-1])
        self.expected.features |= {f"a write to {key}" for key in node.writes}
        if node.overwrites:
            self.note("an Overwrite")
        return model.conclude(self.program, node, seen, results)

    def act(self, act, name, index):
        self.note(f"act {act}")
        match act:
            case "refused":
                return f"refused {name}"
            case "ask":
                self.expected.questions[f"{name}/{index}?"] += 1
                return model.answer(f"{name}/{index}?")
            case "ask_in_effect":
                self.expected.effects[act, name] += 1
                return [self.effect("fetch", name), self.act("ask", name, "inside")]
            case "spawn":
                return [self.effect("job", f"{name}/{part}") for part in "ab"]
        return self.effect(act, name)

    def effect(self, effect, name):
        self.expected.effects[effect, name] += 1
        return model.reply(effect, name, self.program.exotic)
