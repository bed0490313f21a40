// A value as a readable outline. Given what it was before, the parts that differ are marked.

const PAGE = 20;
const FEW = 6;
const LONG_TEXT = 600;
const ONE_LINE = 48;
const OPEN_DEPTH = 3;
const LISTED = new Set(["tuple", "set", "frozenset", "deque"]);

/** `was` is `{tree}` for the earlier value, whose tree is undefined if there was none. */
function showValue(tree, was, depth = 0) {
  if (was && sameTree(tree, was.tree)) was = undefined;
  const parts = partsOf(tree);
  if (isConversation(tree)) return showItems(tree, was, (message) => showMessage(message), "chat");
  if (isMessage(tree)) return h(`.chat${was ? ".new" : ""}`, showMessage(tree));
  if (!parts || (!was && fitsOneLine(tree)) || !(parts.length ?? parts.size)) {
    return showLeaf(tree, was);
  }
  const type = tagOf(tree) && h("span.type", typeName(tree));
  const earlier = was && { tree: partsOf(was.tree) };
  const body = () =>
    Array.isArray(parts)
      ? showItems(parts, earlier, (item, old) => showValue(item, old, depth + 1), "items")
      : showFields(parts, earlier, depth);
  if (depth >= OPEN_DEPTH && !was) return expander(preview(tree, ONE_LINE), () => [type, body()]);
  return h(".branching", type, body());
}

function fitsOneLine(tree) {
  // Room beyond that of a preview spells messages out, and shortens nothing that fits.
  return preview(tree, PREVIEW + 1).length <= ONE_LINE;
}

/** The items or fields inside a tree, looking through its tag. Nothing for a leaf. */
function partsOf(tree) {
  const tag = tagOf(tree);
  if (!tag) return Array.isArray(tree) || tree instanceof Map ? tree : undefined;
  if (tag === "error")
    return new Map([...tree].filter(([key]) => !["$", "type", "bases", "args"].includes(key)));
  const content = tree.get("v");
  if (LISTED.has(tag)) return content;
  if (PAIRED.has(tag)) return new Map(pairsIn(content));
  if (tag === "overwrite" || tag === "custom") return tagOf(content) ? undefined : partsOf(content);
  return tag !== "enum" && content instanceof Map && !tagOf(content) ? content : undefined;
}

function showLeaf(tree, was) {
  const isLong = (text) => typeof text === "string" && text.length > ONE_LINE;
  if (isLong(tree) && isLong(was?.tree)) return showEditedText(tree, was.tree);
  const old = was?.tree !== undefined && h("del", preview(was.tree, ONE_LINE));
  const text = typeof tree === "string" ? tree || "“”" : preview(tree, Infinity);
  const kind = typeof tree === "string" ? "text" : "literal";
  return h("span.leaf", old, h(`span.${kind}${was ? ".new" : ""}`, showText(text)));
}

/** A long text with only its changed stretch marked, and a little of what leads up to it. */
function showEditedText(text, old) {
  const [points, oldPoints] = [[...text], [...old]];
  const { start, end, oldEnd } = changedRange(points, oldPoints);
  const part = (from, to) => points.slice(from, to).join("");
  const lead = start > LONG_TEXT ? start - PREVIEW : 0;
  return h(
    "span.leaf.text",
    lead > 0 && expander(`${count(lead, "earlier character")} …`, () => part(0, lead)),
    part(lead, start),
    oldEnd > start && h("del", showText(oldPoints.slice(start, oldEnd).join(""))),
    end > start && h("span.new", showText(part(start, end))),
    showText(part(end)),
  );
}

function showText(text) {
  if (text.length <= LONG_TEXT) return text;
  const cut = skipPoints(text.slice(0, 2 * LONG_TEXT), 0, LONG_TEXT - 100);
  return [
    text.slice(0, cut),
    expander(`… ${count(text.length - cut, "more character")}`, () => text.slice(cut)),
  ];
}

/** Where two lists differ: from `start`, up to `end` of the new one and `oldEnd` of the old. */
function changedRange(items, old) {
  let start = 0;
  while (start < items.length && start < old.length && sameTree(items[start], old[start])) start++;
  let [end, oldEnd] = [items.length, old.length];
  while (end > start && oldEnd > start && sameTree(items[end - 1], old[oldEnd - 1]))
    (end--, oldEnd--);
  return { start, end, oldEnd };
}

function showItems(items, was, show, kind) {
  const old = Array.isArray(was?.tree) ? was.tree : [];
  const { start, end, oldEnd } = was ? changedRange(items, old) : { start: 0, end: 0, oldEnd: 0 };
  const inPlace = end === oldEnd;
  const row = (index) => {
    const item = items[index];
    // A window that slides moves its items without changing them.
    const moved = () =>
      !inPlace && old.slice(index, index + PAGE).some((other) => sameTree(item, other));
    const changed =
      index >= start && index < end && !(inPlace && sameTree(item, old[index])) && !moved();
    const edited = changed && inPlace && kind === "items";
    return h(
      `.item${changed && !edited ? ".new" : ""}`,
      kind === "items" && h("span.index", String(index)),
      show(item, edited ? { tree: old[index] } : undefined),
    );
  };
  // Open on the change if there is one, and else on the end.
  const stop = was ? Math.min(items.length, end + 2) : items.length;
  const from = Math.max(0, stop - PAGE, Math.min(stop - FEW, was ? start - 1 : stop));
  const removed = oldEnd - end;
  return h(
    `.${kind}`,
    paged(items.length, from, row),
    removed > 0 && h("del", `${count(removed, "item")} removed`),
  );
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
  const changed =
    old && keys.length > PAGE
      ? keys.findIndex((key) => !sameTree(fields.get(key), old.get(key)))
      : 0;
  const gone = old ? [...old.keys()].filter((key) => !fields.has(key)) : [];
  const from = Math.max(0, Math.min(changed, keys.length - PAGE));
  return h(".fields", paged(keys.length, from, row), gone.length > 0 && h("del", listed(gone)));
}

/** One page of rows starting at `from`, and buttons that reveal those before and after it. */
function paged(length, from, row) {
  const rows = (start, stop) => Array.from({ length: stop - start }, (_, at) => row(start + at));
  const earlier = (stop) =>
    stop > 0 &&
    expander(`${digits(stop)} earlier`, () => {
      const start = Math.max(0, stop - 5 * PAGE);
      return [earlier(start), rows(start, stop)];
    });
  const later = (start) =>
    start < length &&
    expander(`${digits(length - start)} more`, () => {
      const stop = Math.min(length, start + 5 * PAGE);
      return [rows(start, stop), later(stop)];
    });
  const stop = Math.min(length, from + PAGE);
  return [earlier(from), rows(from, stop), later(stop)];
}
