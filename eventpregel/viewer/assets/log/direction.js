// Text that is written from right to left. Each piece of a log's text is laid out in its own
// direction, apart from the page's words around it.

const RIGHT_TO_LEFT =
  /[\u0590-\u08ff\ufb1d-\ufdff\ufe70-\ufefc\u{10800}-\u{10fff}\u{1e800}-\u{1efff}]/u;
const ISOLATED = /[\u2066\u2067][^\u2069]*\u2069/g;
const RIGHT_TO_LEFT_QUOTE = /(\u2067[^\u2066\u2067\u2069]*\u2069)/;
const WORD = /\p{L}[\p{L}\p{M}]*/gu;

/** "rtl" if the first word or most words run that way. A browser would ask only the first. */
function directionOf(text) {
  const words = text.replace(ISOLATED, "").match(WORD) ?? text.match(WORD) ?? [""];
  const against = words.filter((word) => RIGHT_TO_LEFT.test(word));
  return against[0] === words[0] || 2 * against.length > words.length ? "rtl" : "ltr";
}

/** These two can show the digits of an account in reverse, so they are spelled and not obeyed. */
const spellOverrides = (text) =>
  text.replace(/[\u202d\u202e]/g, (mark) => `\\u${mark.charCodeAt(0).toString(16)}`);

/** A line of JSON or of a diff, with each string in it isolated. */
const isolateQuoted = (line) => line.replace(/(?<=")(?:[^"\\]|\\.)+/g, isolate);

/** The text, fit to be joined with other words in one string. */
function isolate(text) {
  if (!RIGHT_TO_LEFT.test(text)) return text;
  return `${directionOf(text) === "rtl" ? "\u2067" : "\u2066"}${text}\u2069`;
}
