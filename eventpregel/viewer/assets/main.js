// Ties the panes to one chosen event, the URL's fragment and the keyboard.

// Browsers limit how often a page may change its URL, and scrubbing would pass the limit.
const ADDRESS_DELAY = 150;

class App {
  constructor(log) {
    this.log = log;
    const go = (event) => event && this.go(event);
    const scrubber = new Scrubber(go, divergentEvent(log));
    this.comparison = new Comparison(log, growBranches(log), {
      go,
      onChange: () => this.#noteAddress(),
    });
    this.timeline = new Timeline(log, go, (matches) => scrubber.showMatches(matches));
    this.why = new WhyPanel(log, go);
    const compare = (a, b) => (this.comparison.open(a, b), byId("leave").focus());
    this.panes = [
      new Header(log, {
        go: (event) => (this.comparison.close(), go(event)),
        compare,
        onTheme: () => scrubber.paint(),
      }),
      scrubber,
      this.timeline,
      new GraphView(log, (node) => this.timeline.showNode(node)),
      new Inspector(log, go, (key, slot) => this.why.open(key, slot)),
      this.why,
    ];
    addEventListener("hashchange", () => this.followAddress());
    addEventListener("keydown", (press) => this.#onKey(press));
  }

  go(event) {
    this.current = event;
    for (const pane of this.panes) pane.show(event);
    this.#noteAddress();
  }

  followAddress() {
    const { log } = this;
    const wanted = new URLSearchParams(location.hash.slice(1));
    const readable = [
      log.threads.get(wanted.get("thread")),
      log.threads.get(log.data.thread),
      ...log.threads.values(),
    ];
    const thread = readable.find((each) => each?.count);
    const divergent = !wanted.has("thread") && divergentEvent(log);
    const offset = /^\d+$/.test(wanted.get("at")) ? Number(wanted.get("at")) : undefined;
    const other = log.event(wanted.get("with"), Number(wanted.get("with-at")));
    this.comparison.close();
    this.go(thread.events[offset] ?? (divergent || thread.events.at(-1)));
    if (other) this.comparison.open(this.current.branch, other.branch);
  }

  #noteAddress() {
    clearTimeout(this.timer);
    this.timer = setTimeout(() => {
      const [first, second] = this.comparison.pair?.map((branch) => branch.last) ?? [this.current];
      const address = { thread: first.thread.name, at: first.offset };
      if (second) Object.assign(address, { with: second.thread.name, "with-at": second.offset });
      history.replaceState(null, "", `#${new URLSearchParams(address)}`);
    }, ADDRESS_DELAY);
  }

  #onKey(press) {
    if (press.ctrlKey || press.metaKey || press.altKey || document.querySelector(":popover-open"))
      return;
    const action = this.#actionFor(press);
    if (!action) return;
    press.preventDefault();
    action();
  }

  #actionFor({ key, shiftKey, target }) {
    if (target.id === "search") {
      return {
        Enter: () => this.timeline.move(shiftKey ? -1 : 1),
        Escape: () => byId("timeline").focus(),
      }[key];
    }
    if (key === "Escape")
      return () => (this.comparison.pair ? this.comparison.close() : this.why.close());
    if (this.comparison.pair || target.matches("select, #offset")) return;
    const { events } = this.current.thread;
    const move = (direction) => () =>
      this.go(
        neighbour(shiftKey ? events.filter(isBarrier) : events, this.current, direction) ??
          this.current,
      );
    const inList = target.id === "timeline";
    return {
      ArrowLeft: move(-1),
      ArrowRight: move(1),
      ArrowUp: inList && (() => this.timeline.move(-1)),
      ArrowDown: inList && (() => this.timeline.move(1)),
      Home: () => this.go(events[0]),
      End: () => this.go(events.at(-1)),
      n: () => this.timeline.move(1),
      p: () => this.timeline.move(-1),
      "/": () => byId("search").focus(),
      "?": () => byId("keys").showPopover(),
    }[key];
  }
}

async function start() {
  const log = new Log(await unpack(byId("data").textContent));
  if (!log.data.events.length) {
    fill(byId("notice"), log.data.problems.join(" ") || "This log has no events.");
    return;
  }
  byId("app").hidden = false;
  new App(log).followAddress();
  byId("notice").hidden = true;
}

start()
  .catch((error) => {
    byId("app").hidden = true;
    fill(
      byId("notice"),
      `This page could not show the log. It needs a browser from 2024 or later, and a whole file. (${error})`,
    );
    throw error;
  })
  .finally(() => (byId("notice").ariaBusy = null));
