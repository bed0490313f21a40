"""Run the benchmarks and print their tables: `python -m benchmarks [NAME ...]`."""

import argparse
import json
import os
import platform
import sqlite3
import statistics
import subprocess
import sys
import tempfile
from importlib.metadata import version
from typing import NamedTuple

from benchmarks import chart
from benchmarks.growth import GROWTH

BOTH = ("langgraph", "langgraph-delta")


class Comparison(NamedTuple):
    title: str
    unit: str
    target: float | None
    rivals: tuple[str, ...] = ("langgraph",)
    beside: str | None = None  # a workload of ours to take in the same rounds
    rounds: int = 9
    of_plain: bool = False  # Its target is against plain LangGraph, and not against the faster.


def _agent(title, target):
    return Comparison(title, "turn", target, BOTH, rounds=3, of_plain=True)


COMPARISONS = {
    "model": _agent("a chat of 300 turns that calls a model", 5),
    "model-subgraph": _agent("the same inside a subgraph", 5),
    "model-reducer": _agent("the same with a reducer of one's own", 4),
    "model-pydantic": _agent("the same with a pydantic state", 4),
    "create-agent": _agent("`create_agent` with a tool, 100 turns", 3),
    # A sample of this one lasts 30 ms, so a moment's noise can double it.
    "loop": Comparison("1,000-step loop with a router, no checkpointer", "step", 10, rounds=25),
    "loop-sqlite": Comparison("the loop on SQLite, `fsync=False`", "step", 5),
    "loop-fsync": Comparison("the loop with fsync", "step", 3, beside="bare-commit"),
    "fan-out": Comparison("2,000 Sends into a list", "task", 8, BOTH, "fan-out-20000", 3),
    "many-threads": Comparison("200 threads of 10 steps under asyncio", "step", 8, rounds=15),
    "chat": Comparison("chat of 1,000 turns", "turn", 8, BOTH, rounds=3),
    "chat-no-role": Comparison("the chat, its dicts without `role`", "turn", None, BOTH, rounds=3),
    "chat-langchain": Comparison("the chat with LangChain messages", "turn", 5, BOTH, rounds=3),
    "start-up": Comparison("start to first result, no checkpointer", "run", 5),
    "postgres-1": Comparison("the loop on PostgreSQL, 1 worker", "step", 3),
    "postgres-4": Comparison("the loop on PostgreSQL, 4 workers", "step", 3),
}
BESIDE = {
    "bare-commit": ("a step with fsync, against a bare SQLite commit", 1.7),
    "fan-out-20000": ("time per task, 20,000 Sends against 2,000", 1.5),
}


def take(name, engine, scale):
    """One sample, in a process of its own, so that neither engine inherits the other's heap."""
    print(f"{name} on {engine}", file=sys.stderr)
    command = [sys.executable, "-m", "benchmarks.workloads", name, engine, str(scale)]
    environment = {**os.environ, "LANGSMITH_TRACING": "false"}
    return json.loads(subprocess.check_output(command, env=environment))


def median(samples, what="seconds"):
    return statistics.median(sample[what] for sample in samples)


def duration(seconds):
    return f"{seconds * 1e6:.0f} µs" if seconds < 1e-3 else f"{seconds * 1e3:,.1f} ms"


def verdict(met):
    return "met" if met else "**missed**"


def compare(name, scale, rounds):
    """The row of one comparison, its ratio, and the rows about ourselves that come with it."""
    spec = COMPARISONS[name]
    samples, beside = {engine: [] for engine in ("eventpregel", *spec.rivals)}, []
    for _ in range(rounds or spec.rounds):
        for engine, taken in samples.items():
            taken.append(take(name, engine, scale))
        if spec.beside:
            beside.append(take(spec.beside, "eventpregel", scale))
    if len({json.dumps(each["result"]) for taken in samples.values() for each in taken}) > 1:
        raise SystemExit(f"The engines disagree on the result of {name}: {samples}")

    ours = median(samples["eventpregel"])
    ratio = min(median(samples[rival]) for rival in spec.rivals) / ours
    theirs = [duration(median(samples[rival])) if rival in samples else "" for rival in BOTH]
    row = [f"{spec.title}, a {spec.unit}", *theirs, duration(ours), f"{ratio:.1f}×"]
    if spec.of_plain:
        faster, ratio = ratio, median(samples["langgraph"]) / ours
        row[-1] = f"{ratio:.1f}×" + (f" ({faster:.1f}×)" if faster < ratio else "")
    row += [f"{spec.target}×", verdict(ratio >= spec.target)] if spec.target else ["none", ""]
    extra = []
    if beside:
        (what, limit), times = BESIDE[spec.beside], [ours, median(beside)]
        first, second = times if spec.beside == "bare-commit" else reversed(times)
        figure = f"{first / second:.2f}× ({duration(first)} against {duration(second)})"
        extra.append((what, figure, f"at most {limit}×", first / second <= limit))
    if name == "chat":
        size, plain, delta = (median(taken, "bytes") / 1e6 for taken in samples.values())
        figure = f"{size:.1f} MB (LangGraph: {plain:,.0f} MB, or {delta:.0f} with DeltaChannel)"
        extra.append(("the chat's file, for 1 MB of text", figure, "at most 7 MB", size <= 7))
    return row, ratio, extra


def table(header, rows):
    if rows:
        for row in header, ["---"] * len(header), *rows:
            print("|", " | ".join(row), "|")
        print()


def main():
    names = [*COMPARISONS, *GROWTH]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: all of {names}")
    parser.add_argument("--rounds", type=int, help="samples of each engine, for every comparison")
    parser.add_argument("--shrink", type=int, default=1, help="divide the sizes, to try things out")
    parser.add_argument("--chart", metavar="PNG", help="draw the comparisons")
    options = parser.parse_args()
    if unknown := set(options.names) - set(names):
        parser.error(f"no benchmark is named {sorted(unknown)}; choose from {names}")

    rows, ratios, own = [], {}, []
    for name in options.names or names:
        if name in COMPARISONS:
            row, ratio, extra = compare(name, options.shrink, options.rounds)
            ratios[COMPARISONS[name].title] = ratio, COMPARISONS[name].target
            rows.append(row)
            own += extra
        else:
            with tempfile.TemporaryDirectory() as folder:
                own += GROWTH[name](folder, options.shrink)
    print(
        f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()},"
        f" SQLite {sqlite3.sqlite_version}, LangGraph {version('langgraph')}\n"
    )
    table(
        ["workload", "LangGraph", "with DeltaChannel", "eventpregel", "faster by", "target", ""],
        rows,
    )
    own = [[*row[:3], "" if row[3] is None else verdict(row[3])] for row in own]
    table(["measure", "figure", "target", ""], own)
    if options.chart and ratios:
        chart.draw(ratios, options.chart)


if __name__ == "__main__":
    main()
