// The middle pane: the thread as steps with their tasks side by side, or as a list of events.

const CARD_WIDTH = 160;
const CARD_HEAD = 30;
const CARD_LABEL = 18;
const CARD_LINE = 22;
const CARD_GAP = 8;
const CARD_LINES = 40; // A task with more events goes on in another card below.
const INDENT = 16;

/** Cuts the blocks into rows: one for a single event, and one for each line of task cards. */
function stepRows(blocks, width) {
  const rows = [];
  for (const block of blocks) {
    if (block.event) {
      rows.push({ block, height: EVENT_HEIGHT + (block.closing ? 4 : 0) });
      continue;
    }
    const tasks = [...block.tasks.values()];
    const fitting = Math.floor((width - nodePath(block.ns).length * INDENT) / CARD_WIDTH);
    const across = Math.max(1, Math.min(tasks.length, fitting));
    const slowest = tasks.reduce((most, task) => Math.max(most, timeTaken(task) ?? 0), 0);
    for (let at = 0; at < tasks.length; at += across) {
      const cards = tasks.slice(at, at + across);
      const longest = Math.max(0, ...cards.map((task) => task.events.length));
      const head = CARD_HEAD + (cards.some((task) => task.sentBy) ? CARD_LABEL : 0);
      for (let from = 0; from < longest || !from; from += CARD_LINES) {
        const height = head + Math.min(CARD_LINES, longest - from) * CARD_LINE + CARD_GAP;
        rows.push({ block, cards, across, slowest, from, head, height, leads: !at && !from });
      }
    }
  }
  return rows;
}

/** For each event: its row, and how far down that row it is. */
function placesIn(rows) {
  const places = new Map();
  rows.forEach(({ block, cards = [], from, head, leads }, index) => {
    const own = block.event ?? (leads && block.plan);
    if (own) places.set(own, [index, 0]);
    for (const task of cards) {
      task.events
        .slice(from, from + CARD_LINES)
        .forEach((event, line) => places.set(event, [index, head + line * CARD_LINE]));
    }
  });
  return places;
}

class Timeline {
  #element = byId("timeline");
  #list = new List(this.#element, () => this.current && markCurrent(this.#element, this.current));

  constructor(app) {
    this.app = app;
    new ResizeObserver(() => {
      if (!this.current || !this.#element.clientWidth || this.#columns() === this.columns) return;
      this.#arrange();
      this.show(this.current);
    }).observe(this.#element);
  }

  /** Lists the thread's events: only `matches`, if there is a filter. */
  list(thread, matches, asSteps) {
    if (thread !== this.thread) this.blocks = groupSteps(storyOf(thread));
    Object.assign(this, { thread, matches, asSteps, events: matches ?? storyOf(thread) });
    this.#element.dataset.empty = this.events.length ? "" : "No event matches.";
    this.#arrange();
  }

  show(event) {
    this.current = event;
    const place = this.asSteps ? this.places.get(event) : [this.events.indexOf(event)];
    this.#list.reveal(...(place ?? [-1]));
    this.count();
  }

  count() {
    const index = this.matches ? this.events.indexOf(this.current) : -1;
    const { length } = this.events;
    const position = index < 0 ? "" : `${digits(index + 1)} of `;
    byId("matches").textContent = this.matches
      ? position + countMatches(length)
      : count(length, "event");
  }

  /** Moves to the next or previous event that passes the filters, and round from the last match. */
  move(direction) {
    const next = neighbour(this.events, this.current, direction);
    this.app.go(next ?? this.matches?.at(direction > 0 ? 0 : -1));
  }

  #columns() {
    return Math.floor((this.#element.clientWidth - 64) / CARD_WIDTH);
  }

  #arrange() {
    this.columns = this.#columns();
    if (!this.asSteps) {
      const line = (event) => this.#line(event, { where: true });
      return this.#list.show(this.events, () => EVENT_HEIGHT, line);
    }
    const blocks = this.matches ? narrowSteps(this.blocks, this.matches) : this.blocks;
    const rows = stepRows(blocks, this.#element.clientWidth - 64);
    this.places = placesIn(rows);
    this.#list.show(
      rows,
      (row) => row.height,
      (row) => this.#stepRow(row),
    );
  }

  #line(event, options) {
    const line = eventLine(event, { ...options, home: this.thread });
    const culprit = event.culprits?.[0];
    const excerpt = showExcerpt("span.detail", this.app.search?.excerpt(event, 12));
    if (excerpt) line.querySelector(".detail").replaceWith(excerpt);
    if (culprit) {
      const onclick = (click) => (click.stopPropagation(), this.app.jump(culprit));
      line
        .querySelector(".title")
        .after(h("button.link.culprit", { onclick }, `in ${blame(culprit)}`));
    }
    return standFor(event, line, () => this.app.go(event));
  }

  #stepRow(row) {
    const { block } = row;
    const path = nodePath(block.ns);
    const element = styled(h(`.row${path.length ? ".nested" : ""}`), {
      "--depth": path.length,
      "--across": row.across ?? 1,
    });
    if (block.event) {
      const line = this.#line(block.event);
      if (path.length && !isBarrier(block.event))
        line.firstChild.after(h("span.place", path.join(" › ")));
      line.classList.add(isBarrier(block.event) ? "barrier" : "single");
      return fill(element, h("span.gutter"), line);
    }
    const number = row.leads && h("span.step", { title: `Step ${block.step}` }, String(block.step));
    if (number && block.plan) standFor(block.plan, number, () => this.app.go(block.plan));
    return fill(
      element,
      h("span.gutter", number),
      h(
        ".cards",
        row.cards.map((task) => this.#card(task, row)),
      ),
    );
  }

  #card(task, { block, slowest, from }) {
    const events = task.events.slice(from, from + CARD_LINES);
    if (from && !events.length) return h("");
    const last = task.all.at(-1);
    const taken = timeTaken(task);
    const label = task.sentBy && labelsOf(task.sentBy).get(task.id);
    const head = h(
      ".head",
      { onclick: () => this.app.go(task.events.at(-1) ?? block.plan), title: nodeName(task.node) },
      h("b", nodeName(task.node)),
      taken !== undefined && h("span.time", duration(taken)),
      label && h("span.sent", { title: label }, label),
    );
    if (block.tasks.size > 1)
      styled(head, { "--share": (taken ?? 0) / (slowest || 1) }).classList.add("metered");
    const card = h(
      ".card",
      head,
      events.map((event) => this.#line(event)),
    );
    card.dataset.phase = last ? phaseAfter(last) : "";
    return card;
  }
}
