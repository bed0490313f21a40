// The panel that shows a key's chain of causes.

const LINKS_AT_ONCE = 25;

function triggerText([via, source]) {
  if (via === "input") return "the input";
  if (via === "channel") return source.startsWith("join:") ? "a join" : `channel ${source}`;
  return source ? `${via === "edge" ? "an" : "a"} ${via} from ${nodeName(source)}` : `a ${via}`;
}

class WhyPanel {
  #element = byId("why");

  constructor(log, go) {
    Object.assign(this, { log, go });
  }

  open(key, { value, barrier }) {
    const close = h("button.quiet", { onclick: () => this.close() }, "Close");
    fill(
      this.#element,
      h(".bar", h("h2", "Why"), h("code", key), h("span.spacer"), close),
      h(".entry", h("span.leaf", preview(this.log.values.get(value)))),
      barrier ? h("ol.chain", this.#links(causes(barrier, key), key)) : h("p.dim", "Nothing has written it. This is its initial value."),
    );
    this.#element.hidden = false;
    this.#element.scrollTop = 0;
    this.#element.focus();
    this.show(this.current);
  }

  show(event) {
    this.current = event;
    markCurrent(this.#element, event);
  }

  close() {
    if (this.#element.hidden) return;
    this.#element.hidden = true;
    byId("inspector").focus();
  }

  #links(chain, key) {
    const links = [];
    while (links.length < LINKS_AT_ONCE) {
      const { value, done } = chain.next();
      if (done) return links;
      links.push(this.#link(value, key));
    }
    return [links, expander("Further back", () => this.#links(chain, key))];
  }

  #link({ event, wrote, used, triggers }, key) {
    const line = (each) => standFor(each, eventLine(this.log, each, { where: true, tag: "button" }), this.go);
    const written = wrote ? this.log.value(event, "write", key) : undefined;
    const notes = [
      event.thread !== this.current.thread && `in ${event.thread.name}`,
      clock(event.at),
      triggers.length > 0 && `triggered by ${listed(new Set(triggers.map(triggerText)))}`,
    ];
    return h(
      wrote ? "li.writer" : "li",
      line(event),
      written !== undefined && h(".written", preview(written)),
      used.length > 0 && h(".used", paged(used.length, 0, (index) => line(used[index]))),
      h(".about", notes.filter(Boolean).join(" · ")),
    );
  }
}
