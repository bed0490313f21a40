// Ties the views to an address: the overview, one thread at one event, or a comparison.

class App {
  requests = 0;

  constructor(source, about, Table = Overview) {
    Object.assign(this, { source, about });
    this.journey = new Journey(
      () => this.address(),
      (address) => this.open(address),
    );
    this.header = new Header(this, about);
    this.overview = new Table(this, source);
    this.comparison = new Comparison(this);
    this.scrubber = new Scrubber(this);
    this.filters = new Filters(() => this.refilter());
    this.timeline = new Timeline(this);
    this.why = new WhyPanel(this);
    const graph = new GraphView((node) => this.filters.toggleNode(node));
    this.inspector = new Inspector(this);
    this.panes = [this.header, this.scrubber, this.timeline, graph, this.inspector, this.why];
  }

  /** Shows what an address names, or says that there is no such thing. */
  async open(address) {
    const request = ++this.requests;
    const wanted = Object.keys(address).length ? address : this.about.start;
    const id = wanted.thread ?? (wanted.at === undefined ? undefined : this.about.start.thread);
    const ids = [id, wanted.with].filter((each) => each !== undefined);
    const threads = await Promise.all(ids.map((each) => this.source.thread(each)));
    if (request !== this.requests) return; // The reader has gone on.
    try {
      const lost = ids.find((_, at) => !threads[at]);
      if (lost !== undefined) throw new BrokenLink(`This page has no thread ${preview(lost)}.`);
      if (id !== undefined) return this.#openThreads(wanted, ...threads);
      if (wanted.at || wanted.with) throw new BrokenLink("This link does not name its thread.");
      this.switchTo("overview");
      await this.overview.open(wanted, this.thread?.id);
    } catch (error) {
      if (!(error instanceof BrokenLink)) throw error;
      this.showBrokenLink(error);
    }
  }

  showBrokenLink({ message, thread }) {
    const link = (label, address) => h("button", { onclick: () => this.visit(address) }, label);
    this.switchTo("missing");
    fill(
      byId("missing"),
      h("h2", "This link leads nowhere"),
      h("p", message),
      h(
        "p.choices",
        thread && link(`Open ${isolate(thread.id)} at its last event`, { thread: thread.id }),
        link("See all threads", { view: "threads" }),
      ),
    );
  }

  link(selector, address, ...children) {
    const onclick = (click) => {
      if (click.ctrlKey || click.metaKey || click.shiftKey) return; // for a new tab or window
      click.preventDefault();
      this.visit(address);
    };
    return h(selector, { href: fragmentOf(address), onclick }, ...children);
  }

  /** Opens an address in such a way that Back returns. */
  visit(address) {
    this.journey.push(address);
    return this.open(address);
  }

  /** Goes to an event's own thread, with the filters and the key in the Why panel kept. */
  switchThread(address) {
    const { why, "why-ns": ns } = this.why.address;
    return this.visit({ ...address, ...this.filters.address, why: ns ? undefined : why });
  }

  compare(left, right) {
    const sides = { ...addressOf(left), with: right.thread.id, "with-at": right.offset };
    return this.visit({ ...sides, ...this.filters.address });
  }

  /** Moves to an event of the thread that is shown. */
  go(event) {
    if (!event) return;
    this.current = event;
    for (const pane of this.panes) pane.show(event, this.thread);
    this.journey.note();
  }

  /** The same, in such a way that Back returns. */
  jump(event) {
    this.journey.push(this.address());
    this.go(event);
  }

  step(direction, toBarrier) {
    const events = storyOf(this.thread);
    this.go(neighbour(toBarrier ? events.filter(isBarrier) : events, this.current, direction));
  }

  refilter() {
    this.relist();
    this.go(this.current);
  }

  relist() {
    const { filters, thread } = this;
    const { q } = filters.address;
    this.search = q ? new Search(thread.log, q) : undefined;
    const matches = filters.areSet ? findEvents(thread, this.search, filters.address) : undefined;
    this.scrubber.showMatches(matches?.filter((event) => event.thread === thread));
    this.timeline.list(thread, matches, filters.asSteps);
  }

  /** Leaves a comparison or a why chain, for where the reader was before it. */
  escape() {
    if (this.view === "explorer") return this.why.leave();
    if (this.view !== "compare") return;
    const { origin } = this.journey;
    const left = { ...addressOf(this.comparison.sides[0].current), ...this.filters.address };
    return this.visit(origin && !origin.with ? origin : left);
  }

  #openThreads(address, thread, other) {
    const event = locate(thread, address.at, address.in);
    const right = other && locate(other, address["with-at"]);
    const anchor = address["why-at"] && locate(thread, address["why-at"], address["why-in"]);
    Object.assign(this, { thread, current: event });
    this.filters.open(thread, address);
    this.switchTo(right ? "compare" : "explorer");
    if (right) return this.comparison.open(event, right);
    this.why.restore(address.why, address["why-ns"], anchor);
    this.refilter();
  }

  switchTo(view) {
    const wasShown = this.view && this.view !== view;
    this.view = document.body.dataset.view = view;
    for (const main of document.querySelectorAll("main")) main.hidden = main.id !== view;
    byId("scrubber").hidden = view !== "explorer";
    if (view !== "explorer") this.header.showView(view);
    const first = { explorer: "timeline", compare: "leave" }[view];
    if (wasShown && first) byId(first).focus({ preventScroll: true });
  }

  /** The address of what is shown. A broken link has none, and stays as it was written. */
  address() {
    if (this.view === "overview") return { view: "threads", ...this.overview.query };
    if (this.view === "compare") return { ...this.comparison.address, ...this.filters.address };
    if (this.view === "explorer")
      return {
        ...addressOf(this.current, this.thread),
        ...this.filters.address,
        ...this.why.address,
      };
  }
}

/** Starts the page on a source, which may be a promise. */
async function start(coming) {
  try {
    const source = await coming;
    const about = await source.about();
    if (!about.threads)
      return fill(byId("notice"), about.problems.join(" ") || "This log has no events.");
    byId("app").hidden = false;
    const app = new App(source, about);
    listenForKeys(app);
    await app.open(app.journey.address);
    byId("notice").hidden = true;
  } catch (error) {
    byId("app").hidden = true;
    const needs = "It needs a browser from 2024 or later, and a whole file.";
    fill(byId("notice"), `This page could not show the log. ${needs} (${error})`);
    throw error;
  } finally {
    byId("notice").ariaBusy = null;
  }
}
