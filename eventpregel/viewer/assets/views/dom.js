// Building elements. Text only ever becomes a text node, so nothing in a log is read as markup.

const MOST_STRETCHES = 64; // A preview has fewer. A browser limits how deep elements nest.

const byId = (id) => document.getElementById(id);

/** `h("button.quiet", {onclick}, "Close")`. Children that are false or missing are left out. */
function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag || "div");
  element.className = classes.join(" ");
  if (children[0]?.constructor === Object) Object.assign(element, children.shift());
  fill(element, children);
  // A line that is cut short must be cut at its end, which the element's own direction decides.
  const only = element.childNodes.length === 1 && element.firstChild;
  if (only.localName === "bdi")
    Object.assign(element, { dir: only.dir, textContent: only.textContent });
  return element;
}

function fill(element, ...children) {
  element.replaceChildren();
  for (const given of children.flat(Infinity)) {
    const child = typeof given === "string" ? spellOverrides(given) : given;
    if (typeof child === "string" && RIGHT_TO_LEFT.test(child)) appendLines(element, child);
    else if (child) element.append(child);
  }
  return element;
}

/** Gives each line of a text its own direction. */
function appendLines(element, text) {
  for (const line of text.split(/(\n)/).filter(Boolean)) {
    const dir = RIGHT_TO_LEFT.test(line) && directionOf(line);
    element.append(dir === "ltr" ? inStretches(line) : dir ? bdi(dir, line) : line);
  }
}

const bdi = (dir, textContent) =>
  Object.assign(document.createElement("bdi"), { dir, textContent });

/**
 * A left-to-right line, with an element for each right-to-left quote in it. Where the line is cut
 * short, the quote then loses its end, on the left, and not its start. Each stretch is nested with
 * those after it, so that it has the room which those before it leave.
 */
function inStretches(line) {
  const parts = line.split(RIGHT_TO_LEFT_QUOTE);
  if (parts.length === 1 || parts.length > MOST_STRETCHES) return bdi("ltr", line);
  const nest = (rest, text, at) => {
    const stretches = h("span.stretches");
    stretches.append(bdi(at % 2 ? "rtl" : "ltr", text), rest);
    return stretches;
  };
  return parts.reduceRight(nest, "");
}

/** JSON or a diff in pieces, so that each string in it has its own direction. */
const codePieces = (text) => (RIGHT_TO_LEFT.test(text) ? text.split(/(?<!\\)(")/) : text);

function svg(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  // A drawing cannot hold the elements that `fill` puts around text.
  for (const child of children.flat()) if (child) element.append(child);
  return element;
}

function styled(element, properties) {
  for (const [name, value] of Object.entries(properties)) element.style.setProperty(name, value);
  return element;
}

const option = (value, label = value) => h("option", { value }, label);

/** A button that gives its place to what `more` returns. */
function expander(label, more) {
  const button = h("button.more", label);
  button.onclick = () => {
    const parent = button.parentElement;
    button.replaceWith(fill(document.createDocumentFragment(), more()));
    parent.tabIndex = -1;
    parent.focus({ preventScroll: true });
  };
  return button;
}

async function copyText(element, button) {
  getSelection().selectAllChildren(element);
  const label = button.textContent;
  try {
    await navigator.clipboard.writeText(element.textContent);
    button.textContent = "Copied";
  } catch {
    // A page in a sandbox or served over plain HTTP has no clipboard.
    button.textContent = document.execCommand("copy") ? "Copied" : "Selected";
  }
  setTimeout(() => (button.textContent = label), 1200);
}
