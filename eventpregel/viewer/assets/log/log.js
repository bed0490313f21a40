// The log as document.py wrote it: threads, their events, and the state after each.

const START = "__start__";
const END = "__end__";
const joins = new Map(); // By the name of its channel, each join's `{ sources, target }`.

class Log {
  constructor(data) {
    this.data = data;
    this.values = new Values(data.texts, data.bases);
    for (const [channel, join] of Object.entries(data.joins)) joins.set(channel, join);
    this.threads = new Map();
    // An event's number is greater than those of all that it rests on.
    data.events.forEach((event, number) => (event.number = number));
    for (const thread of data.threads) this.#add(thread);
    this.branches = growBranches(this);
    for (const divergence of data.divergences) {
      // A replay that goes on past the recording diverges after its last event.
      const { events } = this.threads.get(divergence.thread);
      const event = events[divergence.offset] ?? events.at(-1);
      (event.divergences ??= []).push(divergence);
    }
    this.divergent = data.events.filter((event) => event.divergences);
  }

  #add(thread) {
    thread.log = this;
    thread.id = thread.name; // what an address calls it
    // A thread that was followed as it ran has its events in several stretches.
    const { first, count, spans = [[first, first + count]] } = thread;
    thread.events = spans.flatMap((span) => this.data.events.slice(...span));
    this.threads.set(thread.name, thread);
    thread.events.forEach((event, offset) => {
      event.log = this;
      event.thread = thread;
      event.offset = offset;
      event.ns ??= "";
      event.before =
        event.kind === "branched"
          ? this.event(event.source, event.source_offset)
          : thread.events[offset - 1];
    });
    judgeFailures(thread.events);
  }

  event(thread, offset) {
    return this.threads.get(thread)?.events[offset];
  }

  /** For each key, its value's number and the barrier that last changed it. */
  state(number) {
    const entries = number === undefined ? [] : [...this.values.get(number)];
    const slot = ([value, barrier, ns]) => ({ value, barrier: this.data.events[barrier], ns });
    return new Map(entries.map(([key, numbers]) => [key.slice(1), slot(numbers)]));
  }

  /** The state of a barrier's own namespace, just before it. */
  stateBefore(barrier) {
    if (!barrier.ns) return this.state(barrier.before.state);
    for (const event of lineage(barrier.before)) {
      if (event.ns === barrier.ns) return this.state(event.inner);
    }
  }
}

/** The event's first value in this role, or undefined. */
function valueIn(event, role, name = "") {
  const found = event.values?.find((value) => value[0] === role && value[1] === name);
  return found && event.log.values.get(found[2]);
}

/** The values that the Event pane shows. An answer comes under its question. */
function shownValues({ kind, id, before, values = [] }) {
  const asked = kind === "interrupt_answered" ? findQuestion(before, id).values : [];
  const own = values.filter(([role, name]) => role !== "write" || !joins.has(name));
  return [...asked.filter(([role]) => role === "value"), ...own];
}

/** The events that a fork inherits, and then the thread's own. */
function storyOf(thread) {
  if (storyOf.last?.thread !== thread) {
    const inherited = new Set();
    for (const { before } of thread.events) {
      for (
        let past = before;
        past && past.thread !== thread && !inherited.has(past);
        past = past.before
      )
        inherited.add(past);
    }
    // Only one is kept, since those of a chain of forks would add up to its square.
    storyOf.last = { thread, events: [...inherited].sort(inOrder).concat(thread.events) };
  }
  return storyOf.last.events;
}

/** The event, and all that it rests on, newest first. */
function* lineage(event) {
  for (; event; event = event.before) yield event;
}

function findBack(event, test) {
  while (event && !test(event)) event = event.before;
  return event;
}

const findQuestion = (from, id) =>
  findBack(from, (event) => event.kind === "interrupt_raised" && event.id === id);
const inOrder = (a, b) => a.number - b.number;
const isBarrier = (event) => event.kind === "versions_bumped";
const closesStep = (event) => isBarrier(event) && (event.source ?? "loop") === "loop";

/** The names of the nodes that a namespace is nested in. */
function nodePath(ns) {
  // A part that is only a number counts a task's calls of subgraphs.
  const parts = ns.split("|").filter((part) => !/^\d*$/.test(part));
  return parts.map((part) => part.split(":")[0]);
}
