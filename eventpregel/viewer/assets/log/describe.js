// Events and values in a few words.

const PREVIEW = 160;
const LISTED = new Set(["tuple", "set", "frozenset", "deque"]);
const PAIRED = new Set(["dict", "counter", "ordereddict", "defaultdict"]);

const digits = (n) => String(n).replace(/\B(?=(\d{3})+$)/g, ",");
const count = (n, noun) => `${digits(n)} ${noun}${n === 1 ? "" : "s"}`;
const clip = (text, room) =>
  text.length > room ? `${text.slice(0, room - 1).toWellFormed()}…` : text;
const nodeName = (node) => (node === START ? "start" : node === END ? "end" : isolate(node));
const typeName = (tree) =>
  String(tree.get("type") ?? tagOf(tree))
    .split(":")
    .at(-1);
const clock = (at) => `${at.slice(0, 10)} ${at.slice(11, 23)} UTC`;
const placeOf = (event) => `${isolate(event.thread.name)} @${event.offset}`;
const countMatches = (n) => `${digits(n)} ${n === 1 ? "match" : "matches"}`;

function duration(ms) {
  if (ms < 1000) return `${ms.toFixed(ms < 10 ? 1 : 0)} ms`;
  if (ms < 60e3) return `${(ms / 1000).toFixed(1)} s`;
  return ms < 3600e3 ? `${(ms / 60e3).toFixed(1)} min` : `${(ms / 3600e3).toFixed(1)} h`;
}

/** Joins items until `room` is used up, so that a huge value costs no more than a small one. */
function joinSome(items, spell, room) {
  let text = "";
  for (const item of items) {
    if (text.length >= room) return `${text}, …`;
    text += (text && ", ") + spell(item, room - text.length);
  }
  return text;
}

function preview(tree, room = PREVIEW) {
  if (typeof tree === "string") return `“${isolate(clip(tree, Math.max(room, 8)))}”`;
  if (room <= PREVIEW && isMessage(tree)) return previewMessage(tree, room);
  if (room <= PREVIEW && isConversation(tree) && tree.length > 1) {
    return `[${tree.length - 1} earlier, ${previewMessage(tree.at(-1), room)}]`;
  }
  if (Array.isArray(tree)) return `[${joinSome(tree, preview, room)}]`;
  if (!(tree instanceof Map)) return String(tree);
  if (!tagOf(tree)) return `{${previewFields(tree, room)}}`;
  return previewTagged(tree, tree.get("v"), room);
}

/** A preview that does without the outermost braces. */
const previewBare = (tree) =>
  tree instanceof Map && !tagOf(tree) && !isMessage(tree) ? previewFields(tree) : preview(tree);

function previewMessage(tree, room) {
  const { role, blocks, calls } = readMessage(tree);
  const said = blocks.find((block) => typeof block === "string");
  const called = calls.map((call) => `${call.name}(…)`);
  return [role, said && preview(said, room), ...called].filter(Boolean).join(" ");
}

const previewFields = (tree, room = PREVIEW) =>
  joinSome(
    tree,
    ([key, item], left) => `${isolate(clip(key, PREVIEW))}: ${preview(item, left)}`,
    room,
  );

/** The entries of a dict that is stored as key, value, key, value. Each key is spelled out. */
function* pairsIn(content) {
  for (let at = 0; at < content.length; at += 2)
    yield [preview(content[at], Infinity), content[at + 1]];
}

/** The items or fields inside a tree, looking through its tag. Nothing for a leaf. */
function partsOf(tree) {
  const tag = tagOf(tree);
  if (!tag) return Array.isArray(tree) || tree instanceof Map ? tree : undefined;
  if (tag === "error")
    return new Map([...tree].filter(([key]) => !["$", "type", "bases", "args"].includes(key)));
  const content = tree.get("v");
  if (LISTED.has(tag)) return content;
  if (PAIRED.has(tag)) return new Map(pairsIn(content));
  if (tag === "overwrite" || tag === "custom") return tagOf(content) ? undefined : partsOf(content);
  return tag !== "enum" && content instanceof Map && !tagOf(content) ? content : undefined;
}

/** The value's type, by its name in Python. */
function kindOf(tree) {
  if (tagOf(tree)) return typeName(tree);
  if (tree instanceof Numeral) return /^-?\d+$/.test(tree.text) ? "int" : "float";
  if (typeof tree !== "object")
    return { string: "str", number: "int", boolean: "bool" }[typeof tree];
  return tree === null ? "None" : Array.isArray(tree) ? "list" : "dict";
}

function previewTagged(tree, content, room) {
  if (PAIRED.has(tagOf(tree))) return `${typeName(tree)}(${previewFields(pairsIn(content), room)})`;
  switch (tagOf(tree)) {
    case "error":
      return `${typeName(tree)}: ${isolate(clip(tree.get("message") ?? "", Math.max(room, 8)))}`;
    case "int":
      return clip(
        content.startsWith("-") ? `-${BigInt(content.slice(1))}` : `${BigInt(content)}`,
        room,
      );
    case "enum":
      if (content.has("name")) return `${typeName(tree)}.${content.get("name")}`;
      return `${typeName(tree)}(${preview(content.get("value"), room)})`; // as an import knows it
    case "str": {
      const parts = content.map((part) =>
        typeof part === "string" ? part : `\\u${part.toString(16)}`,
      );
      return preview(parts.join(""), room);
    }
    case "numpy":
      return `numpy(${preview(tree.get("dtype"), room)}, shape ${preview(tree.get("shape"))})`;
    case "float":
      return content;
  }
  if (typeof content === "string") return `${typeName(tree)}(${clip(content, Math.max(room, 8))})`;
  if (Array.isArray(content)) return `${typeName(tree)}(${joinSome(content, preview, room)})`;
  const isFields = content instanceof Map && !tagOf(content);
  return `${typeName(tree)}(${isFields ? previewFields(content, room) : preview(content ?? null, room)})`;
}

