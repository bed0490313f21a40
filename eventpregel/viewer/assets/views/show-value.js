// A value as a readable outline. Given what it was before, the parts that differ are marked.

const PAGE = 20;
const FEW = 6;
const LONG_TEXT = 600;
const ONE_LINE = 48;
const OPEN_DEPTH = 3;
const CHANGES_AT_ONCE = 10; // from each end of a list

// Text that could pass for another type, or whose ends would not be seen, is shown in quotes.
const AMBIGUOUS = /^$|^\s|\s$|^[“[{]|^(-?[\d.]+(e[+-]?\d+)?|true|false|null|nan|-?inf)$/i;

/** `was` is `{tree}` for the earlier value, whose tree is undefined if there was none. */
function showValue(tree, was, depth = 0) {
  if (was && sameTree(tree, was.tree)) was = undefined;
  const parts = partsOf(tree);
  if (isConversation(tree)) return showItems(tree, was, showMessage, "chat");
  if (isMessage(tree)) return h(`.chat${was ? ".new" : ""}`, showMessage(tree, was));
  if (!parts || (!was && fitsOneLine(tree)) || !(parts.length ?? parts.size)) {
    return showLeaf(tree, was);
  }
  const type = showNewType(tree, was) || (tagOf(tree) && h("span.type", typeName(tree)));
  const earlier = was && { tree: partsOf(was.tree) };
  const body = () =>
    Array.isArray(parts)
      ? showItems(parts, earlier, (item, old) => showValue(item, old, depth + 1), "items")
      : showFields(parts, earlier, depth);
  if (depth >= OPEN_DEPTH && !was) return expander(preview(tree, ONE_LINE), () => [type, body()]);
  return h(".branching", type, body());
}

/** The name of the value's type, if it had another. None says so by itself. */
function showNewType(tree, was) {
  const differs = was?.tree != null && tree !== null && kindOf(tree) !== kindOf(was.tree);
  return differs && h("span.type.retyped", kindOf(tree));
}

function fitsOneLine(tree) {
  // Room beyond that of a preview spells messages out, and shortens nothing that fits.
  return preview(tree, PREVIEW + 1).length <= ONE_LINE;
}

function showLeaf(tree, was) {
  const isLong = (text) => typeof text === "string" && text.length > ONE_LINE;
  if (isLong(tree) && isLong(was?.tree)) return showEditedText(tree, was.tree);
  const old = was?.tree !== undefined && h("del", preview(was.tree, ONE_LINE));
  const isBare = typeof tree === "string" && (isLong(tree) || !AMBIGUOUS.test(tree));
  const kind = typeof tree === "string" ? "text" : "literal";
  const text = showText(isBare ? tree : preview(tree, Infinity), `.${kind}${was ? ".new" : ""}`);
  return h("span.leaf", old, text, showNewType(tree, was));
}

/** A long text with only its changed stretches marked, and a little of what is around them. */
function showEditedText(text, old) {
  let [units, oldUnits] = [[...text], [...old]];
  const range = changedRange(units, oldUnits);
  let stretches = [{ ...range, oldStart: range.start }];
  if (Math.min(range.end, range.oldEnd) - range.start > PREVIEW) {
    [units, oldUnits] = [text, old].map((each) => each.split(/(?<=\s)/));
    stretches = changedStretches(units, oldUnits);
  }
  // As text nodes, the pieces share one direction and are not laid out each on its own.
  const piece = (from, to, within = units) => {
    const whole = within.slice(from, to).join("");
    if (whole.length <= LONG_TEXT) return new Text(whole);
    const points = [...whole];
    const part = (start, end) => new Text(points.slice(start, end).join(""));
    const label = `… ${count(points.length - 2 * 100, "character")} …`;
    return [part(0, 100), expander(label, () => part(100, -100)), part(-100)];
  };
  const marked = stretches.map(({ start, end, oldStart, oldEnd }, at) => [
    piece(stretches[at - 1]?.end ?? 0, start),
    oldEnd > oldStart && h("del", piece(oldStart, oldEnd, oldUnits)),
    end > start && h("span.new", piece(start, end)),
  ]);
  const dir = RIGHT_TO_LEFT.test(text) ? directionOf(text) : "ltr";
  return h("span.leaf.text", { dir }, marked, piece(stretches.at(-1).end));
}

/** An element of these classes that holds the text, or its start if it is long. */
function showText(text, classes = "") {
  if (text.length <= LONG_TEXT) return h(`span${classes}`, text);
  const cut = skipPoints(text.slice(0, 2 * LONG_TEXT), 0, LONG_TEXT - 100);
  const more = h("button.more", `… ${count(text.length - cut, "more character")}`);
  const element = h(`span${classes}`, { tabIndex: -1 }, text.slice(0, cut), more);
  more.onclick = () => fill(element, text).focus({ preventScroll: true });
  return element;
}

function showItems(items, was, show, kind) {
  const old = Array.isArray(was?.tree) ? was.tree : [];
  const changes = new Map(); // by index: the item that it was, unless it is new
  const removals = new Map(); // by index: how many items were removed before it
  for (const { start, end, oldStart, oldEnd } of was ? changedStretches(items, old) : []) {
    const isEdit = end - start === oldEnd - oldStart;
    for (let at = start; at < end; at++)
      changes.set(at, isEdit ? { tree: old[oldStart + at - start] } : undefined);
    if (oldEnd - oldStart > end - start) removals.set(end, oldEnd - oldStart - (end - start));
  }
  const removed = (index) =>
    removals.has(index) && h("del", `${count(removals.get(index), "item")} removed`);
  const row = (index) => [
    removed(index),
    h(
      `.item${changes.has(index) && (kind === "chat" || !changes.get(index)) ? ".new" : ""}`,
      kind === "items" && h("span.index", String(index)),
      show(items[index], changes.get(index)),
    ),
  ];
  const marked = [...new Set([...changes.keys(), ...removals.keys()])].sort((a, b) => a - b);
  const rows = marked.length
    ? around(items.length, marked, row)
    : paged(items.length, Math.max(0, items.length - FEW), row);
  return h(`.${kind}`, rows, removed(items.length));
}

function showFields(fields, was, depth) {
  const old = was && (was.tree instanceof Map ? was.tree : new Map());
  const keys = [...fields.keys()];
  const row = (index) => {
    const key = keys[index];
    return h(
      ".field",
      h("span.name", key),
      showValue(fields.get(key), old && { tree: old.get(key) }, depth + 1),
    );
  };
  if (!old) return h(".fields", paged(keys.length, 0, row));
  const changed = [...keys.keys()].filter(
    (at) => !sameTree(fields.get(keys[at]), old.get(keys[at])),
  );
  const gone = [...old.keys()].filter((key) => !fields.has(key));
  const moved = reorderedKeys(fields, old);
  return h(
    ".fields",
    keys.length > PAGE && changed.length
      ? around(keys.length, changed, row)
      : paged(keys.length, 0, row),
    gone.length > 0 && h("del", listed(gone)),
    moved.length > 0 && h(".remark", `The keys are in another order: ${listed(moved)}`),
  );
}

const rowsBetween = (start, stop, row) =>
  Array.from({ length: stop - start }, (_, at) => row(start + at));

/** The rows at these sorted indexes with their neighbours, and buttons for the gaps between. */
function around(length, marked, row) {
  const ends = [...marked.slice(0, CHANGES_AT_ONCE), ...marked.slice(-CHANGES_AT_ONCE)];
  const leadUp = marked.at(-1) >= length - 1 ? rowsBetween(length - FEW, length, Number) : [];
  const near = new Set([...ends.flatMap((at) => [at - 1, at, at + 1]), ...leadUp]);
  const shown = [...near].filter((at) => at >= 0 && at < length).sort((a, b) => a - b);
  const gap = (start, stop) => {
    if (stop - start < FEW) return rowsBetween(start, stop, row);
    const inside = marked.filter((at) => at >= start && at < stop).length;
    const label = `${digits(stop - start)} ${inside ? `more, ${digits(inside)} changed` : "unchanged"}`;
    const next = Math.min(stop, start + 5 * PAGE);
    return expander(label, () => [rowsBetween(start, next, row), gap(next, stop)]);
  };
  const rows = shown.map((at, index) => [gap((shown[index - 1] ?? -1) + 1, at), row(at)]);
  return [rows, gap(shown.at(-1) + 1, length)];
}

/** One page of rows starting at `from`, and buttons that reveal those before and after it. */
function paged(length, from, row) {
  const earlier = (stop) =>
    stop > 0 &&
    expander(`${digits(stop)} earlier`, () => {
      const start = Math.max(0, stop - 5 * PAGE);
      return [earlier(start), rowsBetween(start, stop, row)];
    });
  const later = (start) =>
    start < length &&
    expander(`${digits(length - start)} more`, () => {
      const stop = Math.min(length, start + 5 * PAGE);
      return [rowsBetween(start, stop, row), later(stop)];
    });
  const stop = Math.min(length, from + PAGE);
  return [earlier(from), rowsBetween(from, stop, row), later(stop)];
}
