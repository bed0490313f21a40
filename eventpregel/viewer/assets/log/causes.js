// Why a key has its value. This is the rule of audit/provenance.py, and a test holds the two equal.
// It runs here because a chain for every key at every offset would not fit in a linear file.

const newLink = (event, causes = []) => ({ event, causes, triggers: [], used: [] });
const newTask = () => ({ causes: [], used: new Map(), result: [], writes: [] });
const writesOf = (event) => event.values?.filter(([role]) => role === "write") ?? [];

/** The links behind each part of one namespace. */
const newTrail = () => ({
  agenda: [],
  tasks: new Map(),
  writers: new Map(),
  interventions: [], // since the last step ended
  lastStep: [],
});

/** Takes a lineage, oldest event first, and links each write to what led to it. */
class Tracer {
  #trails = new Map([["", newTrail()]]);
  #kinds = new Map(); // by graph: the class of each channel

  #later = []; // the key's name after each migration to come, the last one first

  /** `ns` and `key` are the names after `migrations`, which are listed newest first. */
  constructor(log, ns, key, migrations) {
    for (const { frames } of migrations) {
      const frame = frames.find(({ to }) => to === ns);
      this.#later.push(key);
      key = frame?.keys.find(([, name]) => name === key)?.[0] ?? key;
      ns = frame?.ns ?? ns;
    }
    Object.assign(this, { log, key });
  }

  writers(ns, key = this.key) {
    return this.#trails.get(ns).writers.get(key) ?? [];
  }

  /** The link of an event in a task that has not finished. */
  within(event) {
    const link = this.#linkOf(this.#trails.get(event.ns), event);
    link.used = link.used.filter((used) => used.kind !== "interrupt_raised");
    return link;
  }

  feed(event) {
    if (event.fresh) this.#trails.set(event.ns, newTrail());
    const trail = this.#trails.get(event.ns);
    const use = (slot) => trail.tasks.get(event.task)?.used.set(slot, event);
    switch (event.kind) {
      case "graph_declared":
        return this.#kinds.set(event.graph, new Map(event.channels));
      case "run_started":
        return this.#started(trail, event);
      case "step_planned":
        return this.#planned(trail, event);
      case "task_wrote":
        return this.#wrote(trail, event);
      case "versions_bumped":
        return this.#barrier(trail, event);
      case "writes_rejected":
        return event.tasks.forEach((id) => (trail.tasks.get(id).finished = false));
      case "state_edited":
        return this.#intend(trail, newLink(event));
      case "graph_migrated":
        return this.#migrated(event);
      case "branched":
        return this.#branched(newLink(event));
      case "run_ended":
        return event.ns && event.status === "done" && this.#returned(trail, event.ns);
      case "task_failed":
        return use(event);
      default:
        return use(`${event.kind} ${event.call ?? event.id}`);
    }
  }

