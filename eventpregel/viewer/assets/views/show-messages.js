// A message as a bubble in a conversation.

/** `was` is as for `showValue`. */
function showMessage(tree, was) {
  if (!isMessage(tree)) return showValue(tree, was);
  const { role, name, blocks, calls } = readMessage(tree);
  const details = expander("…", () =>
    showFields(fieldsOf(tree), was && { tree: fieldsOf(was.tree) }, 1),
  );
  details.ariaLabel = details.title = "All fields";
  return h(
    `.message.${role}`,
    h(".speaker", h("span", typeof name === "string" ? `${role} · ${name}` : role), details),
    blocks.map((block) =>
      typeof block === "string" ? showText(block, ".said") : showValue(block, undefined, 1),
    ),
    calls.map(showCall),
    isMessage(was?.tree) && showUnseenChange(fieldsOf(tree), fieldsOf(was.tree)),
  );
}

/** Says how two messages that read the same differ. */
function showUnseenChange(fields, old) {
  const keys = [...new Set([...fields.keys(), ...old.keys()])];
  const changed = keys.filter((key) => !sameTree(fields.get(key), old.get(key)));
  if (changed.includes("content")) return;
  return h(".remark", `Differs in ${listed(changed) || "the order of its keys, or its type"}`);
}

function showCall({ name, args }) {
  const spell = args instanceof Map && !tagOf(args) ? previewFields : preview;
  return h(
    ".call",
    h("b", name),
    "(",
    showText(typeof args === "string" ? args : spell(args, Infinity)),
    ")",
  );
}
