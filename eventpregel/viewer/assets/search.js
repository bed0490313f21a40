// Finding the events that match a text and some filters.

const KIND_GROUPS = new Map([
  ["Effects", (event) => event.kind.startsWith("effect_")],
  ["Failures", (event) => ["bad", "warn"].includes(outline(event).tone)],
  ["Questions and answers", (event) => event.kind.startsWith("interrupt_")],
  ["Edits and branches", (event) => outline(event).tone === "edit"],
]);

function findEvents(log, thread, { text, kind, node, actor }) {
  const tests = [
    kind && (KIND_GROUPS.get(kind) ?? ((event) => event.kind === kind)),
    node && ((event) => event.node === node || nodePath(event.ns).includes(node)),
    actor && ((event) => actorOf(log, event) === actor),
    text && mentions(log, text),
  ].filter(Boolean);
  return thread.events.filter((event) => tests.every((test) => test(event)));
}

/** A value that is stored as a delta is searched only in what is new, so this is linear. */
function mentions(log, text) {
  const pattern = (literal) => new RegExp(literal.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"), "iu");
  const plain = pattern(text);
  const inJson = pattern(JSON.stringify(text).slice(1, -1));
  return (event) => {
    const { title, detail } = outline(event);
    const words = [title, detail, event.kind, event.node, event.task, event.idempotency_key];
    if (words.some((word) => word && plain.test(word)) || event.hash === text) return true;
    return event.values?.some(([, , number]) => inJson.test(log.values.texts[number]));
  };
}
