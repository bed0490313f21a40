// Where the page gets its data. The rest of it calls only a source's three methods, so a source
// that asks a server can stand in for this one, which reads the documents inside the file.

const URGENCY = ["damaged", "crashed", "failed", "paused", "running", "cancelled", "done"];

const ascending = (a, b) => (a > b) - (a < b);
const byName = new Intl.Collator(undefined, { numeric: true }).compare;
const ORDERS = new Map([
  ["name", (a, b) => byName(a.id, b.id)],
  ["status", (a, b) => URGENCY.indexOf(a.status) - URGENCY.indexOf(b.status)],
  ["age", (a, b) => ascending(b.at ?? "", a.at ?? "")],
  ["events", (a, b) => b.count - a.count],
  ["tokens", (a, b) => b.tokens - a.tokens],
]);

class FileSource {
  #threads = new Map();

  constructor(documents) {
    this.logs = documents.map((data) => new Log(data));
    for (const thread of this.logs.flatMap((log) => [...log.threads.values()])) {
      // Two recordings may each have a thread of this name.
      while (this.#threads.has(thread.id)) thread.id += ` (${thread.log.data.source ?? "again"})`;
      this.#threads.set(thread.id, thread);
    }
  }

  /** What is true of the whole page, and `start`: the address to open if there is none. */
  async about() {
    const documents = this.logs.map((log) => log.data);
    const divergent = this.logs.flatMap((log) => log.divergent);
    const [{ opened, written }] = documents;
    const lone = this.#threads.size === 1 ? [...this.#threads.keys()][0] : undefined;
    const start = divergent.length === 1 ? addressOf(divergent[0]) : { thread: opened ?? lone };
    return {
      name: documents.length > 1 ? count(documents.length, "recording") : documents[0].source,
      written,
      threads: this.#threads.size,
      events: documents.reduce((sum, data) => sum + data.events.length, 0),
      problems: documents.flatMap((data) => data.problems),
      divergences: divergent.length,
      start: divergent.length > 1 ? {} : start,
    };
  }

  /** The thread, in a `Log` that holds at least its ancestors; or undefined. */
  async thread(id) {
    return this.#threads.get(id);
  }

  /**
   * The `rows` that pass a query, in order. `counts` says how many of each status would pass if
   * the query named none, and `experiments` whether there are any.
   */
  async overview({ q, status, experiments, sort }) {
    const all = this.logs.flatMap((log) => overviewRows(log, q));
    const found = all.filter((row) => experiments !== "hide" || !row.experiment);
    const order = ORDERS.get(sort.replace(/^-/, "")) ?? ORDERS.get("age");
    const rows = found
      .filter((row) => !status || row.status === status)
      .sort((a, b) => (sort.startsWith("-") ? order(b, a) : order(a, b)));
    const groups = [...Map.groupBy(found, (row) => row.status)];
    return {
      rows: forksUnderParents(rows),
      counts: new Map(groups.map(([name, members]) => [name, members.length])),
      experiments: [...this.#threads.values()].some((thread) => thread.experiment),
    };
  }
}

/** A row for each of the log's threads in which `text` is found. `address` is where it leads. */
function overviewRows(log, text) {
  const search = text && new Search(log, text);
  const divergent = Map.groupBy(log.divergent, (event) => event.thread);
  const hits = new Map(); // by event: how many match in its lineage, and the first that does
  const rows = [];
  for (const thread of log.threads.values()) {
    const { id, status, at, count, tokens, error, waiting = [], experiment } = thread;
    let { matches = 0, first } = hits.get(thread.events[0]?.before) ?? {};
    for (const event of search ? thread.events : []) {
      const before = hits.get(event.before) ?? { matches: 0 };
      const isMatch = search.matches(event);
      if (isMatch) (matches++, (first ??= event));
      hits.set(
        event,
        isMatch ? { matches: before.matches + 1, first: before.first ?? event } : before,
      );
    }
    if (search && !matches && ![id, error ?? ""].some((word) => search.pattern.test(word)))
      continue;
    const diverged = divergent.get(thread) ?? [];
    const target = first ?? diverged[0];
    rows.push({
      ...{ id, status, at, count, tokens, error, waiting, experiment, matches },
      parent: log.threads.get(thread.parent)?.id,
      divergences: diverged.flatMap((event) => event.divergences.map(({ summary }) => summary)),
      address: { ...(target ? addressOf(target, thread) : { thread: id }), q: first && text },
    });
  }
  return rows;
}

/** Gives each row its `depth`. A family takes the place of whichever member comes first. */
function forksUnderParents(rows) {
  const byThread = new Map(rows.map((row) => [row.id, row]));
  const children = new Map([[undefined, []], ...rows.map((row) => [row, []])]);
  const placed = new Set();
  for (let row of rows) {
    for (; row && !placed.has(row); row = byThread.get(row.parent)) {
      placed.add(row);
      children.get(byThread.get(row.parent)).push(row);
    }
  }
  const found = depthFirst(undefined, (row) => children.get(row)).slice(1);
  return found.map(([row, depth]) => ({ ...row, depth: depth - 1 }));
}
