// Where two lists differ, for marking a change or one side of a comparison.

const LOOKAHEAD = 20;

/** Where two lists differ: from `start`, up to `end` of the new one and `oldEnd` of the old. */
function changedRange(items, old) {
  let start = 0;
  while (start < items.length && start < old.length && sameTree(items[start], old[start])) start++;
  let [end, oldEnd] = [items.length, old.length];
  while (end > start && oldEnd > start && sameTree(items[end - 1], old[oldEnd - 1]))
    (end--, oldEnd--);
  return { start, end, oldEnd };
}

/**
 * Each stretch that differs, as `{start, end, oldStart, oldEnd}`. It looks only a little ahead for
 * where the lists agree again, so it is linear, and may mark more than the least.
 */
function changedStretches(items, old) {
  const { start, end, oldEnd } = changedRange(items, old);
  const stretches = [];
  let [at, oldAt] = [start, start];
  const agree = ([skip, oldSkip]) =>
    at + skip < end && oldAt + oldSkip < oldEnd && sameTree(items[at + skip], old[oldAt + oldSkip]);
  while (at < end || oldAt < oldEnd) {
    const [skip, oldSkip] = SKIPS.find(agree) ?? [
      Math.min(end - at, oldAt < oldEnd ? 1 : Infinity),
      Math.min(oldEnd - oldAt, at < end ? 1 : Infinity),
    ];
    if (!skip && !oldSkip) {
      (at++, oldAt++);
      continue;
    }
    const last = stretches.at(-1);
    if (last?.end !== at || last.oldEnd !== oldAt) stretches.push({ start: at, oldStart: oldAt });
    Object.assign(stretches.at(-1), { end: (at += skip), oldEnd: (oldAt += oldSkip) });
  }
  return stretches;
}

// How many items to pass over in each list, likeliest first: an edit, an insertion, a removal.
const SKIPS = Array.from({ length: LOOKAHEAD }, (_, n) => [
  [n, n],
  [n, 0],
  [0, n],
])
  .flat()
  .slice(2);

/** The keys that both dicts have, if `old` has them in another order. */
function reorderedKeys(fields, old) {
  const keys = [...fields.keys()].filter((key) => old.has(key));
  const oldKeys = [...old.keys()].filter((key) => fields.has(key));
  const { start, end } = changedRange(keys, oldKeys);
  return keys.slice(start, end);
}
