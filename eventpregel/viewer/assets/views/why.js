// The panel that shows a key's chain of causes.

const LINKS_AT_ONCE = 25;

const VIA = { edge: "edge from", router: "router of", command: "command from" };

function triggerText([via, source, , isSend]) {
  if (via === "channel") {
    const join = joins.get(source);
    return join ? `the join of ${join.sources.join(", ")}` : `a write to ${source}`;
  }
  if (via === "input" || source === START) return "the input";
  if (!source) return "the caller's command";
  return isSend ? `a Send from ${source}` : `the ${VIA[via]} ${source}`;
}

/**
 * The panel explains the key as of the chosen event, and so changes as the reader moves. Once a
 * link in the chain is followed, it stays with the event that the reader left: its `anchor`.
 */
class WhyPanel {
  #element = byId("why");
  #back = h("button.link", { onclick: () => this.leave() });
  #explained;

  constructor(app) {
    this.app = app;
  }

  get address() {
    const { at, in: ancestor } = this.anchor ? addressOf(this.anchor, this.app.thread) : {};
    return { why: this.key, "why-ns": this.ns, "why-at": at, "why-in": ancestor };
  }

  restore(key, ns = "", anchor = undefined) {
    Object.assign(this, { key, ns, anchor });
    this.#explained = undefined;
    this.#element.hidden = key === undefined;
  }

  open(key, ns) {
    const { app } = this;
    if (this.key === undefined || this.anchor) app.jump(app.current);
    this.restore(key, ns);
    this.show(app.current);
    app.journey.note();
    this.#element.focus();
  }

  show(event) {
    if (this.key === undefined) return;
    const asOf = this.anchor ?? event;
    if (this.ns && this.ns !== asOf.ns) return this.restore();
    const slot = asOf.log.state(this.ns ? asOf.inner : asOf.state).get(this.key);
    const explained = [this.app.thread, slot?.value, slot?.barrier];
    if (!this.#explained?.every((part, at) => part === explained[at]))
      this.#explain(asOf.log, slot);
    this.#explained = explained;
    fill(this.#back, `Back to ${placeOf(asOf)}`).hidden = !this.anchor;
    markCurrent(this.#element, event);
  }

  /** Closes the panel, and returns to where the reader was before following the chain. */
  leave() {
    if (this.anchor) this.app.jump(this.anchor);
    this.close();
  }

  close() {
    if (this.key === undefined) return;
    this.restore();
    this.app.journey.note();
    byId("inspector").focus();
  }

  #explain(log, slot) {
    const { key } = this;
    const close = h("button.quiet", { onclick: () => this.close() }, "Close");
    const lack = slot
      ? "Nothing has written it. This is its initial value."
      : "It has no value here.";
    const line = (event) => {
      const element = eventLine(event, { where: true, home: this.app.thread, tag: "button" });
      return standFor(event, element, () => this.#follow(event));
    };
    const written = ({ event, wrote }) => {
      const value = wrote ? valueIn(event, "write", key) : undefined;
      return value === undefined ? [] : [preview(value)];
    };
    fill(
      this.#element,
      h(".bar", h("h2", "Why"), h("code", key), h("span.spacer"), this.#back, close),
      slot && h(".entry", h("span.leaf", preview(log.values.get(slot.value)))),
      slot?.barrier
        ? showChain(causes(slot.barrier, key, slot.ns), line, written)
        : h("p.dim", lack),
    ).scrollTop = 0;
  }

  #follow(event) {
    const { app } = this;
    if (!this.anchor) {
      app.jump(app.current);
      this.anchor = app.current;
    }
    app.go(event);
  }
}

/** `lineOf` makes the line of an event, and `writtenBy` what is shown under that of a link. */
function showChain(chain, lineOf, writtenBy) {
  const show = (link) => {
    const { event, wrote, used, triggers } = link;
    const reasons = [...new Set(triggers.map(triggerText))].join(" and ");
    return h(
      wrote ? "li.writer" : "li",
      lineOf(event),
      writtenBy(link).map((text) => h(".written", text)),
      used.length > 0 &&
        h(
          ".used",
          paged(used.length, 0, (index) => lineOf(used[index])),
        ),
      h(
        ".about",
        reasons && ["triggered by ", h("span.triggers", reasons)],
        h("time", clock(event.at)),
      ),
    );
  };
  const from = (start) => {
    const stop = start + LINKS_AT_ONCE;
    const rest = chain.length - stop;
    return [
      chain.slice(start, stop).map(show),
      rest > 0 && expander(count(rest, "earlier cause"), () => from(stop)),
    ];
  };
  return h("ol.chain", from(0));
}
