// Two branches side by side: their events from where they part, and their states key by key.

class Side {
  constructor(element, { onBranch, onEvent }) {
    this.onEvent = onEvent;
    this.select = element.querySelector("select");
    this.select.onchange = () => onBranch(this, this.branches[this.select.value]);
    const events = element.querySelector(".events");
    this.list = new List(events, () => markCurrent(events, this.current));
    events.onkeydown = (press) => {
      const direction = { ArrowUp: -1, ArrowDown: 1 }[press.key];
      if (!direction) return;
      press.preventDefault();
      this.choose(neighbour(this.events, this.current, direction) ?? this.current);
    };
  }

  open(branches, events, current) {
    Object.assign(this, { branches, events, current });
    const label = ({ name, first: { thread } }) => thread.id + name.slice(thread.name.length);
    fill(
      this.select,
      branches.map((branch, index) => option(index, label(branch))),
    );
    this.select.value = branches.indexOf(current.branch);
    const line = (event) => {
      const element = eventLine(event, { where: true, home: current.thread });
      return standFor(event, element, () => this.choose(event));
    };
    this.list.show(events, () => EVENT_HEIGHT, line);
    this.list.reveal(current === events.at(-1) ? 0 : Math.max(0, events.indexOf(current)));
  }

  choose(event) {
    this.current = event;
    this.list.reveal(this.events.indexOf(event));
    this.onEvent();
  }
}

class Comparison {
  constructor(app) {
    this.app = app;
    const hooks = {
      onBranch: (changed, branch) =>
        this.open(...this.sides.map((side) => (side === changed ? branch.last : side.current))),
      onEvent: () => this.#showStates(),
    };
    this.sides = [...document.querySelectorAll(".side")].map((side) => new Side(side, hooks));
    byId("leave").onclick = () => app.escape();
  }

  get address() {
    const [left, right] = this.sides.map((side) => side.current);
    return { ...addressOf(left), with: right.thread.id, "with-at": right.offset };
  }

  /** Compares the branches of two events, as of those events. */
  open(...chosen) {
    const branches = [...new Set(chosen.map((event) => event.log))].flatMap((log) => log.branches);
    const { shared, sides } = parting(...chosen.map((event) => event.branch.last));
    const onclick = () => this.app.switchThread(addressOf(shared));
    const link = shared && h("button.link", { onclick }, placeOf(shared));
    fill(byId("parting"), shared ? ["They part after ", link] : "They share no event.");
    chosen.forEach((event, index) => this.sides[index].open(branches, sides[index], event));
    this.#showStates();
  }

  #toEnds() {
    this.open(...this.sides.map(({ current }) => current.branch.last));
    byId("differences").focus();
  }

  #showStates() {
    this.app.journey.note();
    const trees = this.sides.map(({ current: { log, state } }) =>
      treeOfState(log, log.state(state)),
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
    const atEnds = this.sides.every(({ current }) => current === current.branch.last);
    const same = keys.filter((key) => !differs(key));
    fill(
      byId("differences"),
      h(
        ".pair.titles",
        this.sides.map(({ current }) =>
          h(".bar", h("h2", "State"), h("span.dim", placeOf(current))),
        ),
      ),
      !atEnds && h("button.more", { onclick: () => this.#toEnds() }, "Compare their last events"),
      keys.filter(differs).map(row),
      same.length > 0 &&
        expander(`${count(same.length, "key")} the same: ${listed(same)}`, () => same.map(row)),
    );
  }
}
