// Every thread in one table, to find the one to open.

const COLUMNS = new Map([
  ["name", "Thread"],
  ["status", "Status"],
  ["note", "Question or error"],
  ["age", "Last event"],
  ["events", "Events"],
  ["tokens", "Tokens"],
]);
const NARROW = matchMedia("(max-width: 900px)");

function age(at) {
  const minutes = (Date.now() - Date.parse(at)) / 60e3;
  if (minutes < 1) return "just now";
  if (minutes < 60) return `${Math.floor(minutes)} min ago`;
  if (minutes < 48 * 60) return `${Math.floor(minutes / 60)} h ago`;
  return `${digits(Math.floor(minutes / 1440))} days ago`;
}

/** What most needs saying about a thread, as a tone and a text. */
function noteOn({ divergences, error, waiting }) {
  const more = (items) => (items.length > 1 ? ` (and ${digits(items.length - 1)} more)` : "");
  if (divergences.length) return ["bad", isolateQuoted(divergences[0]) + more(divergences)];
  if (error) return ["bad", error.replace(/(?<=: ).*/s, isolate)];
  if (!waiting.length) return ["plain", ""];
  const [{ node, summary }] = waiting;
  return ["ask", `${nodeName(node)} asks ${isolateQuoted(summary)}${more(waiting)}`];
}

class Overview {
  #list = new List(byId("threads"));
  #requests = 0;

  constructor(app, source) {
    Object.assign(this, { app, source, query: {}, rows: [] });
    byId("find").oninput = ({ target }) => this.change({ q: target.value });
    byId("experiments").onchange = ({ target }) =>
      this.change({ experiments: target.checked ? "" : "hide" });
    const heading = ([key, label]) => {
      if (key === "note") return h("span.note", label);
      const onclick = () => this.change({ sort: this.#sort === key ? `-${key}` : key });
      return h(`button.quiet.${key}`, { value: key, onclick, title: "Sort by this" }, label);
    };
    fill(byId("columns"), [...COLUMNS].map(heading));
    NARROW.onchange = () => this.#draw();
  }

  get #sort() {
    return this.query.sort || "age";
  }

  /** `last` is the id of the thread that the reader comes back from. */
  async open({ q = "", status, experiments, sort }, last) {
    this.query = { q, status, experiments, sort };
    byId("find").value = q;
    byId("experiments").checked = experiments !== "hide";
    await this.load();
    this.#focus(this.rows.findIndex((row) => row.id === last));
  }

  move(direction) {
    const from = document.activeElement.dataset.row ?? -1;
    this.#focus(Number(from) + direction);
  }

  #focus(index) {
    if (!this.rows[index]) return;
    this.#list.reveal(index);
    byId("threads").querySelector(`[data-row="${index}"]`)?.focus({ preventScroll: true });
  }

  async change(changes) {
    Object.assign(this.query, changes);
    this.app.journey.note();
    await this.load();
    this.#list.reveal(0);
  }

  find(query) {
    return this.source.overview(query);
  }

  async load() {
    const request = ++this.#requests;
    const found = await this.find({ ...this.query, sort: this.#sort });
    if (!found || request !== this.#requests) return;
    const { rows, counts, experiments } = found;
    this.rows = rows;
    this.#showStatuses(counts);
    byId("experiments").parentElement.hidden = !experiments;
    byId("none").hidden = rows.length > 0;
    for (const button of byId("columns").querySelectorAll("button")) {
      const way = { [button.value]: "down", [`-${button.value}`]: "up" };
      button.dataset.sorted = Object.hasOwn(way, this.#sort) ? way[this.#sort] : "";
    }
    this.#draw();
  }

  #showStatuses(counts) {
    const { status: chosen = "" } = this.query;
    const present = URGENCY.filter((status) => counts.has(status));
    const chip = (status) => {
      const number = status
        ? (counts.get(status) ?? 0)
        : [...counts.values()].reduce((a, b) => a + b, 0);
      return h(
        `button.chip.${STATUS_TONES[status] ?? "plain"}`,
        {
          value: status,
          ariaPressed: String(status === chosen),
          onclick: () => this.change({ status }),
        },
        `${status || "all"} `,
        h("b", digits(number)),
      );
    };
    const bar = byId("statuses");
    const hadFocus = bar.contains(document.activeElement);
    fill(bar, [...new Set(["", ...present, ...counts.keys(), chosen])].map(chip));
    if (hadFocus) bar.querySelector("[aria-pressed=true]").focus();
  }

  #draw() {
    const height = (row) => (!NARROW.matches ? 36 : noteOn(row)[1] || row.matches ? 74 : 54);
    this.#list.show(this.rows, height, (row, index) => this.#row(row, index));
  }

  #row(row, index) {
    const [tone, note] = noteOn(row);
    const amount = NARROW.matches ? count : digits; // A narrow row has no column above it.
    const element = this.app.link(
      `a.thread${row.depth ? ".fork" : ""}`,
      row.address,
      h(
        "span.name",
        h("b", { title: row.id }, row.id),
        !row.depth && row.parent !== undefined && h("span.dim", `fork of ${isolate(row.parent)}`),
        row.experiment && h("span.pill.edit", "experiment"),
      ),
      h("span.status", h(`span.pill.${STATUS_TONES[row.status] ?? "plain"}`, row.status)),
      h(
        `span.note.${tone}`,
        { title: note },
        row.divergences.length > 0 && h("span.pill.bad", "diverged"),
        row.matches > 0 && h("span.pill.found", countMatches(row.matches)),
        h("span", note),
      ),
      h("time.age", { title: row.at ? clock(row.at) : "" }, row.at && age(row.at)),
      h("span.events", amount(row.count, "event")),
      h("span.tokens", row.tokens > 0 && amount(row.tokens, "token")),
    );
    element.dataset.row = index;
    return styled(element, { "--depth": Math.min(row.depth, 6) });
  }
}
