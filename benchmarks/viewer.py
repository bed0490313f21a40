"""How long the viewer takes to write, open and scrub a long thread.

python -m benchmarks.viewer [--events 50000] [--growth]

Needs Playwright and a `chromium` on PATH. The thread is a chat that never forgets: each step calls
a model and adds its reply, so the state and the why chain grow to a fifth of the events.
"""

import argparse
import operator
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from random import Random
from typing import Annotated, Any, TypedDict

from playwright.sync_api import Page, sync_playwright

from eventpregel import END, START, EventLog, StateGraph, effect
from eventpregel.viewer import render
from tests.viewer.browser import FLAGS
from tests.viewer.scenes import chat_with_a_subgraph

EVENTS_PER_STEP = 5
SENTENCE = "the order was sent on time but a parcel came late so we refund part of it today"

# From the change of a control to the end of the layout that it causes.
TIMED = """async ([id, values]) => {
  const control = document.querySelector(id), times = [];
  for (const value of values) {
    await new Promise(requestAnimationFrame);
    const start = performance.now();
    control.value = value;
    control.dispatchEvent(new Event(control.matches("button") ? "click" : "input"));
    document.body.offsetHeight;
    times.push(performance.now() - start);
  }
  return times;
}"""


class State(TypedDict):
    turn: int
    messages: Annotated[list[dict[str, str]], operator.add]


class Turn(TypedDict):
    turn: int


@effect
def model(turn: int) -> dict[str, str]:
    words = Random(turn).choices(SENTENCE.split(), k=20)
    return {"role": ("user", "assistant")[turn % 2], "content": " ".join(words)}


def speak(state: Turn) -> dict[str, Any]:
    return {"turn": state["turn"] + 1, "messages": [model(state["turn"])]}


def record(log: EventLog, steps: int) -> None:
    def route(state: Turn) -> str:
        return "speak" if state["turn"] < steps else END

    builder = StateGraph(State).add_node(speak).add_edge(START, "speak")
    app = builder.add_conditional_edges("speak", route).compile(checkpointer=log)
    app.invoke({"turn": 0}, {"configurable": {"thread_id": "t"}, "recursion_limit": steps + 2})


def reopen(page: Page) -> float:
    """Milliseconds from navigation to the first frame after the log is shown."""
    page.reload(wait_until="commit")
    page.wait_for_selector("#notice:not([aria-busy])", state="attached")
    return float(page.evaluate("new Promise(requestAnimationFrame).then(() => performance.now())"))


def measure(page: Page, what: str, run: Callable[[], Sequence[float]], rounds: int = 1) -> None:
    """Print the times, and the main thread's mean CPU time, which a busy machine changes less."""
    times, cpu = [], 0.0
    for _ in range(rounds):
        session = page.context.new_cdp_session(page)
        session.send("Performance.enable")  # Counts from now, or from a later navigation.
        times += run()
        metrics = session.send("Performance.getMetrics")["metrics"]
        cpu += next(metric["value"] for metric in metrics if metric["name"] == "ThreadTime")
        session.detach()
    median, worst, mean_cpu = statistics.median(times), max(times), 1000 * cpu / len(times)
    print(f"{what:<20}median {median:6.0f} ms, worst {worst:6.0f} ms, CPU {mean_cpu:6.0f} ms")


def browse(path: Path, head: int) -> None:
    moves = {
        "why, from the head": ("[data-key=messages] .key", [""] * 3),
        "step to the next": ("#slider", list(range(head - 200, head))),
        "jump anywhere": ("#slider", Random(0).sample(range(head), 200)),
        "search": ("#search", ["parcel came", "refund", "no such text"]),
    }
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=FLAGS)
        page = browser.new_page(viewport={"width": 1366, "height": 768})
        page.goto(path.as_uri())
        page.wait_for_selector("#notice:not([aria-busy])", state="attached")
        measure(page, "open", lambda: [reopen(page)], rounds=5)
        for what, move in moves.items():
            measure(page, what, partial(page.evaluate, TIMED, move))
            page.keyboard.press("Escape")
        browser.close()


def growth() -> None:
    """The size of the page for a chat whose node calls a subgraph, at two lengths."""
    for what, is_forking in ("in one thread", False), ("forked at each turn", True):
        for turns in 60, 600:
            with EventLog() as log:
                chat_with_a_subgraph(log, turns, is_forking=is_forking)
                cpu = time.process_time()
                size = len(render(log)) / 1e6
            print(f"{turns} turns {what}: {size:.2f} MB, CPU {time.process_time() - cpu:.1f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=50_000)
    parser.add_argument("--growth", action="store_true", help=growth.__doc__)
    options = parser.parse_args()
    if options.growth:
        growth()
        return
    steps = options.events // EVENTS_PER_STEP
    with tempfile.TemporaryDirectory() as folder:
        database, path = Path(folder, "log.db"), Path(folder, "page.html")
        with EventLog(database, fsync=False) as log:
            record(log, steps)
            events = log.verify().events
            start, cpu = time.perf_counter(), time.process_time()
            path.write_text(render(log, "t"), encoding="utf-8")
            written, cpu = time.perf_counter() - start, time.process_time() - cpu
        sizes = [file.stat().st_size / 1e6 for file in (database, path)]
        print(f"{events:,} events: the log takes {sizes[0]:.1f} MB and the page {sizes[1]:.1f} MB")
        print(f"{'write':<20}{written:.1f} s, CPU {cpu:.1f} s")
        browse(path, events - 1)
    print(f"load average {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores")


if __name__ == "__main__":
    main()
