// The right pane: the chosen event, the state after it, and the command to fork there.

const ROLE_LABELS = {
  args: "arguments",
  value: "question",
  response_schema: "expects",
  write: "writes",
  send: "sends to",
  sent: "was sent",
  field: "",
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

function showEvent(event, app) {
  const { tone, sign, title, detail } = outline(event);
  const actor = actorOf(event);
  const about = [
    event.thread !== app.thread && `inherited from ${isolate(event.thread.name)}`,
    pathOf(event),
    taskLabel(event),
    event.step >= 0 && `step ${event.step}`,
    event.ms !== undefined && duration(event.ms),
    event.tokens && count(event.tokens, "token"),
    clock(event.at),
  ];
  const values = shownValues(event).filter(
    ([role, name]) => role !== "metadata" || name !== "actor",
  );
  const row = (index) => {
    const [role, name, number] = values[index];
    const label = h("span.label", h("span.dim", `${ROLE_LABELS[role] ?? role} `), name);
    return h(".entry", label, showValue(event.log.values.get(number)));
  };
  const { culprits = [] } = event;
  const culprit = (index) => {
    const link = h(
      "button.link",
      { onclick: () => app.jump(culprits[index]) },
      blame(culprits[index]),
    );
    return h(".entry", h("span.label.dim", "failed in"), link);
  };
  const excerpt = app.search && showExcerpt("p.excerpt", app.search.excerpt(event, 40));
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
    event.overcome && h("p.dim", "This failure did not end the run."),
    excerpt,
    paged(culprits.length, 0, culprit),
    event.kind === "branched"
      ? h(
          ".entry",
          h("button.link", { onclick: () => app.switchThread(addressOf(event.before)) }, detail),
        )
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
function showState(event, ns, asJson, explain) {
  const { log } = event;
  const state = log.state(ns ? event.inner : event.state);
  if (asJson) return h("pre.json", codePieces(spellTree(treeOfState(log, state))));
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
      { title: `Why does ${key} have this value?`, onclick: () => explain(key, ns) },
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
      codePieces(`${text}\n`),
    );
  return [
    h(
      ".heading.bad",
      h("span.sign", "≠"),
      h("h2", "Replay diverged"),
      h("button.link", { onclick: jump }, `at ${isolate(thread)} @${offset}`),
    ),
    h("p", node && h("b", `${nodeName(node)}: `), isolateQuoted(summary)),
    diff && h("p.dim", "− recorded, + now"),
    diff && h("pre.diff", diff.trimEnd().split("\n").map(line)),
  ];
}

class Inspector {
  asJson = false;

  constructor(app) {
    this.app = app;
    byId("copy").onclick = ({ target }) => copyText(byId("command"), target);
  }

  show(event, thread) {
    const { app } = this;
    if (thread !== this.thread) this.#showDivergences(thread);
    this.thread = thread;
    const focused = document.activeElement.closest("#inspector");
    const toggle = h("button.quiet", { id: "as-json", ariaPressed: String(this.asJson) }, "JSON");
    toggle.onclick = () => {
      this.asJson = !this.asJson;
      this.show(event, thread);
      byId("as-json").focus();
    };
    const section = (ns, title, ...extra) =>
      h(
        ns ? ".inner" : ".root",
        h(".bar", h("h2", title), h("span.spacer"), extra),
        showState(event, ns, this.asJson, (key) => app.why.open(key, ns)),
      );
    fill(byId("event"), showEvent(event, app));
    fill(
      byId("state"),
      event.ns && section(event.ns, `State of ${nodePath(event.ns).join(" › ")}`),
      section("", "State", !this.asJson && h("span.dim", "click a key for why"), toggle),
    );
    focused?.focus({ preventScroll: true });
    byId("command").textContent = byId("command").title = forkCommand(event);
  }

  #showDivergences(thread) {
    const { app } = this;
    const here = app.about.divergences ? storyOf(thread).filter((event) => event.divergences) : [];
    const elsewhere = app.about.divergences - here.length;
    const all = { onclick: () => app.visit({ view: "threads" }) };
    fill(
      byId("divergence"),
      here.map((event) =>
        event.divergences.map((one) => showDivergence(one, () => app.jump(event))),
      ),
      elsewhere > 0 && h("p", h("button.link", all, `${count(elsewhere, "divergence")} elsewhere`)),
    ).hidden = !app.about.divergences;
  }
}
