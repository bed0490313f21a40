// Trees, as docs/value-format.md defines them. An object is a Map, which keeps any key in its
// place, and a number that JavaScript would round or respell keeps its text.

class Numeral {
  constructor(text) {
    this.text = text;
  }

  toString() {
    return this.text;
  }
}

const WORDS = new Map([
  ["null", null],
  ["true", true],
  ["false", false],
]);

/** Reads JSON that has no white space between its tokens. */
function parseTree(text) {
  const word = /[^,\]}]+/y;
  let at = 0;

  function string() {
    const start = at++;
    while (text[at] !== '"') at += text[at] === "\\" ? 2 : 1;
    return JSON.parse(text.slice(start, ++at));
  }

  function members(close, read) {
    at++;
    while (text[at] !== close) {
      if (text[at] === ",") at++;
      read();
    }
    at++;
  }

  function scalar() {
    word.lastIndex = at;
    const [token] = word.exec(text);
    at += token.length;
    if (WORDS.has(token)) return WORDS.get(token);
    return /^-?\d{1,15}$/.test(token) ? Number(token) : new Numeral(token);
  }

  function tree() {
    if (text[at] === "[") {
      const items = [];
      members("]", () => items.push(tree()));
      return items;
    }
    if (text[at] === "{") {
      const entries = new Map();
      members("}", () => {
        const key = string();
        at++;
        entries.set(key, tree());
      });
      return entries;
    }
    return text[at] === '"' ? string() : scalar();
  }

  return tree();
}

function spellTree(tree, indent = "") {
  const inner = `${indent}  `;
  const block = (open, lines, close) =>
    lines.length
      ? `${open}\n${inner}${lines.join(`,\n${inner}`)}\n${indent}${close}`
      : open + close;
  if (Array.isArray(tree))
    return block(
      "[",
      tree.map((item) => spellTree(item, inner)),
      "]",
    );
  if (tree instanceof Map) {
    const entry = ([key, item]) => `${JSON.stringify(key)}: ${spellTree(item, inner)}`;
    return block("{", [...tree].map(entry), "}");
  }
  return typeof tree === "string" ? JSON.stringify(tree) : String(tree);
}

function sameTree(a, b) {
  if (a === b) return true;
  if (a instanceof Map) return b instanceof Map && a.size === b.size && sameTree([...a], [...b]);
  if (a instanceof Numeral) return b instanceof Numeral && a.text === b.text;
  if (!Array.isArray(a) || !Array.isArray(b) || a.length !== b.length) return false;
  return a.every((item, index) => sameTree(item, b[index]));
}

/** Applies a delta. Only the containers in `owned` are changed in place; its copies join them. */
function applyDelta(tree, ops, owned) {
  const root = [tree];
  const get = (parent, key) => (parent instanceof Map ? parent.get(key) : parent[key]);
  const set = (parent, key, item) =>
    parent instanceof Map ? parent.set(key, item) : (parent[key] = item);

  function own(parent, key) {
    let child = get(parent, key);
    if (!owned.has(child)) {
      child = child instanceof Map ? new Map(child) : child.slice();
      owned.add(child);
      set(parent, key, child);
    }
    return child;
  }

  for (const [verb, path, ...rest] of ops) {
    let [parent, key] = [root, 0];
    for (const step of path) [parent, key] = [own(parent, key), step];
    const target = get(parent, key);
    if (verb === "set") set(parent, key, rest[0]);
    else if (verb === "remove" && parent instanceof Map) parent.delete(key);
    else if (verb === "remove") parent.splice(key, 1);
    else if (typeof target === "string") set(parent, key, spliceText(target, ...rest));
    else if (target instanceof Map) set(parent, key, new Map(spliceItems([...target], ...rest)));
    else spliceItems(own(parent, key), ...rest);
  }
  return root[0];
}

function spliceItems(items, start, count, inserted) {
  // Spreading into `splice` would overflow the stack on a long list.
  const tail = items.slice(start + count);
  items.length = start;
  for (const item of inserted) items.push(item);
  for (const item of tail) items.push(item);
  return items;
}

/** `start` and `count` are in code points, of which some take two of JavaScript's units. */
function spliceText(text, start, count, inserted) {
  if (start === text.length) return text + inserted;
  const from = skipPoints(text, 0, start);
  return text.slice(0, from) + inserted + text.slice(skipPoints(text, from, count));
}

function skipPoints(text, from, points) {
  const pair = /[\ud800-\udbff]/g;
  let end = from + points;
  pair.lastIndex = from;
  while (pair.test(text) && pair.lastIndex <= end) end++;
  return end;
}

const tagOf = (tree) => (tree instanceof Map ? tree.get("$") : undefined);
