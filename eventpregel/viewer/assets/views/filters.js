// The controls above the timeline. They keep their values from one thread to the next.

class Filters {
  #controls = { q: byId("search"), kind: byId("kind"), node: byId("node"), actor: byId("actor") };

  constructor(onChange) {
    this.onChange = onChange;
    for (const control of Object.values(this.#controls)) control.oninput = () => this.#changed();
    byId("as-steps").onclick = () => this.#changed(true);
    byId("as-events").onclick = () => this.#changed(false);
    byId("clear").onclick = () => {
      for (const control of Object.values(this.#controls)) control.value = "";
      this.#changed();
      byId("timeline").focus();
    };
  }

  get areSet() {
    return Object.values(this.#controls).some((control) => control.value);
  }

  get address() {
    const values = Object.entries(this.#controls).map(([name, { value }]) => [name, value]);
    return { ...Object.fromEntries(values), tab: this.asSteps ? "" : "events" };
  }

  /** Offers what the thread has, and also what the address chooses, which it may lack. */
  open(thread, address) {
    const distinct = (pick) => [...new Set(storyOf(thread).flatMap(pick))].sort();
    const offer = (name, all, values) => {
      const choices = [...new Set([...values, address[name]])].filter(Boolean);
      fill(
        this.#controls[name],
        option("", all),
        choices.map((value) => option(value)),
      );
    };
    offer("kind", "All kinds", [...KIND_GROUPS.keys(), ...distinct((event) => event.kind)]);
    offer(
      "node",
      "All nodes",
      distinct((event) => [event.node, nodePath(event.ns).at(-1)]),
    );
    offer("actor", "All actors", distinct(actorOf));
    for (const [name, control] of Object.entries(this.#controls))
      control.value = address[name] ?? "";
    this.#mark(address.tab !== "events");
  }

  toggleNode(node) {
    const menu = this.#controls.node;
    if (![...menu.options].some(({ value }) => value === node)) menu.append(option(node));
    menu.value = menu.value === node ? "" : node;
    this.#changed();
  }

  #changed(asSteps = this.asSteps) {
    this.#mark(asSteps);
    this.onChange();
  }

  #mark(asSteps) {
    this.asSteps = asSteps;
    byId("as-steps").ariaPressed = String(asSteps);
    byId("as-events").ariaPressed = String(!asSteps);
    byId("clear").hidden = !this.areSet;
    for (const control of Object.values(this.#controls))
      control.classList.toggle("set", control.value !== "");
  }
}