function actorOf(event) {
  const actor = valueIn(event, "metadata", "actor") ?? "";
  return typeof actor === "string" ? actor : preview(actor);
}

const named = (event, role) => event.values?.filter((v) => v[0] === role).map((v) => v[1]) ?? [];
const stateKeys = (keys) => [...new Set(keys)].filter((key) => !joins.has(key));
const pathOf = (event) =>
  [...nodePath(event.ns), event.node].filter(Boolean).map(nodeName).join(" › ");
const listed = (names) => joinSome(names, isolate, PREVIEW);

function tally(names) {
  const counts = new Map();
  for (const name of names) counts.set(name, (counts.get(name) ?? 0) + 1);
  return joinSome(counts, ([name, n]) => nodeName(name) + (n > 1 ? ` ×${n}` : ""), PREVIEW);
}

/** Where an event leads other than by a Send, as `[via, node]`. */
function routesOf(event) {
  const joined = named(event, "write").flatMap((key) => joins.get(key) ?? []);
  return [...(event.routes ?? []), ...joined.map(({ target }) => ["join", target])];
}

function outputOf(event) {
  const targets = [...routesOf(event).map(([, node]) => node), ...named(event, "send")];
  return [listed(stateKeys(named(event, "write"))), targets.length && `→ ${tally(targets)}`]
    .filter(Boolean)
    .join(" ");
}

const ENDINGS = { done: "good", paused: "ask", failed: "bad", cancelled: "warn" };
const STATUS_TONES = { ...ENDINGS, crashed: "bad", damaged: "bad" };
const AFTER_FAILURE = { retry: ", will retry", handler: ", handled", raise: "" };

// For each kind: a tone, a sign, a title and a detail. `say` previews one of the event's values.
const DESCRIPTIONS = {
  graph_declared: (e) => ["plain", "◇", "Graph declared", e.name],
  run_started: (e, say) => [
    "plain",
    "▸",
    `${e.ns ? "Subgraph" : "Run"} ${e.mode === "input" ? "started" : "resumed"}`,
    e.mode === "input" ? say("input") : outputOf(e),
  ],
  step_planned: (e) => [
    "plain",
    "≡",
    `Step ${e.step} planned`,
    tally(e.tasks.map((task) => task.node)),
  ],
  task_wrote: (e) => [
    "good",
    "✓",
    stateKeys(named(e, "write")).length ? "Wrote" : "Finished",
    outputOf(e),
  ],
  task_failed: (e, say) => [
    "bad",
    e.then === "retry" ? "↻" : "✕",
    `Attempt ${e.attempt ?? 1} failed${AFTER_FAILURE[e.then]}`,
    say("error"),
  ],
  effect_started: (e, say) => ["effect", "↗", `Called ${e.name}`, say("args")],
  effect_finished: (e, say) => [
    e.outcome === "raised" ? "bad" : "effect",
    "↙",
    `${e.name} ${e.outcome}${e.origin ? ` (${e.origin})` : ""}`,
    say("result") || say("error"),
  ],
  interrupt_raised: (e, say) =>
    e.breakpoint
      ? ["ask", "‖", `Breakpoint ${e.breakpoint}`, listed(e.nodes ?? [])]
      : ["ask", "?", "Asked", say("value")],
  interrupt_answered: (e, say) => ["ask", "↳", "Answered", say("answer")],
  versions_bumped: (e) => [
    "plain",
    "═",
    "Barrier",
    listed(stateKeys(e.keys)) || `(${e.source ?? "no change"})`,
  ],
  writes_rejected: (e, say) => ["bad", "✕", "Writes rejected", say("error")],
  state_edited: (e) => [
    "edit",
    "✎",
    `State edited${e.authors.length ? ` as ${tally(e.authors)}` : ""}`,
    outputOf(e),
  ],
  graph_migrated: (e) => ["edit", "⇄", "Migrated", e.summary],
  branched: (e) => [
    "edit",
    "↱",
    e.offset ? "Went back" : "Forked",
    `${e.offset ? "to" : "from"} ${placeOf(e.before)}`,
  ],
  run_ended: (e, say) => [
    ENDINGS[e.status],
    "■",
    `${e.ns ? "Subgraph" : "Run"} ${e.status}`,
    say("error"),
  ],
};

/** A kind with no words of its own is shown by its name and its fields. */
function describeAny(event, say) {
  const title = event.kind.replaceAll("_", " ").replace(/^./, (first) => first.toUpperCase());
  const field = (name) => say("field", name) && `${name}: ${say("field", name)}`;
  return ["plain", "•", title, joinSome(named(event, "field"), field, PREVIEW)];
}

function describeWith(event, say) {
  const [tone, sign, title, detail] = (DESCRIPTIONS[event.kind] ?? describeAny)(event, say);
  return { tone: event.overcome ? "warn" : tone, sign, title, detail };
}

function describe(event) {
  return describeWith(event, (role, name) => {
    const tree = valueIn(event, role, name);
    return tree === undefined ? "" : previewBare(tree);
  });
}

/** The description without the event's values, which is cheap enough for every event. */
const outline = (event) => describeWith(event, () => "");

/** The thread's status at its head; earlier, how the last run ended. */
function statusAt(event) {
  if (event === event.thread.events.at(-1)) return event.thread.status;
  const last = findBack(
    event,
    (e) => !e.ns && (e.kind === "run_started" || e.kind === "run_ended"),
  );
  return last?.status ?? (last ? "unfinished" : "idle");
}
