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
_SWEEP = """([thread, offsets]) => {
  const set = (id, value, kind) => {
    const control = document.getElementById(id);
    control.value = value;
    control.dispatchEvent(new Event(kind));
  };
  set("thread", thread, "change");
  return offsets.map((offset) => (set("slider", offset, "input"), (READ)()));
}"""


class Viewer:
    def __init__(self, page):
        self.page = page

    @property
    def offset(self):
        return int(self.page.input_value("#offset"))

    def texts(self, selector):
        return self.page.locator(selector).all_text_contents()

    def text(self, selector):
        return self.page.text_content(selector)

    def offsets(self, selector):
        read = "found => found.map((each) => Number(each.dataset.offset))"
        return self.page.locator(selector).evaluate_all(read)

    def sweep(self, thread, offsets, read):
        """What the JavaScript function `read` returns at each offset."""
        return self.page.evaluate(_SWEEP.replace("READ", read), [thread, list(offsets)])

    def states(self, thread, offsets, part="root"):
        """The state that the page shows as JSON at each offset, decoded."""
        if self.page.get_attribute("#as-json", "aria-pressed") == "false":
            self.page.click("#as-json")
        read = f"() => document.querySelector('#state .{part} .json')?.textContent"
        decode = ValueCodec(mode="read").decode
        return [
            text and {key: decode(tree) for key, tree in json.loads(text).items()}
            for text in self.sweep(thread, offsets, read)
        ]

    def active(self):
        """The phase of each node that is lit."""
        read = "found => found.map(({dataset}) => [dataset.node, dataset.phase])"
        return dict(self.page.locator('.node:not([data-phase=""])').evaluate_all(read))


def offsets_of(log, thread, kind=None):
    return [event.offset for event in log.events(thread) if kind in (None, event.kind)]


def find(log, thread, kind, **fields):
    """The offset of the first such event."""
    return next(
        event.offset
        for event in log.events(thread)
        if event.kind == kind and all(getattr(event, k) == v for k, v in fields.items())
    )
