// What each kind of question shows, and the field that answers it. Nothing is chosen beforehand.

const entry = (label, tree) => h(".entry", h("span.label.dim", label), showValue(tree));

/** `value` is the question as it is stored, and `plain` and `schema` are ordinary JSON. */
function formFor({ value, plain, schema, isConfirmation }) {
  if (isConfirmation) return confirmationForm(value);
  const asked = h(".entry.asking", showValue(value));
  const fields = new SchemaFields(schema);
  const other = () => ({ asked, field: schema === null ? anyJson() : fields.field(schema) });
  return batchForm(plain) ?? toolCallForm(plain, fields) ?? other();
}

function anyJson() {
  const { element, read } = jsonField();
  const write = (text) => () => ((element.value = text), element.oninput());
  const word = (text) => h("button", { type: "button", onclick: write(text) }, h("code", text));
  element.ariaLabel = "The answer, as JSON";
  return { element: h(".parts", element, h(".options", word("true"), word("false"))), read };
}

/** The engine's own question, about a call that it may neither serve nor make. */
function confirmationForm(value) {
  const details = [...value].filter(([key]) => !["effect", "reason", "answer_with"].includes(key));
  const pretend = () => objectField([["result", jsonField(), "The result to go on with"]]);
  return {
    asked: [
      h("p.asking", "Call ", h("code", value.get("effect")), "?"),
      h("p", `The engine asks because ${value.get("reason")}.`),
      details.map(([key, tree]) => entry(key.replaceAll("_", " "), tree)),
    ],
    field: choiceField([
      ["Make the call", () => constant("call")],
      ["Go on without it", pretend],
    ]),
  };
}

// LangChain's HumanInTheLoopMiddleware asks about all of a turn's tool calls, or about each.

const isAction = (tree) =>
  typeof member(tree, "name") === "string" && member(tree, "args") instanceof Map;

/** Plain JSON as a tree. A model's key "$" must not pass for a tag, and so hide its siblings. */
function asStored(json) {
  if (Array.isArray(json)) return json.map(asStored);
  if (!(json instanceof Map)) return json;
  const entries = [...json].map(([key, item]) => [key, asStored(item)]);
  return new Map(json.has("$") ? Object.entries({ $: "dict", v: entries.flat() }) : entries);
}

function batchForm(plain) {
  const [actions, configs] = ["action_requests", "review_configs"].map((key) => member(plain, key));
  if (!Array.isArray(actions) || !Array.isArray(configs) || !actions.every(isAction)) return;
  const fields = actions.map((action) => {
    const config = configs.find((each) => member(each, "action_name") === action.get("name"));
    return decisionField(action, [member(config, "allowed_decisions")].flat());
  });
  if (!fields.length || fields.includes(undefined)) return;
  const read = () => new Map([["decisions", fields.map((field) => field.read())]]);
  const elements = fields.map((field) => field.element);
  return { field: { element: h(".parts", elements), read } };
}

function toolCallForm(plain, fields) {
  if (member(plain, "type") !== "tool_approval" || !isAction(plain)) return;
  const schema = fields.resolve(fields.root);
  const typeOf = (decision) => ["properties", "type", "const"].reduce(member, decision);
  const field = decisionField(plain, (fields.alternatives(schema) ?? [schema]).map(typeOf));
  return field && { field };
}

function decisionField(action, allowed) {
  const [name, args, description] = ["name", "args", "description"].map((key) => action.get(key));
  const argument = ([key, tree]) =>
    typeof tree === "string" ? [key, textField(tree, false)] : [key, jsonField(tree, false)];
  const edited = () =>
    objectField([
      ["name", constant(name)],
      ["args", objectField([...args].map(argument)), ""],
    ]);
  const decisions = [
    ["approve", "Approve", () => []],
    ["edit", "Edit", () => [["edited_action", edited(), ""]]],
    ["reject", "Reject", () => [["message", textField(undefined, false), "Reason (optional)"]]],
    ["respond", "Respond", () => [["message", textField(undefined, true), "The tool's result"]]],
  ].filter(([type]) => allowed.includes(type));
  if (!decisions.length) return;
  const { element, read } = choiceField(
    decisions.map(([type, label, parts]) => [
      label,
      () => objectField([["type", constant(type)], ...parts()]),
    ]),
  );
  const about = typeof description === "string" && h("p.dim", showText(description, ".text"));
  const shown = [...args].map(([key, tree]) => entry(key, asStored(tree)));
  return {
    element: h("fieldset.action", h("legend", h("code", name)), about, shown, element),
    read,
  };
}
