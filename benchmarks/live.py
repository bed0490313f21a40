"""How long the live page takes on a log of many threads, and to follow a long one.

python -m benchmarks.live [--threads 100000] [--events 50000] [--log FILE]

Needs Playwright and a `chromium` on PATH. The threads are those of `benchmarks.queries`, and the
long one is the chat of `benchmarks.viewer`. The server is in this process, which is the CPU time.
"""

import argparse
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import Page, sync_playwright

from benchmarks.queries import write_log
from benchmarks.viewer import EVENTS_PER_STEP, State, record, speak
from eventpregel import START, EventLog, StateGraph
from eventpregel.server.app import create_viewer
from tests.serving.servers import serving
from tests.viewer.browser import FLAGS


def measure(what: str, act: Callable[[], object], times: int = 3) -> None:
    walls, cpu = [], time.process_time()
    for _ in range(times):
        start = time.perf_counter()
        act()
        walls.append(time.perf_counter() - start)
    cpu = (time.process_time() - cpu) / times
    print(f"| {what} | {statistics.median(walls):.2f} s | {cpu:.2f} s |", flush=True)


@contextmanager
def viewing(page: Page, path: Path) -> Iterator[Callable[[str, str], Callable[[], None]]]:
    """Gives a maker of actions, each of which loads a link anew and waits for a selector."""
    with EventLog(path, readonly=True) as log, serving(create_viewer(log, "log", None)) as url:

        def opening(link: str, selector: str) -> Callable[[], None]:
            def act() -> None:
                page.goto("about:blank")
                page.goto(f"{url}/#{link}")
                page.wait_for_selector(selector)

            return act

        yield opening
        page.goto("about:blank")


def many(page: Page, path: Path, threads: int) -> None:
    with viewing(page, path) as opening:
        thread = opening(f"thread=thread-{threads // 2:06}", "#timeline .line")
        measure("the first opening", opening("", ".building:visible, a.thread"), 1)
        measure("a thread, while the tables are built", thread, 1)
        measure("the rest of the build", opening("", "a.thread"), 1)
        measure("the overview", opening("", "a.thread"))
        measure("the overview by tokens", opening("sort=tokens", "a.thread"))
        measure("a search for one customer", opening(f"q=customer{threads // 2}", "a.thread"))
        measure("a search that finds every thread", opening("q=refund", "a.thread"))
        measure("the inbox", opening("view=inbox", "a.asked"))
        measure("a thread", thread)


def long(page: Page, path: Path, events: int) -> None:
    with EventLog(path, fsync=False) as log:
        record(log, events // EVENTS_PER_STEP)
        graph = StateGraph(State).add_node(speak).add_edge(START, "speak").compile(log)

        def follow() -> None:
            before = page.inner_text("#last")
            graph.invoke({}, {"configurable": {"thread_id": "t"}})
            page.wait_for_selector(f"#last:not(:text-is('{before}'))")

        with viewing(page, path) as opening:
            measure(f"a thread of {events:,} events", opening("thread=t", "#timeline .line"), 1)
            measure("one more run in it, until it is shown", follow, 7)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=100_000)
    parser.add_argument("--events", type=int, default=50_000)
    parser.add_argument("--log", type=Path, help="A log that `benchmarks.queries --keep` left.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        path = options.log or Path(folder, "many.db")
        if options.log is None:
            write_log(path, options.threads)
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=FLAGS)
        page = browser.new_page(viewport={"width": 1366, "height": 768})
        page.set_default_timeout(0)
        print("| action | median | the server's CPU |\n|---|---|---|")
        many(page, path, options.threads)
        long(page, Path(folder, "long.db"), options.events)
    print(f"load average {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores")


if __name__ == "__main__":
    main()
