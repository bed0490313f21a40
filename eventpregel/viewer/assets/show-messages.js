// Messages as a conversation: LangChain's, and the dicts of the OpenAI and Anthropic APIs.

const ROLES = new Map([["human", "user"], ["ai", "assistant"], ["AIMessageChunk", "assistant"]]);
const SPEAKERS = new Set(["user", "assistant", "system", "developer", "tool", "function"]);
const SPOKEN = new Set(["role", "type", "name", "content", "tool_calls"]);

const fieldsOf = (tree) => (tagOf(tree) === "object" ? tree.get("v") : tree);

function roleOf(tree) {
  const isPair = tagOf(tree) === "tuple" && tree.get("v").length === 2;
  const fields = fieldsOf(tree);
  if (!isPair && !(fields instanceof Map && (fields.has("content") || fields.has("tool_calls")))) return;
  const role = isPair ? tree.get("v")[0] : (fields.get("role") ?? fields.get("type"));
  return ROLES.get(role) ?? role;
}

const isMessage = (tree) => SPEAKERS.has(roleOf(tree));
const isConversation = (tree) => Array.isArray(tree) && isMessage(tree[0]) && isMessage(tree.at(-1));

function showMessage(tree) {
  if (!isMessage(tree)) return showValue(tree);
  const role = roleOf(tree);
  const fields = tagOf(tree) === "tuple" ? new Map([["content", tree.get("v")[1]]]) : fieldsOf(tree);
  const [name, content, calls] = ["name", "content", "tool_calls"].map((key) => fields.get(key));
  const isBlank = (item) => item === null || (item.length ?? item.size) === 0;
  const rest = new Map([...fields].filter(([key, item]) => !SPOKEN.has(key) && !isBlank(item)));
  const details = rest.size > 0 && expander("…", () => showFields(rest, undefined, 1));
  if (details) details.ariaLabel = details.title = "Other fields";
  return h(
    `.message.${role}`,
    h(".speaker", h("span", typeof name === "string" ? `${role} · ${name}` : role), details),
    content !== undefined && !isBlank(content) && [content].flat().map(showContent),
    Array.isArray(calls) && calls.map(showCall),
  );
}

function showContent(block) {
  if (typeof block === "string") return h(".said", showText(block));
  const fields = fieldsOf(block);
  const type = fields instanceof Map && fields.get("type");
  if (type === "text" && typeof fields.get("text") === "string") return showContent(fields.get("text"));
  return type === "tool_use" ? showCall(block) : showValue(block, undefined, 1);
}

function showCall(tree) {
  const outer = fieldsOf(tree);
  const call = outer instanceof Map && fieldsOf(outer.get("function") ?? outer);
  if (!(call instanceof Map) || typeof call.get("name") !== "string") return showValue(tree, undefined, 1);
  const args = call.get("args") ?? call.get("arguments") ?? call.get("input") ?? "";
  const text = args instanceof Map ? previewFields(args, Infinity) : typeof args === "string" ? args : preview(args, Infinity);
  return h(".call", h("b", call.get("name")), "(", showText(text), ")");
}
