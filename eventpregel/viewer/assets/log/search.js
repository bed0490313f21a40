// Finding the events that match a text and some filters.

const KIND_GROUPS = new Map([
  ["Effects", (event) => event.kind.startsWith("effect_")],
  ["Failures", isFailure],
  ["Final failures", (event) => isFailure(event) && !event.overcome],
  ["Questions and answers", (event) => event.kind.startsWith("interrupt_")],
  ["Edits and branches", (event) => outline(event).tone === "edit"],
]);

const IDS = ["task", "call", "idempotency_key", "id", "graph", "hash"];
const SHORTEST_PART_OF_ID = 8; // A shorter text, such as 137, would be in some id by chance.

function findEvents(thread, search, { kind, node, actor }) {
  const tests = [
    kind && (KIND_GROUPS.get(kind) ?? ((event) => event.kind === kind)),
    node && ((event) => event.node === node || nodePath(event.ns).includes(node)),
    actor && ((event) => actorOf(event) === actor),
    search && ((event) => search.matches(event)),
  ].filter(Boolean);
  return storyOf(thread).filter((event) => tests.every((test) => test(event)));
}

/** One text, looked for in whole values, as the Event pane shows them. */
class Search {
  #inValues = new Map();
  #inTrees = new WeakMap(); // Values share most of their parts with those before them.

  constructor(log, text) {
    Object.assign(this, { values: log.values, text });
    this.pattern = new RegExp(text.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"), "iu");
  }

  matches(event) {
    const { title, detail } = outline(event);
    const words = [title, detail, event.kind, pathOf(event)];
    if (words.some((word) => word && this.pattern.test(word))) return true;
    const holds = ([, name, number]) => this.pattern.test(name) || this.#inValue(number);
    return IDS.some((name) => this.#isId(event[name])) || shownValues(event).some(holds);
  }

  /** The first text among the event's values that matches, cut into before, match and after. */
  excerpt(event, lead) {
    for (const [, , number] of shownValues(event)) {
      const text = this.#find(this.values.get(number));
      if (text === undefined) continue;
      const { index, 0: found } = this.pattern.exec(text);
      const [from, end] = [Math.max(0, index - lead), index + found.length];
      const before = `${from ? "…" : ""}${text.slice(from, index).toWellFormed()}`;
      return [before, found, clip(text.slice(end), 60)];
    }
  }

  #isId(id = "") {
    return this.text.length < SHORTEST_PART_OF_ID ? id === this.text : this.pattern.test(id);
  }

  #inValue(number) {
    const { bases } = this.values;
    const chain = [];
    for (let at = number; at >= 0 && !this.#inValues.has(at); at = bases[at]) chain.push(at);
    for (const at of chain.reverse()) {
      const known = bases[at] >= 0 ? this.#byDelta(at) : undefined;
      this.#inValues.set(at, known ?? this.#find(this.values.get(at)) !== undefined);
    }
    return this.#inValues.get(number);
  }

  /** The answer, if the delta and its base's answer settle it. That keeps a long chat linear. */
  #byDelta(number) {
    const ops = parseTree(this.values.texts[number]);
    const wasThere = this.#inValues.get(this.values.bases[number]);
    const brings = ([, path, ...rest]) => this.#find([...path.slice(-1), ...rest]);
    const inserts = ([verb, , , removed, items]) =>
      verb === "splice" && !removed && Array.isArray(items);
    // A text that is spliced may match across the seam, and a tag's content is shown respelled.
    const isOpaque = ([verb, path, , , items]) =>
      path.at(-1) === "v" || (verb === "splice" && typeof items === "string");
    if (ops.some(isOpaque)) return undefined;
    if (ops.every(inserts)) return wasThere || ops.some((op) => this.#find(op[4]) !== undefined);
    return wasThere || ops.some((op) => brings(op) !== undefined) ? undefined : false;
  }

  #find(tree) {
    if (!Array.isArray(tree) && !(tree instanceof Map)) return this.#test(String(tree));
    if (!this.#inTrees.has(tree)) this.#inTrees.set(tree, this.#findInside(tree));
    return this.#inTrees.get(tree);
  }

  #findInside(tree) {
    const parts = partsOf(tree);
    if (!parts) return this.#test(preview(tree, Infinity));
    // An error is read as its type and message together.
    const heading = tagOf(tree) === "error" ? preview(tree, Infinity) : kindOf(tree);
    let found = tagOf(tree) && this.#test(heading);
    for (const part of parts instanceof Map ? [...parts].flat() : parts) {
      if (found !== undefined) break;
      found = this.#find(part);
    }
    return found;
  }

  #test(text) {
    return this.pattern.test(text) ? text : undefined;
  }
}
