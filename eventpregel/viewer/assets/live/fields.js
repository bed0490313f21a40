// The parts of a form. A field is an `element` and a `read`, which gives a tree, or undefined if
// it was left empty. Trees keep a number's digits, so an amount is sent as it was typed.

const DEEPEST_FORM = 6;
const MOST_FIELDS = 300;
const NUMERAL = /^-?(0|[1-9]\d*)(\.\d+)?([eE][+-]?\d+)?$/;

/** The tree of JSON that a person wrote. It throws if that is not JSON. */
function parseJson(text) {
  JSON.parse(text);
  return parseTree(text.replace(/("(?:[^"\\]|\\.)*")|\s+/g, "$1"));
}

/** A member of a tree that may not be an object. */
const member = (tree, key) => (tree instanceof Map ? tree.get(key) : undefined);
const constant = (tree) => ({ read: () => tree });

function textArea(text, required, properties) {
  const rows = Math.min(12, text.split("\n").length + Math.floor(text.length / 80));
  return h("textarea", { value: text, rows, required, ...properties });
}

function jsonField(initial, required = true) {
  const text = initial === undefined ? "" : spellTree(initial);
  const element = textArea(text, required, { className: "json", spellcheck: false });
  const read = () => (element.value.trim() || required ? parseJson(element.value) : undefined);
  element.placeholder = 'JSON: true, 40, "yes", {…}';
  element.oninput = () => {
    try {
      read();
      element.setCustomValidity("");
    } catch {
      element.setCustomValidity("This is not JSON. Text goes in double quotation marks.");
    }
  };
  return { element, read };
}

function textField(initial, required, limits = {}) {
  const element = textArea(initial ?? "", required && initial !== "", { dir: "auto" });
  for (const [name, limit] of Object.entries(limits))
    if (limit !== undefined) element.setAttribute(name, limit);
  const untouched = element.value; // The browser has respelled its line breaks.
  return { element, read: () => (element.value === untouched ? initial : element.value) };
}

function numberField(schema, initial, required) {
  const isWhole = schema.get("type") === "integer";
  const element = h("input", { value: initial ?? "", required, autocomplete: "off" });
  const bounds = [
    ["minimum", "at least", (a, b) => a >= b],
    ["maximum", "at most", (a, b) => a <= b],
    ["exclusiveMinimum", "more than", (a, b) => a > b],
    ["exclusiveMaximum", "less than", (a, b) => a < b],
  ].filter(([key]) => NUMERAL.test(schema.get(key)));
  const range = bounds.map(([key, words]) => `, ${words} ${schema.get(key)}`).join("");
  element.placeholder = `${isWhole ? "A whole number" : "A number"}${range}`;
  element.oninput = () => {
    const text = element.value.trim();
    const isNumber = NUMERAL.test(text) && !(isWhole && /[.e]/i.test(text));
    const fits = bounds.every(([key, , test]) => test(Number(text), Number(schema.get(key))));
    element.setCustomValidity(!element.value || (isNumber && fits) ? "" : element.placeholder);
  };
  return { element, read: () => (element.value ? new Numeral(element.value.trim()) : undefined) };
}

/** One of `options`, which are pairs of a label and a function that makes its field. */
function choiceField(options, chosen = -1) {
  const name = `choice-${(choiceField.made = (choiceField.made ?? 0) + 1)}`;
  const inside = h(".chosen");
  const fields = [];
  const choose = (index) => {
    chosen = index;
    fill(inside, (fields[index] ??= options[index][1]()).element);
  };
  const radio = ([label], index) => {
    const state = { checked: index === chosen, onchange: () => choose(index) };
    return h("label", h("input", { type: "radio", name, required: true, ...state }), label);
  };
  const element = h("", h(".options", { role: "radiogroup" }, options.map(radio)), inside);
  if (chosen >= 0) choose(chosen);
  return { element, read: () => fields[chosen].read() };
}

/** `parts` are each a key, its field, and perhaps a label and a hint. */
function objectField(parts) {
  const show = ([key, { element }, label = key, hint]) => {
    const isControl = element?.matches("input, textarea");
    const name = h(isControl ? "span.caption" : "legend.caption", label);
    return (
      element && h(isControl ? "label" : "fieldset", name, hint && h("span.dim", hint), element)
    );
  };
  const entries = () => parts.map(([key, field]) => [key, field.read()]);
  return {
    element: h(".parts", parts.map(show)),
    read: () => new Map(entries().filter(([, tree]) => tree !== undefined)),
  };
}

/** Makes fields from a JSON Schema. Whatever has no better control is written as JSON. */
class SchemaFields {
  #made = 0;

  constructor(root) {
    this.root = root;
  }

  /** The schema, with what its `$ref` points to. */
  resolve(schema) {
    if (!(schema instanceof Map)) return new Map();
    const [hash, ...path] = String(schema.get("$ref")).split("/");
    const target = hash === "#" && path.reduce(member, this.root);
    return target instanceof Map ? new Map([...target, ...schema]) : schema;
  }

  alternatives(schema) {
    const found = schema.get("oneOf") ?? schema.get("anyOf");
    const types = schema.get("type");
    if (Array.isArray(found)) return found.map((each) => this.resolve(each));
    if (Array.isArray(types)) return types.map((type) => new Map([...schema, ["type", type]]));
  }

  field(given, required = true, depth = 0) {
    const schema = this.resolve(given);
    const [type, initial] = [schema.get("type"), schema.get("default")];
    if (depth > DEEPEST_FORM || ++this.#made > MOST_FIELDS) return jsonField(initial, required);
    if (schema.has("const")) return constant(schema.get("const"));
    const options = this.#options(schema, depth);
    const isObject = schema.get("properties") instanceof Map && schema.get("properties").size > 0;
    if (!required && (options || isObject)) {
      const none = initial === undefined ? "Leave out" : `Default (${preview(initial, 40)})`;
      const others = options ?? [["Fill in", () => this.#object(schema, depth)]];
      return choiceField([[none, () => constant(undefined)], ...others], 0);
    }
    if (options) return choiceField(options);
    if (isObject) return this.#object(schema, depth);
    if (type === "null") return constant(null);
    if (type === "integer" || type === "number") return numberField(schema, initial, required);
    if (type !== "string") return jsonField(initial, required);
    const limits = { minlength: schema.get("minLength"), maxlength: schema.get("maxLength") };
    return textField(typeof initial === "string" ? initial : undefined, required, limits);
  }

  #options(schema, depth) {
    const spelled = (tree) => (typeof tree === "string" && tree ? tree : preview(tree));
    const value = (tree, label = spelled(tree)) => [label, () => constant(tree)];
    if (Array.isArray(schema.get("enum"))) return schema.get("enum").map((tree) => value(tree));
    if (schema.get("type") === "boolean") return [value(true, "Yes"), value(false, "No")];
    return this.alternatives(schema)?.map((each, index) => {
      const name = each.get("title") ?? each.get("const") ?? each.get("type") ?? index + 1;
      return [name === "null" ? "None" : spelled(name), () => this.field(each, true, depth + 1)];
    });
  }

  #object(schema, depth) {
    const needed = new Set([schema.get("required")].flat());
    const part = ([key, given]) => {
      const text = (tree) => (typeof tree === "string" ? tree : undefined);
      const label = text(member(given, "title")) ?? key;
      const field = this.field(given, needed.has(key), depth + 1);
      const hint = text(this.resolve(given).get("description"));
      return [key, field, needed.has(key) ? label : `${label} (optional)`, hint];
    };
    return objectField([...schema.get("properties")].map(part));
  }
}
