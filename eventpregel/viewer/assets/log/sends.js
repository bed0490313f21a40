// Telling apart the tasks that Sends made for one node, by the parts of their arguments that differ.

const LABEL_FIELDS = 3;
const SHARED_TEXT = 12; // Texts that all start with more than this are shown from where they part.

/** A few words for the task of an event, if a Send made it. */
const taskLabel = (event) =>
  event.plan === undefined ? "" : labelsOf(event.log.data.events[event.plan]).get(event.task);

/** The task, or else the step, in which a failure happened. */
const blame = (failure) =>
  [pathOf(failure) || `step ${failure.step}`, taskLabel(failure)].filter(Boolean).join(", ");

/** By task id, the labels of a step's tasks. */
function labelsOf(plan) {
  if (plan.labels) return plan.labels;
  plan.labels = new Map();
  const sent = plan.tasks.filter((task) => task.sent !== undefined);
  for (const tasks of Map.groupBy(sent, (task) => task.node).values()) {
    const labels = tellApart(tasks.map((task) => plan.log.values.get(task.sent)));
    const areDistinct = new Set(labels).size === labels.length;
    tasks.forEach(({ id }, at) =>
      plan.labels.set(id, areDistinct ? labels[at] : `#${at + 1} ${labels[at]}`),
    );
  }
  return plan.labels;
}

function tellApart(trees) {
  const variety = (column) => new Set(column).size;
  const ranked = differingColumns(trees, "")
    .map((column) => ({ column, variety: variety(column), width: column[0].length }))
    .sort((a, b) => b.variety - a.variety || a.width - b.width)
    .slice(0, LABEL_FIELDS);
  if (!ranked.length) return trees.map(previewBare);
  return trees.map((_, at) =>
    ranked
      .map(({ column }) => column[at])
      .filter(Boolean)
      .join(", "),
  );
}

/** For each place at which the trees differ, what each of them has there, in words. */
function differingColumns(trees, name) {
  if (trees.every((tree) => sameTree(tree, trees[0]))) return [];
  const parts = trees.map(partsOf);
  if (parts.every((each) => each instanceof Map)) {
    const keys = new Set(parts.flatMap((fields) => [...fields.keys()]));
    const inside = (key) =>
      differingColumns(
        parts.map((fields) => fields.get(key)),
        key,
      );
    // Dicts that each have keys of their own are told apart by those.
    if (keys.size <= 2 * parts[0].size) return [...keys].flatMap(inside);
  } else if (parts.every(Array.isArray)) {
    const differs = (item, at) => parts.some((items) => !sameTree(items[at], item));
    const found = parts[0].findIndex(differs);
    const at = found < 0 ? parts[0].length : found;
    if (at < parts[0].length || at > 0)
      return differingColumns(
        parts.map((items) => items[at]),
        name,
      );
  }
  const areTexts = trees.every((tree) => typeof tree === "string");
  const prefix = name && `${isolate(clip(name, SHARED_TEXT))}: `;
  const shown = areTexts ? withoutSharedStart(trees) : trees;
  return [shown.map((tree) => (tree === undefined ? "" : prefix + preview(tree, 60)))];
}

function withoutSharedStart(texts) {
  let [shared] = texts;
  for (const text of texts) {
    let at = 0;
    while (at < shared.length && shared[at] === text[at]) at++;
    shared = shared.slice(0, at);
  }
  if (shared.length <= SHARED_TEXT) return texts;
  const [wordSoFar] = /[\p{L}\p{N}\p{Cs}-]{0,8}$/u.exec(shared.slice(-SHARED_TEXT));
  return texts.map((text) => `…${text.slice(shared.length - wordSoFar.length)}`);
}
