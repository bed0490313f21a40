// A message as a bubble in a conversation.

function showMessage(tree) {
  if (!isMessage(tree)) return showValue(tree);
  const { role, name, blocks, calls } = readMessage(tree);
  const details = expander("…", () => showFields(fieldsOf(tree), undefined, 1));
  details.ariaLabel = details.title = "All fields";
  return h(
    `.message.${role}`,
    h(".speaker", h("span", typeof name === "string" ? `${role} · ${name}` : role), details),
    blocks.map((block) =>
      typeof block === "string" ? h(".said", showText(block)) : showValue(block, undefined, 1),
    ),
    calls.map(showCall),
  );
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
