// The right pane: the chosen event, the state after it, and the command to fork there.

const ROLE_LABELS = {
  args: "arguments",
  value: "question",
  response_schema: "expects",
  write: "writes",
  send: "sends to",
};
const DETAIL_LABELS = {
  graph_declared: "name",
  step_planned: "tasks",
  versions_bumped: "changes",
  interrupt_raised: "nodes",
};
const FACTS = [
  "task",
  "call",
  "idempotency_key",
  "at_most_once",
  "what_if",
  "id",
  "limit",
  "graph",
  "hash",
];

/** An answer is shown under its question. */
function questionOf({ kind, id, before }) {
  if (kind !== "interrupt_answered") return [];
  const asked = findBack(before, (past) => past.kind === "interrupt_raised" && past.id === id);
  return asked.values.filter(([role]) => role === "value");
}

function showEvent(log, event, go) {
  const { tone, sign, title, detail } = outline(event);
  const actor = actorOf(log, event);
  const about = [
    pathOf(event),
    event.step >= 0 && `step ${event.step}`,
    event.ms !== undefined && duration(event.ms),
    clock(event.at),
  ];
  const values = [...questionOf(event), ...(event.values ?? [])].filter(([role, name]) =>
    role === "metadata" ? name !== "actor" : !joins.has(name),
  );
  const row = (index) => {
    const [role, name, number] = values[index];
    const label = h("span.label", h("span.dim", `${ROLE_LABELS[role] ?? role} `), name);
    return h(".entry", label, showValue(log.values.get(number)));
  };
  const routes = routesOf(event).map(([via, node]) => `${nodeName(node)} (${via})`);
  const facts = () =>
    h(
      ".fields.facts",
      FACTS.filter((name) => event[name]).map((name) =>
        h(".field", h("span.name", name), String(event[name])),
      ),
    );
  return [
    h(
      `.heading.${tone}`,
      h("span.sign", { ariaHidden: "true" }, sign),
      h("h2", title),
      actor && h("span.actor", actor),
      h("code.dim", event.kind),
    ),
    h(".about", about.filter(Boolean).join(" · "), " ", expander("ids", facts)),
    event.kind === "branched"
      ? h(".entry", h("button.link", { onclick: () => go(event.before) }, detail))
      : !values.length &&
        !routes.length &&
        detail &&
        h(".entry", h("span.label.dim", DETAIL_LABELS[event.kind]), detail),
    paged(values.length, 0, row),
    routes.length > 0 &&
      h(".entry", h("span.label.dim", "goes to"), h("span.leaf", listed(routes))),
  ];
}

/** The search stops at a subgraph's start, so that it is short in a long thread. */
function lastBarrier(event, ns) {
  const found = findBack(
    event,
    (past) => past.ns === ns && (isBarrier(past) || (ns && past.mode === "input")),
  );
  return found && isBarrier(found) ? found : undefined;
}

const treeOfState = (log, state) =>
  new Map([...state].map(([key, { value }]) => [key, log.values.get(value)]));

/** One namespace's state, with the keys that its last barrier changed first, and marked. */
function showState(log, event, ns, { asJson, explain }) {
  const state = log.state(ns ? event.inner : event.state);
  if (asJson) return h("pre.json", spellTree(treeOfState(log, state)));
  const barrier = lastBarrier(event, ns);
  const before = barrier ? log.stateBefore(barrier) : state;
  const isChanged = (key) => barrier !== undefined && state.get(key).barrier === barrier;
  const keys = [...state.keys()].sort((a, b) => isChanged(b) - isChanged(a));
  const row = (index) => {
    const key = keys[index];
    const slot = state.get(key);
    const was = isChanged(key)
      ? { tree: before.has(key) ? log.values.get(before.get(key).value) : undefined }
      : undefined;
    const button = h(
      "button.key",
      { title: `Why does ${key} have this value?`, onclick: () => explain(key, slot) },
      key,
    );
    const entry = h(
      `.entry${was ? ".changed" : ""}`,
      h("span.label", button),
      showValue(log.values.get(slot.value), was),
    );
    entry.dataset.key = key;
    return entry;
  };
  const cleared = [...before.keys()].filter((key) => !state.has(key));
  return [
    paged(keys.length, 0, row),
    cleared.length > 0 && h(".entry", h("del", listed(cleared))),
    !state.size && h("p.dim", "No key has a value yet."),
  ];
}

function showDivergence({ thread, offset, node, summary, diff }, jump) {
  const line = (text) =>
    h(
      `span${{ "+": ".added", "-": ".removed", "@": ".dim" }[/^ {0,2}(.)/.exec(text)?.[1]] ?? ""}`,
      `${text}\n`,
    );
  return [
    h(
      ".heading.bad",
      h("span.sign", "≠"),
      h("h2", "Replay diverged"),
      h("button.link", { onclick: jump }, `at ${thread} @${offset}`),
    ),
    h("p", node && h("b", `${nodeName(node)}: `), summary),
    diff && h("p.dim", "− recorded, + now"),
    diff && h("pre.diff", diff.trimEnd().split("\n").map(line)),
  ];
}

class Inspector {
  asJson = false;

  constructor(log, go, explain) {
    Object.assign(this, { log, go, explain });
    const { divergence } = log.data;
    if (divergence)
      fill(
        byId("divergence"),
        showDivergence(divergence, () => go(divergentEvent(log))),
      ).hidden = false;
    byId("copy").onclick = ({ target }) => copyText(byId("command"), target);
  }

  show(event) {
    const { log } = this;
    const focused = document.activeElement.closest("#inspector");
    const toggle = h("button.quiet", { id: "as-json", ariaPressed: String(this.asJson) }, "JSON");
    toggle.onclick = () => {
      this.asJson = !this.asJson;
      this.show(event);
      byId("as-json").focus();
    };
    const section = (ns, title, ...extra) =>
      h(
        ns ? ".inner" : ".root",
        h(".bar", h("h2", title), h("span.spacer"), extra),
        showState(log, event, ns, this),
      );
    fill(byId("event"), showEvent(log, event, this.go));
    fill(
      byId("state"),
      event.ns && section(event.ns, `State of ${nodePath(event.ns).join(" › ")}`),
      section("", "State", !this.asJson && h("span.dim", "click a key for why"), toggle),
    );
    focused?.focus({ preventScroll: true });
    byId("command").textContent = byId("command").title = forkCommand(log, event);
  }
}
