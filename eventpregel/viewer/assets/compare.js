// Two branches side by side: their events from where they part, and their states key by key.

class Side {
  constructor(element, log, branches, { onBranch, onEvent }) {
    Object.assign(this, { log, onEvent });
    this.select = fill(
      element.querySelector("select"),
      branches.map(({ name }, index) => option(index, name)),
    );
    this.select.onchange = onBranch;
    const events = element.querySelector(".events");
    this.list = new List(events, () => markCurrent(events, this.current));
    events.onkeydown = (press) => {
      const direction = { ArrowUp: -1, ArrowDown: 1 }[press.key];
      if (!direction) return;
      press.preventDefault();
      this.choose(neighbour(this.events, this.current, direction) ?? this.current);
    };
  }

  open(events, tip) {
    Object.assign(this, { events, current: tip });
    const line = (event) =>
      standFor(event, eventLine(this.log, event, { where: true }), () => this.choose(event));
    this.list.show(events, () => EVENT_HEIGHT, line);
    this.list.reveal(0);
  }

  choose(event) {
    this.current = event;
    this.list.reveal(this.events.indexOf(event));
    this.onEvent();
  }
}

class Comparison {
  constructor(log, branches, { go, onChange }) {
    Object.assign(this, { log, branches, go, onChange });
    byId("leave").onclick = () => this.close();
  }

  open(a, b) {
    const hooks = {
      onBranch: () => this.open(...this.sides.map(({ select }) => this.branches[select.value])),
      onEvent: () => this.#showStates(),
    };
    this.sides ??= [...document.querySelectorAll(".side")].map(
      (side) => new Side(side, this.log, this.branches, hooks),
    );
    this.#switchTo([a, b]);
    const { shared, sides } = parting(a.last, b.last);
    const link =
      shared &&
      h("button.link", { onclick: () => (this.close(), this.go(shared)) }, placeOf(shared));
    fill(byId("parting"), shared ? ["They part after ", link] : "They share no event.");
    [a, b].forEach((branch, index) => {
      this.sides[index].select.value = this.branches.indexOf(branch);
      this.sides[index].open(sides[index], branch.last);
    });
    this.#showStates();
  }

  close() {
    if (!this.pair) return;
    this.#switchTo(undefined);
    byId("timeline").focus();
  }

  #switchTo(pair) {
    this.pair = pair;
    byId("compare").hidden = !pair;
    byId("explorer").hidden = byId("scrubber").hidden = Boolean(pair);
    this.onChange();
  }

  #showStates() {
    const trees = this.sides.map(({ current }) =>
      treeOfState(this.log, this.log.state(current.state)),
    );
    const keys = [...new Set(trees.flatMap((tree) => [...tree.keys()]))];
    const differs = (key) => !sameTree(trees[0].get(key), trees[1].get(key));
    const cell = (key, index) => {
      const [mine, theirs] = [trees[index].get(key), trees[1 - index].get(key)];
      const value =
        mine === undefined ? h("span.dim", "no value") : showValue(mine, { tree: theirs });
      return h(".entry", h("span.label", key), value);
    };
    const row = (key) => h(differs(key) ? ".pair.differs" : ".pair", cell(key, 0), cell(key, 1));
    const same = keys.filter((key) => !differs(key));
    fill(
      byId("differences"),
      h(
        ".pair.titles",
        this.sides.map(({ current }) =>
          h(".bar", h("h2", "State"), h("span.dim", placeOf(current))),
        ),
      ),
      keys.filter(differs).map(row),
      same.length > 0 &&
        expander(`${count(same.length, "key")} the same: ${listed(same)}`, () => same.map(row)),
    );
  }
}