  #started(trail, event) {
    const link = newLink(event);
    trail.kinds = this.#kinds.get(event.graph);
    if (event.caller) {
      const outer = this.#trails.get(event.caller[0]);
      trail.caller = outer.tasks.get(event.caller[1]);
      link.causes = [...trail.caller.causes, ...outer.interventions];
    }
    const commands = event.routes || writesOf(event).length;
    if (event.mode === "input") trail.interventions = [];
    if (event.mode === "input" || commands) this.#intend(trail, link);
    else if (event.mode === "continue" && !event.ns) trail.interventions.push(link);
  }

  #intend(trail, link) {
    trail.kinds = this.#kinds.get(link.event.graph);
    const direct = link.event.fills?.map((key) => ["write", key]);
    trail.intent = { result: [link], writes: direct ?? writesOf(link.event) };
  }

  #migrated(event) {
    this.key = this.#later.pop();
    for (const { ns, to, graph, keys, set, dropped } of event.frames) {
      const trail = this.#trails.get(ns);
      if (!trail) continue;
      const names = new Map(keys);
      const renamed = (key) => names.get(key) ?? key;
      this.#trails.delete(ns);
      this.#trails.set(to, trail);
      trail.kinds = this.#kinds.get(graph);
      trail.writers = new Map([...trail.writers].map(([key, links]) => [renamed(key), links]));
      for (const task of [...trail.tasks.values(), trail.intent].filter(Boolean))
        task.writes = task.writes.map(([role, key, number]) => [role, renamed(key), number]);
      if ([...names.values(), ...set].includes(this.key)) {
        const link = newLink(event, this.writers(to));
        link.wrote = set.includes(this.key);
        trail.writers.set(this.key, [link]);
      }
      dropped.forEach((key) => trail.writers.delete(key));
    }
  }

  #branched(link) {
    for (const trail of this.#trails.values()) trail.interventions.push(link);
  }

  #planned(trail, event) {
    const tasks = new Map();
    const taken = new Set();
    for (const { id, triggers, takes } of event.tasks) {
      const task = Object.assign(trail.tasks.get(id) ?? newTask(), { triggers });
      task.causes = task.causes.concat(takes.flatMap((index) => trail.agenda[index]));
      takes.forEach((index) => taken.add(index));
      tasks.set(id, task);
    }
    trail.tasks = tasks;
    trail.agenda = trail.agenda.filter((_, index) => !taken.has(index));
  }

  #linkOf(trail, event) {
    const task = trail.tasks.get(event.task);
    const link = newLink(event, [...task.causes, ...trail.interventions]);
    link.triggers = task.triggers;
    link.used = [...task.used.values()].sort(inOrder);
    return link;
  }

  #wrote(trail, event) {
    const task = trail.tasks.get(event.task);
    const link = this.#linkOf(trail, event);
    // The start node only hands the input on.
    task.result = event.node === START && !task.used.size ? task.causes : [link];
    task.writes = writesOf(event);
    task.finished = !event.to_parent;
    if (event.to_parent) trail.lastStep = task.result;
  }

  #returned({ caller, lastStep }, ns) {
    if (caller) caller.causes = caller.causes.concat(lastStep, this.writers(ns));
  }

  #barrier(trail, event) {
    const take = (id) => [trail.tasks.get(id), trail.tasks.delete(id)][0];
    const displaced = (event.cancelled ?? []).flatMap((id) => take(id).causes);
    for (const index of event.unscheduled?.toReversed() ?? []) {
      displaced.push(...trail.agenda.splice(index, 1)[0]);
    }
    let authors, routedBy;
    if (closesStep(event) || event.source === "partial") {
      const ids = [...trail.tasks.keys()].filter((id) => trail.tasks.get(id).finished);
      const closed = new Map(ids.map((id) => [id, take(id)]));
      authors = [...closed.values()];
      routedBy = (origin) => closed.get(origin)?.result ?? [];
      trail.lastStep = authors.flatMap((author) => author.result);
      if (closesStep(event)) trail.interventions = [];
    } else {
      authors = trail.intent && event.source !== "fork" ? [trail.intent] : [];
      const given = authors.flatMap((author) => author.result);
      if (event.source !== "input") trail.interventions.push(...given);
      // What an edit schedules again is still owed to the past.
      routedBy = () => (event.source === "input" ? given : [...given, ...displaced]);
    }
    trail.intent = undefined;
    this.#noteWriters(trail, event, authors);
    this.#schedule(trail, event, routedBy);
  }

  #noteWriters(trail, event, authors) {
    const writes = authors.flatMap(({ writes, result }) =>
      writes.map(([, key, number]) => ({ key, number, result })),
    );
    for (const [key, group] of Map.groupBy(writes, (write) => write.key)) {
      const links = group.flatMap((write) => write.result);
      const earlier = trail.writers.get(key) ?? [];
      if (key === this.key) {
        if (!event.keys.includes(key)) continue;
        links.forEach((link) => (link.wrote = true));
        if (this.#accumulates(trail, event, group))
          links[0].causes = links[0].causes.concat(earlier);
      }
      trail.writers.set(key, isJoin(trail, key) ? [...earlier, ...links] : links);
    }
  }

  /** With a reducer, a value also rests on those who wrote it before. */
  #accumulates(trail, event, writes) {
    const overwrites = ({ number }) => this.log.values.tag(number) === "overwrite";
    const reduced = trail.kinds.get(this.key) === "BinaryOperatorAggregate";
    return (reduced && !writes.some(overwrites)) || event.extended?.includes(this.key);
  }

  #schedule(trail, event, routedBy) {
    const woke = event.woke?.map(([, channel]) => channel) ?? [];
    for (const origin of event.routed ?? []) trail.agenda.push(routedBy(origin));
    for (const channel of woke) trail.agenda.push(trail.writers.get(channel) ?? []);
    for (const channel of woke) {
      if (isJoin(trail, channel) && channel !== this.key) trail.writers.delete(channel);
    }
  }
}

const isJoin = (trail, key) => trail.kinds.get(key) === "NamedBarrierValue";

/** The links behind the value that a barrier or a migration gave to `key`, newest first. */
function causes(barrier, key, ns = barrier.ns) {
  return chainFrom(traced(barrier, ns, key).writers(ns));
}

/** The links that led a task to ask a question, newest first. */
const causesOfQuestion = (asked) => chainFrom([traced(asked, asked.ns).within(asked)]);

function traced(last, ns, key) {
  const events = [...lineage(last)];
  const migrations = events.filter((event) => event.kind === "graph_migrated");
  const tracer = new Tracer(last.log, ns, key, migrations);
  for (const event of events.reverse()) tracer.feed(event);
  return tracer;
}

function chainFrom(links) {
  const found = new Set(links);
  for (const link of found) link.causes.forEach((cause) => found.add(cause));
  return [...found].sort((a, b) => inOrder(b.event, a.event));
}
