// The table of values that values.py wrote: whole trees, and chains of deltas on them.

const RECENT_VALUES = 512;
const MILESTONES = 64;

class Values {
  #recent = new Map();
  #milestones = new Map();

  constructor(texts, bases) {
    this.texts = texts;
    this.bases = bases;
    this.depths = new Int32Array(bases.length);
    this.roots = new Int32Array(bases.length);
    bases.forEach((base, number) => {
      this.roots[number] = base < 0 ? number : this.roots[base];
      if (base >= 0) this.depths[number] = this.depths[base] + 1;
    });
    // A chain keeps a bounded number of its trees, so a jump is short and memory stays linear.
    const deepest = this.depths.reduce((a, b) => Math.max(a, b), 0);
    this.stride = Math.max(32, Math.ceil(deepest / MILESTONES));
  }

  /** The tree with this number. It is shared, and must not be changed. */
  get(number) {
    const chain = [];
    let at = number;
    for (; this.#known(at) === undefined && this.bases[at] >= 0; at = this.bases[at])
      chain.push(at);
    let tree = this.#known(at) ?? parseTree(this.texts[at]);
    this.#remember(at, tree);
    const owned = new Set();
    for (const link of chain.reverse()) {
      tree = applyDelta(tree, parseTree(this.texts[link]), owned);
      if (this.depths[link] % this.stride === 0) {
        this.#milestones.set(link, tree);
        owned.clear();
      }
    }
    this.#remember(number, tree);
    return tree;
  }

  /** The tag of a value, which no delta changes. */
  tag(number) {
    return /^\{"\$":"(\w+)"/.exec(this.texts[this.roots[number]] ?? "")?.[1];
  }

  #known(number) {
    return this.#recent.get(number) ?? this.#milestones.get(number);
  }

  #remember(number, tree) {
    this.#recent.delete(number);
    this.#recent.set(number, tree);
    if (this.#recent.size > RECENT_VALUES) this.#recent.delete(this.#recent.keys().next().value);
  }
}
