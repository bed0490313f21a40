"""Driving the page through its own controls."""

import json

from eventpregel.codec import ValueCodec

FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]

# One call for a whole thread: a round trip for each offset would take minutes.
_SWEEP = """async ([thread, offsets]) => {
  const set = (id, value, kind) => {
    const control = document.getElementById(id);
    control.value = value;
    control.dispatchEvent(new Event(kind));
  };
  set("thread", thread, "change");
  await new Promise(setTimeout);
  return offsets.map((offset) => (set("slider", offset, "input"), (READ)()));
}"""

_OPEN = """(link) => new Promise((done) => {
  addEventListener("hashchange", () => requestAnimationFrame(() => setTimeout(done)), {once: true});
  location.hash = link;
})"""


class Viewer:
    def __init__(self, page):
        self.page = page

    @property
    def offset(self):
        return int(self.value("#offset"))

    @property
    def thread(self):
        return self.value("#thread")

    def open(self, link):
        """Follow a link within the page."""
        self.page.evaluate(_OPEN, link)

    def link(self, ending):
        """The page's link, once it has caught up."""
        self.page.wait_for_url(f"**{ending}", wait_until="commit")
        return self.page.evaluate("() => location.hash.slice(1)")

    def back(self, then):
        """Press the browser's Back, and wait for what it should show."""
        self.page.evaluate("() => history.back()")
        self.page.wait_for_selector(f"{then}:not(main[hidden])", state="attached")

    def row(self, thread):
        """The status, the note and the tokens in the overview."""
        return self.texts(f".thread:has(b[title='{thread}']) > :is(.status, .note, .tokens)")

    def each(self, selector, read):
        """What the JavaScript expression `read` gives for each element, which it calls `e`."""
        found = "[...document.querySelectorAll(selector)]"
        return self.page.evaluate(f"(selector) => {found}.map((e) => {read})", selector)

    def value(self, selector):
        return self.each(selector, "e.value")[0]

    def shows(self, selector):
        return any(self.each(selector, "e.checkVisibility()"))

    def texts(self, selector):
        return self.each(selector, "e.textContent")

    def text(self, selector):
        return self.texts(selector)[0]

    def offsets(self, selector):
        return self.each(selector, "Number(e.dataset.offset)")

    def sweep(self, thread, offsets, read):
        """What the JavaScript function `read` returns at each offset."""
        return self.page.evaluate(_SWEEP.replace("READ", read), [thread, list(offsets)])

    def states(self, thread, offsets, part="root"):
        """The state that the page shows as JSON at each offset, decoded."""
        if self.shows("#as-json[aria-pressed=false]"):
            self.page.click("#as-json")
        read = f"() => document.querySelector('#state .{part} .json')?.textContent"
        decode = ValueCodec(mode="read").decode
        return [
            text and {key: decode(tree) for key, tree in json.loads(text).items()}
            for text in self.sweep(thread, offsets, read)
        ]

    def active(self):
        """The phase of each node that is lit."""
        return dict(self.each('.node:not([data-phase=""])', "[e.dataset.node, e.dataset.phase]"))


def offsets_of(log, thread, kind=None):
    return [event.offset for event in log.events(thread) if kind in (None, event.kind)]


def find(log, thread, kind, **fields):
    """The offset of the first such event."""
    return next(
        event.offset
        for event in log.events(thread)
        if event.kind == kind and all(getattr(event, k) == v for k, v in fields.items())
    )
