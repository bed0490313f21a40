// The log as document.py wrote it: threads, their events, and the state after each.

const START = "__start__";
const END = "__end__";
const joins = new Map(); // By the name of its channel, each join's `{ sources, target }`.

function bytesOf(base64) {
  if (Uint8Array.fromBase64) return Uint8Array.fromBase64(base64);
  const binary = atob(base64);
  const bytes = new Uint8Array(binary.length);
  for (let at = 0; at < bytes.length; at++) bytes[at] = binary.charCodeAt(at);
  return bytes;
}

function unpack(base64) {
  const bytes = bytesOf(base64);
  return new Response(new Response(bytes).body.pipeThrough(new DecompressionStream("gzip"))).json();
}

class Log {
  constructor(data) {
    this.data = data;
    this.values = new Values(data.texts, data.bases);
    for (const [channel, join] of Object.entries(data.joins)) joins.set(channel, join);
    this.threads = new Map();
    for (const thread of data.threads) {
      thread.events = data.events.slice(thread.first, thread.first + thread.count);
      this.threads.set(thread.name, thread);
      thread.events.forEach((event, offset) => {
        event.thread = thread;
        event.offset = offset;
        event.number = thread.first + offset; // An event comes after all that it rests on.
        event.ns ??= "";
        event.before =
          event.kind === "branched"
            ? this.event(event.source, event.source_offset)
            : thread.events[offset - 1];
      });
    }
  }

  event(thread, offset) {
    return this.threads.get(thread)?.events[offset];
  }

  /** The event's first value in this role, or undefined. */
  value(event, role, name = "") {
    const found = event.values?.find((value) => value[0] === role && value[1] === name);
    return found && this.values.get(found[2]);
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

/** The event, and all that it rests on, newest first. */
function* lineage(event) {
  for (; event; event = event.before) yield event;
}

function findBack(event, test) {
  while (event && !test(event)) event = event.before;
  return event;
}

const inOrder = (a, b) => a.number - b.number;
const isBarrier = (event) => event.kind === "versions_bumped";
const closesStep = (event) => isBarrier(event) && (event.source ?? "loop") === "loop";

/** The names of the nodes that a namespace is nested in. */
function nodePath(ns) {
  // A part that is only a number counts a task's calls of subgraphs.
  const parts = ns.split("|").filter((part) => !/^\d*$/.test(part));
  return parts.map((part) => part.split(":")[0]);
}
