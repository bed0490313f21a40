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

class WhyPanel {
  #element = byId("why");

  constructor(log, go) {
    Object.assign(this, { log, go });
  }

  open(key, { value, barrier, ns }) {
    const close = h("button.quiet", { onclick: () => this.close() }, "Close");
    fill(
      this.#element,
      h(".bar", h("h2", "Why"), h("code", key), h("span.spacer"), close),
      h(".entry", h("span.leaf", preview(this.log.values.get(value)))),
      barrier
        ? h("ol.chain", this.#links(causes(this.log, barrier, key, ns), key))
        : h("p.dim", "Nothing has written it. This is its initial value."),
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
    const rest = chain.slice(LINKS_AT_ONCE);
    return [
      chain.slice(0, LINKS_AT_ONCE).map((link) => this.#link(link, key)),
      rest.length > 0 &&
        expander(count(rest.length, "earlier cause"), () => this.#links(rest, key)),
    ];
  }

  #link({ event, wrote, used, triggers }, key) {
    const line = (each) => {
      const element = standFor(
        each,
        eventLine(this.log, each, { where: true, tag: "button" }),
        this.go,
      );
      element.dataset.thread = each.thread.name;
      if (each.thread !== this.current.thread)
        element.append(h("span.time", `in ${each.thread.name}`));
      return element;
    };
    const written = wrote ? this.log.value(event, "write", key) : undefined;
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
