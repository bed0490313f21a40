// The slider, over a map of where the thread's notable events are.

// Later tones are painted over earlier ones, and taller.
const MARKS = new Map([
  ["effect", 8],
  ["edit", 14],
  ["ask", 14],
  ["warn", 14],
  ["bad", 18],
]);
const THUMB = 12;

class Scrubber {
  #slider = byId("slider");
  #offset = byId("offset");
  #canvas = byId("marks");

  constructor(app) {
    const to = (offset) => app.go(this.thread.events[offset]);
    this.#slider.oninput = () => to(this.#slider.valueAsNumber);
    this.#offset.onchange = () => {
      const typed = Math.round(this.#offset.valueAsNumber);
      to(
        Number.isNaN(typed)
          ? this.current.offset
          : Math.max(0, Math.min(typed, this.thread.count - 1)),
      );
    };
    byId("back").onclick = () => app.step(-1);
    byId("forward").onclick = () => app.step(1);
    new ResizeObserver(() => this.paint()).observe(this.#canvas);
  }

  show(event, thread) {
    this.current = event;
    if (thread !== this.thread) {
      this.thread = thread;
      this.#slider.max = this.#offset.max = thread.count - 1;
      this.paint();
    }
    const isOwn = event.thread === thread;
    byId("last").textContent = isOwn
      ? `of ${thread.count - 1}`
      : `in ${isolate(event.thread.name)}`;
    this.#offset.value = event.offset;
    this.#slider.value = isOwn ? event.offset : 0;
    this.#slider.ariaValueText = `${event.offset}: ${outline(event).title}`;
  }

  showMatches(matches) {
    this.matches = matches;
    this.paint();
  }

  paint() {
    const { clientWidth: width, clientHeight: height } = this.#canvas;
    if (!this.thread || !width) return;
    Object.assign(this.#canvas, {
      width: width * devicePixelRatio,
      height: height * devicePixelRatio,
    });
    const context = this.#canvas.getContext("2d");
    context.scale(devicePixelRatio, devicePixelRatio);
    const columns = (events) =>
      new Set(
        events.map(({ offset }) =>
          Math.round(THUMB / 2 + (offset * (width - THUMB)) / (this.thread.count - 1 || 1)),
        ),
      );
    const mark = (events, tone, tall) => {
      // A canvas cannot read a CSS variable that holds two colours, so an element resolves it.
      context.fillStyle = getComputedStyle(styled(this.#canvas, { color: `var(--${tone})` })).color;
      for (const x of columns(events)) context.fillRect(x - 1.5, (height - tall) / 2, 3, tall);
    };
    if (this.matches) return mark(this.matches, "accent", 14);
    this.thread.byTone ??= Map.groupBy(this.thread.events, (event) => outline(event).tone);
    for (const [tone, tall] of MARKS) mark(this.thread.byTone.get(tone) ?? [], tone, tall);
    mark(
      this.thread.log.divergent.filter((event) => event.thread === this.thread),
      "bad",
      height,
    );
  }
}
