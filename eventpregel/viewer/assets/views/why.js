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
    fill(
      this.#element,
      h(".bar", h("h2", "Why"), h("code", key), h("span.spacer"), this.#back, close),
      slot && h(".entry", h("span.leaf", preview(log.values.get(slot.value)))),
      slot?.barrier
        ? h("ol.chain", this.#links(causes(slot.barrier, key, slot.ns), key))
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

  #links(chain, key) {
    const rest = chain.slice(LINKS_AT_ONCE);
    return [
      chain.slice(0, LINKS_AT_ONCE).map((link) => this.#link(link, key)),
      rest.length > 0 &&
        expander(count(rest.length, "earlier cause"), () => this.#links(rest, key)),
    ];
  }

  #link({ event, wrote, used, triggers }, key) {
    const line = (each) => {
      const element = eventLine(each, { where: true, home: this.app.thread, tag: "button" });
      return standFor(each, element, () => this.#follow(each));
    };
    const written = wrote ? valueIn(event, "write", key) : undefined;
    const reasons = [...new Set(triggers.map(triggerText))].join(" and ");
    return h(
      wrote ? "li.writer" : "li",
      line(event),
      written !== undefined && h(".written", preview(written)),
      used.length > 0 &&
        h(
          ".used",
          paged(used.length, 0, (index) => line(used[index])),
        ),
      h(
        ".about",
        reasons && ["triggered by ", h("span.triggers", reasons)],
        h("time", clock(event.at)),
      ),
    );
  }
}
