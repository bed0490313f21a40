// Recognising messages: LangChain's, and the dicts of the OpenAI and Anthropic APIs.

const ROLES = new Map([
  ["human", "user"],
  ["ai", "assistant"],
  ["AIMessageChunk", "assistant"],
]);
const SPEAKERS = new Set(["user", "assistant", "system", "developer", "tool", "function"]);

/** The fields of a dict or an object, or none. */
function fieldsOf(tree) {
  if (tagOf(tree) === "object") return tree.get("v");
  return tree instanceof Map && !tagOf(tree) ? tree : new Map();
}

function roleOf(tree) {
  const fields = fieldsOf(tree);
  const role =
    (fields.has("content") || fields.has("tool_calls")) &&
    (fields.get("role") ?? fields.get("type"));
  return ROLES.get(role) ?? role;
}

const isMessage = (tree) => SPEAKERS.has(roleOf(tree));
const isConversation = (tree) =>
  Array.isArray(tree) && isMessage(tree[0]) && isMessage(tree.at(-1));
const isBlank = (tree) => tree === undefined || tree === null || (tree.length ?? tree.size) === 0;

/** A message's role, name, content blocks (text as strings) and tool calls. */
function readMessage(tree) {
  const fields = fieldsOf(tree);
  const items = (key) => (isBlank(fields.get(key)) ? [] : [fields.get(key)].flat());
  const typeOf = (block) => fieldsOf(block).get("type");
  const uses = items("content").filter((block) => typeOf(block) === "tool_use");
  return {
    role: roleOf(tree),
    name: fields.get("name"),
    blocks: items("content")
      .filter((block) => !uses.includes(block))
      .map((block) => (typeOf(block) === "text" && fieldsOf(block).get("text")) || block),
    // LangChain repeats Anthropic's blocks as tool calls.
    calls: (items("tool_calls").length ? items("tool_calls") : uses).map(readCall),
  };
}

function readCall(tree) {
  const call = fieldsOf(fieldsOf(tree).get("function") ?? tree);
  const args = call.get("args") ?? call.get("arguments") ?? call.get("input") ?? tree;
  return { name: String(call.get("name") ?? "tool"), args };
}
