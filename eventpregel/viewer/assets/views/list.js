// A scrolling list that builds only the rows in sight, and the row that shows one event.

const OVERSCAN = 200;
const EVENT_HEIGHT = 26;

class List {
  #sheet = h(".sheet");
  #tops = [0];
  #built = new Map();

  /** `decorate` is called whenever rows have been built. */
  constructor(element, decorate = () => {}) {
    Object.assign(this, { element, decorate });
    element.append(this.#sheet);
    element.addEventListener("scroll", () => this.#draw());
    new ResizeObserver(() => this.#draw()).observe(element);
  }

  show(rows, heightOf, build) {
    Object.assign(this, { rows, build });
    this.#tops = new Float64Array(rows.length + 1);
    rows.forEach((row, index) => (this.#tops[index + 1] = this.#tops[index] + heightOf(row)));
    this.#built.clear();
    fill(this.#sheet).style.height = `${this.#tops.at(-1)}px`;
    this.#draw();
  }

  /** Scrolls as little as brings into view the point `within` pixels down a row. */
  reveal(index, within = 0) {
    const { element } = this;
    if (index >= 0) {
      const y = this.#tops[index] + within;
      const margin = Math.min(90, element.clientHeight / 3);
      element.scrollTop = Math.min(
        y - margin,
        Math.max(element.scrollTop, y + margin + EVENT_HEIGHT - element.clientHeight),
      );
    }
    this.#draw();
  }

  #draw() {
    if (!this.rows) return;
    const { scrollTop, clientHeight } = this.element;
    const rowAt = (y) => bisect(this.rows.length, (index) => this.#tops[index + 1] > y);
    const first = rowAt(scrollTop - OVERSCAN);
    const last = Math.min(rowAt(scrollTop + clientHeight + OVERSCAN), this.rows.length - 1);
    for (const [index, row] of this.#built) {
      if (index < first || index > last) (this.#built.delete(index), row.remove());
    }
    for (let index = last, next = null; index >= first; next = this.#built.get(index--)) {
      if (this.#built.has(index)) continue;
      const [top, bottom] = this.#tops.subarray(index, index + 2);
      const row = styled(this.build(this.rows[index], index), {
        top: `${top}px`,
        height: `${bottom - top}px`,
      });
      this.#built.set(index, this.#sheet.insertBefore(row, next));
    }
    this.decorate();
  }
}

/** The first index below `length` that passes a test which, once passed, stays passed. */
function bisect(length, test) {
  let [low, high] = [0, length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (test(middle)) high = middle;
    else low = middle + 1;
  }
  return low;
}

/** Makes an element stand for an event: a click chooses it, and `markCurrent` marks it. */
function standFor(event, element, choose) {
  element.event = event;
  element.dataset.offset = event.offset;
  element.dataset.thread = event.thread.name;
  element.onclick = () => choose(event);
  return element;
}

function markCurrent(container, current) {
  for (const element of container.querySelectorAll("[data-offset]")) {
    element.ariaCurrent = element.event === current ? "true" : null;
    element.classList.toggle("later", element.event.number > current.number);
  }
}

/** An event in one line. `where` adds its node, and its thread if that is not `home`. */
function eventLine(event, { where = false, home = event.thread, tag = "" } = {}) {
  const { tone, sign, title, detail } = describe(event);
  const actor = actorOf(event);
  const place = where && pathOf(event);
  const label = where && taskLabel(event);
  return h(
    `${tag}.line.${tone}`,
    {
      title: `${event.offset}: ${[title, actor && `(${actor})`, label, detail].filter(Boolean).join(" ")}`,
    },
    where && h("span.offset", String(event.offset)),
    h("span.sign", { ariaHidden: "true" }, sign),
    place && h("span.place", place),
    label && h("span.sent", label),
    h("span.title", title),
    actor && h("span.actor", actor),
    h("span.detail", detail),
    event.divergences && h("span.pill.bad", "diverged"),
    event.ms !== undefined &&
      (where || event.kind === "effect_finished") &&
      h("span.time", duration(event.ms)),
    event.thread !== home &&
      (where || !event.task) &&
      h("span.origin", `in ${isolate(event.thread.name)}`),
  );
}

/** What `Search.excerpt` found, if anything. */
function showExcerpt(selector, pieces) {
  if (!pieces) return;
  const [before, match, after] = pieces.map((piece) => new Text(piece));
  return h(selector, { dir: directionOf(pieces.join("")) }, before, h("mark", match), after);
}

/** The neighbour of `current` in a list of events, which need not hold it. */
function neighbour(events, current, direction) {
  const after = bisect(events.length, (index) => events[index].number > current.number);
  return direction > 0 ? events[after] : events[after - (events[after - 1] === current ? 2 : 1)];
}
