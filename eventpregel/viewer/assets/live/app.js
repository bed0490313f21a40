// The viewer's app, with an inbox, and kept up with the log.

const PAUSES = { explorer: 400, inbox: 1000, overview: 2000 };

class LiveApp extends App {
  #trouble = h("p.bad", { id: "trouble", role: "alert", hidden: true });
  #answer = h("span");
  #opening = 0;

  constructor(about) {
    super(new LiveSource(about), { ...about, start: {} }, LiveOverview);
    this.inbox = new Inbox(this);
    const badge = h("b", { id: "badge", hidden: true });
    this.tabs = {
      overview: this.link("a.tab", { view: "threads" }, "Threads"),
      inbox: this.link("a.tab", { view: "inbox" }, "Inbox", badge),
    };
    const who = { id: "caller", title: "Sign out", onclick: signOut };
    byId("trail").before(h("nav", { id: "tabs" }, Object.values(this.tabs)));
    byId("place").append(this.#answer);
    byId("scrubber").before(this.#trouble);
    if (sessionStorage.getItem(BASE))
      byId("theme").before(h("button.quiet", who, `Sign out ${isolate(about.caller)}`));
    poll(
      () => this.#opening || this.attempt(() => this.#refresh()),
      () => PAUSES[this.view] ?? PAUSES.overview,
    );
  }

  /** Does something that asks the server, and says so if what is shown may be out of date. */
  async attempt(work) {
    try {
      await work();
      this.#trouble.hidden = true;
    } catch (error) {
      if (!(error instanceof Refusal)) return reportError(error);
      fill(this.#trouble, `${error.message} This page may be out of date.`).hidden = false;
    }
  }

  async open(address) {
    const request = this.requests + 1;
    this.#opening++;
    await this.attempt(async () => {
      if (address.thread === undefined) this.source.forget();
      if (address.view === "inbox") {
        this.requests++;
        this.switchTo("inbox");
        return this.inbox.open(address);
      }
      try {
        await super.open(address);
        if (this.view === "explorer") this.#frame();
      } catch (error) {
        if (request !== this.requests) return;
        if (!(error instanceof Refusal) || address.thread === undefined) throw error;
        this.showBrokenLink(error);
      }
    });
    this.#opening--;
  }

  switchTo(view) {
    super.switchTo(view);
    for (const [name, tab] of Object.entries(this.tabs))
      tab.ariaCurrent = name === view ? "page" : null;
  }

  address() {
    return this.view === "inbox" ? this.inbox.address : super.address();
  }

  async #refresh() {
    if (this.view === "overview") return this.overview.refresh();
    if (this.view === "inbox") return this.inbox.refresh();
    if (this.view !== "explorer") return;
    const { requests, thread: old } = this;
    const thread = await this.source.thread(old.id);
    if (requests === this.requests && thread !== old) this.#grow(old, thread);
  }

  /** A reader at the last event goes on to the new last. Any other is left undisturbed. */
  #grow(old, thread) {
    const same = (event) => event && thread.log.event(event.thread.name, event.offset);
    const isInSight = this.filters.areSet || byId("timeline").querySelector("[aria-current]");
    const follows = this.current === old.events.at(-1) && isInSight && !this.why.anchor;
    const current = (!follows && same(this.current)) || thread.events.at(-1);
    const hasMoved = current !== this.current;
    Object.assign(this, { thread, current });
    this.why.anchor = same(this.why.anchor);
    // Offering the choices anew would close a menu that the reader has open.
    if (!document.activeElement.closest("#filters"))
      this.filters.open(thread, this.filters.address);
    this.relist();
    this.#frame();
    if (hasMoved) return this.go(current);
    for (const pane of [this.header, this.scrubber]) pane.show(current, thread);
    this.timeline.count();
  }

  #frame() {
    const { id, waiting = [], log } = this.thread;
    const label = this.about.answers ? "Answer" : "See the question";
    const address = { view: "inbox", thread: id, question: waiting[0]?.id };
    fill(this.#answer, waiting.length > 0 && this.link("a", address, label));
    showVerdict({ ...log.data.verdict, isLive: true });
  }
}
