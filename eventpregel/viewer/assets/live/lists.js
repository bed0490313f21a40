// The overview and the inbox's list, which get their rows from the server a page at a time.

/** Asks for one page of a list, and shows which page it is, or why there is none yet. */
class Pager {
  element = h(".bar.pager");
  waiting = h("p.building", { role: "status", hidden: true });
  #start = 0;
  #query;
  #requests = 0;

  /** `reload` is called when the reader turns the page. */
  constructor(path, reload) {
    Object.assign(this, { path, reload });
  }

  /** The server's reply, unless it is the last one again or a later request has been made. */
  async fetch(query) {
    const request = ++this.#requests;
    const isTyping = this.#query && query.q !== this.#query.q;
    if (isTyping) await sleep(TYPING_PAUSE);
    if (request !== this.#requests) return;
    if (JSON.stringify(query) !== JSON.stringify(this.#query)) this.#start = 0;
    this.#query = query;
    const found = await ask(this.path, { ...query, start: this.#start });
    if (request !== this.#requests) return;
    if (this.#start && found.total <= this.#start) return this.#turn(0);
    const text = JSON.stringify([query, found, Math.floor(Date.now() / 60e3)]); // Rows have ages.
    if (text === this.shown) return;
    this.shown = text;
    this.#show(found);
    return found.building ? undefined : found;
  }

  #turn(start) {
    this.#start = start;
    this.reload();
  }

  #show({ building, read, rows = [], total, step, questions }) {
    this.waiting.hidden = !building;
    if (building) {
      const done = read ? ` ${count(read, "thread")} read so far.` : "";
      return fill(this.waiting, `The log's query tables are being built.${done} ${MEANWHILE}`);
    }
    fill(byId("badge"), digits(questions)).hidden = !questions;
    const [start, stop] = [this.#start, this.#start + rows.length];
    const turn = (label, to, disabled) =>
      h("button", { disabled, onclick: () => this.#turn(to) }, label);
    fill(
      this.element,
      h("span.dim", `${digits(start + 1)} to ${digits(stop)} of ${digits(total)}`),
      turn("Previous", Math.max(0, start - step), !start),
      turn("Next", stop, stop >= total),
    ).hidden = rows.length === total;
  }
}

const MEANWHILE = "This list appears when they are done. A link to a thread opens meanwhile.";

class LiveOverview extends Overview {
  #pager = new Pager("overview", () => this.app.attempt(() => this.change({})));

  constructor(app, source) {
    super(app, source);
    this.#pager.element.hidden = true;
    byId("threads").before(this.#pager.waiting);
    byId("threads").after(this.#pager.element);
  }

  async find(query) {
    const found = await this.#pager.fetch(query);
    fill(
      byId("none"),
      query.q || query.status ? "No thread matches." : "There are no threads yet.",
    );
    return (
      found && {
        ...found,
        rows: forksUnderParents(found.rows.map((row) => overviewRow(row, query.q))),
        counts: new Map(found.counts),
      }
    );
  }

  /** Loads the rows again, and leaves the keyboard on the same thread. */
  async refresh() {
    const focused = document.activeElement.closest("a.thread");
    await this.load();
    if (focused && !focused.isConnected && document.activeElement === document.body)
      [...byId("threads").querySelectorAll("a")]
        .find(({ href }) => href === focused.href)
        ?.focus({ preventScroll: true });
  }
}

class Inbox {
  #pager = new Pager("inbox", () => this.app.attempt(() => this.#load(true)));
  #find = h("input", { type: "search", dir: "auto", placeholder: "Search questions" });
  #rows = h("", { id: "questions", role: "group", ariaLabel: "Open questions" });
  #detail = h(".pane", { id: "question" });
  rows = [];

  constructor(app) {
    this.app = app;
    this.#find.ariaLabel = this.#find.placeholder;
    this.#find.oninput = () => (app.journey.note(), app.attempt(() => this.#load(true)));
    const { waiting, element: pager } = this.#pager;
    pager.hidden = true;
    const list = h(".pane", h(".bar", this.#find), waiting, this.#rows, pager);
    byId("overview").after(h("main", { id: "inbox", hidden: true }, list, this.#detail));
  }

  get address() {
    const { thread, id } = this.question ?? {};
    return { view: "inbox", q: this.#find.value, thread, question: id };
  }

  async open({ q = "", thread, question: id }) {
    this.#find.value = q;
    this.question = thread && id ? new QuestionView(this, thread, id) : undefined;
    byId("inbox").classList.toggle("reading", Boolean(this.question));
    fill(this.#detail, this.question?.element ?? h("p.dim.empty", "Choose a question."));
    this.#mark();
    await this.refresh();
  }

  /** The question in sight is never swapped for another, which a click might then answer. */
  async refresh() {
    await Promise.all([this.question?.refresh(), this.#load()]);
  }

  /** A link to a question, or with none to the list. */
  link(selector, { thread, id } = {}, ...children) {
    return this.app.link(selector, { ...this.address, thread, question: id }, ...children);
  }

  async #load(fromTop = false) {
    const found = await this.#pager.fetch({ q: this.#find.value });
    if (!found) return;
    const focused = this.#rows.contains(document.activeElement) && document.activeElement.href;
    const none = this.#find.value ? "No question matches." : "Nothing waits for an answer.";
    this.rows = found.rows;
    fill(this.#rows, found.total ? this.rows.map((row) => this.#row(row)) : h("p.dim.empty", none));
    this.#mark();
    if (fromTop) this.#rows.scrollTop = 0;
    [...this.#rows.children].find(({ href }) => href === focused)?.focus({ preventScroll: true });
  }

  #row(row) {
    const { thread, node, summary, calls, at } = row;
    const link = this.link(
      "a.asked",
      row,
      h("b", { title: thread }, thread),
      h("time.dim", at && age(at)),
      h(
        "span.summary",
        calls ? isolateQuoted(calls) : `${nodeName(node)} asks ${isolateQuoted(summary)}`,
      ),
    );
    return Object.assign(link, { row });
  }

  #mark() {
    const { thread, id } = this.question ?? {};
    for (const link of this.#rows.querySelectorAll("a"))
      link.ariaCurrent = link.row.thread === thread && link.row.id === id ? "true" : null;
  }
}
