// The middle pane: the thread as steps with their tasks side by side, or as a filtered list.

const CARD_WIDTH = 150;
const CARD_HEAD = 30;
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
      for (let from = 0; from < longest || !from; from += CARD_LINES) {
        const height = CARD_HEAD + Math.min(CARD_LINES, longest - from) * CARD_LINE + CARD_GAP;
        rows.push({ block, cards, across, slowest, from, height, leads: !at && !from });
      }
    }
  }
  return rows;
}

/** For each offset: its row, and how far down that row it is. */
function placesIn(rows, length) {
  const [row, within] = [new Int32Array(length), new Int32Array(length)];
  rows.forEach(({ block, cards = [], from, leads }, index) => {
    const own = block.event ?? (leads && block.plan);
    if (own) row[own.offset] = index;
    for (const task of cards) {
      task.events.slice(from, from + CARD_LINES).forEach(({ offset }, line) => {
        row[offset] = index;
        within[offset] = CARD_HEAD + line * CARD_LINE;
      });
    }
  });
  return { row, within };
}

class Timeline {
  #element = byId("timeline");
  #list = new List(this.#element, () => this.current && markCurrent(this.#element, this.current));
  #controls = {
    text: byId("search"),
    kind: byId("kind"),
    node: byId("node"),
    actor: byId("actor"),
  };

  constructor(log, go, onMatches) {
    Object.assign(this, { log, go, onMatches, asSteps: true });
    for (const control of Object.values(this.#controls)) control.oninput = () => this.#filter();
    byId("as-steps").onclick = () => this.#arrange(true);
    byId("as-events").onclick = () => this.#arrange(false);
    byId("clear").onclick = () => {
      for (const control of Object.values(this.#controls)) control.value = "";
      this.#filter();
      this.#element.focus();
    };
    new ResizeObserver(() => {
      if (this.thread && this.#element.clientWidth && this.#columns() !== this.columns)
        this.#arrange(this.asSteps);
    }).observe(this.#element);
  }

  show(event) {
    this.current = event;
    if (event.thread !== this.thread) this.#open(event.thread);
    else this.#reveal();
  }

  showNode(node) {
    this.#controls.node.value = this.#controls.node.value === node ? "" : node;
    this.#filter();
  }

  /** Moves to the next or previous event that passes the filters. */
  move(direction) {
    this.go(neighbour(this.matches, this.current, direction));
  }

  #open(thread) {
    this.thread = thread;
    this.blocks = groupSteps(thread);
    const distinct = (pick) => [...new Set(thread.events.map(pick))].filter(Boolean).sort();
    const offer = (select, all, values) =>
      fill(
        select,
        option("", all),
        values.map((value) => option(value)),
      );
    const nodes = new Set([
      ...distinct((event) => event.node),
      ...distinct((event) => nodePath(event.ns).at(-1)),
    ]);
    offer(this.#controls.kind, "All kinds", [
      ...KIND_GROUPS.keys(),
      ...distinct((event) => event.kind),
    ]);
    offer(this.#controls.node, "All nodes", [...nodes]);
    offer(
      this.#controls.actor,
      "All actors",
      distinct((event) => actorOf(this.log, event)),
    );
    this.#filter(this.asSteps);
  }

  #filter(asSteps = true) {
    const query = Object.fromEntries(
      Object.entries(this.#controls).map(([name, { value }]) => [name, value]),
    );
    const filtered = Object.values(query).some(Boolean);
    this.matches = filtered ? findEvents(this.log, this.thread, query) : this.thread.events;
    const total = count(this.thread.count, "event");
    byId("matches").textContent = filtered ? `${digits(this.matches.length)} of ${total}` : total;
    byId("clear").hidden = !filtered;
    this.onMatches(filtered ? this.matches : undefined);
    this.#arrange(asSteps && !filtered);
  }

  #columns() {
    return Math.floor((this.#element.clientWidth - 64) / CARD_WIDTH);
  }

  #arrange(asSteps) {
    Object.assign(this, { asSteps, columns: this.#columns() });
    byId("as-steps").ariaPressed = String(asSteps);
    byId("as-events").ariaPressed = String(!asSteps);
    if (asSteps) {
      const rows = stepRows(this.blocks, this.#element.clientWidth - 64);
      this.places = placesIn(rows, this.thread.count);
      this.#list.show(
        rows,
        (row) => row.height,
        (row) => this.#stepRow(row),
      );
    } else {
      this.#list.show(
        this.matches,
        () => EVENT_HEIGHT,
        (event) => this.#line(event, { where: true }),
      );
    }
    this.#reveal();
  }

  #reveal() {
    const { offset } = this.current;
    if (this.asSteps) this.#list.reveal(this.places.row[offset], this.places.within[offset]);
    else this.#list.reveal(this.matches.indexOf(this.current));
  }

  #line(event, options) {
    return standFor(event, eventLine(this.log, event, options), this.go);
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
    if (number && block.plan) standFor(block.plan, number, this.go);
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
    const last = task.events.at(-1);
    const taken = timeTaken(task);
    const head = h(
      ".head",
      { onclick: () => this.go(last ?? block.plan), title: nodeName(task.node) },
      h("b", nodeName(task.node)),
      h("span.detail", task.sent !== undefined && previewBare(this.log.values.get(task.sent))),
      taken !== undefined && h("span.time", duration(taken)),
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
