"""What the query tables cost on a log of many threads.

python -m benchmarks.queries [--threads 100000] [--keep FOLDER]

Each thread asks a model, and then a person, whether to pay; one in a hundred still waits. Two such
threads are really run. The others are copies of their events, each with its own customer, amount,
words and day. Each command is timed as a process of its own, start-up included.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path
from random import Random
from typing import Any, TypedDict

from eventpregel import START, Command, EventLog, StateGraph, effect, interrupt
from eventpregel.log.chain import GENESIS, new_row
from eventpregel.log.eventlog import repository_of

MODELS = ["gpt-4o", "gpt-4o-mini", "claude-sonnet-4-5"]
PAYMENTS = """SELECT thread, args ->> 'amount' AS amount, (
    SELECT actor FROM questions WHERE thread = calls.thread AND answered_offset < calls.offset
    AND NOT EXISTS (SELECT 1 FROM runs WHERE thread = calls.thread AND mode = 'input'
        AND offset BETWEEN answered_offset AND calls.offset)
    ORDER BY answered_offset DESC LIMIT 1
) AS approved_by FROM calls
WHERE name = 'pay' AND outcome = 'returned' AND CAST(args ->> 'amount' AS REAL) > 1000"""


class State(TypedDict, total=False):
    request: str
    amount: int
    reply: str
    receipt: str


@effect(read_only=True)
def ask(prompt: str) -> dict[str, Any]:
    usage = {"prompt_tokens": 900, "completion_tokens": 60}
    return {"model": "MODEL", "text": "A refund is due.", "usage": usage}


@effect
def pay(amount: int) -> str:
    return "paid"


def propose(state: State) -> State:
    return {"reply": ask(state["request"])["text"], "amount": 987654321}


def settle(state: State) -> State:
    return {"receipt": pay(state["amount"]) if interrupt({"pay": state["amount"]}) else ""}


BUILDER = StateGraph(State).add_sequence([propose, settle]).add_edge(START, "propose")


def run(log: EventLog, thread: str, *, approve: bool) -> None:
    app, config = BUILDER.compile(log), {"configurable": {"thread_id": thread}}
    app.invoke({"request": "REQUEST"}, config)
    if approve:
        app.invoke(Command(resume=True), config | {"metadata": {"actor": "manager"}})


def write_log(path: Path, threads: int) -> int:
    with EventLog() as log:
        run(log, "paid", approve=True)
        run(log, "waiting", approve=False)
        paid, waiting = (list(repository_of(log).database.read(name)) for name in log.threads())
    random, now, events = Random(1), datetime.now(UTC), 0
    words = [f"{random.getrandbits(24):x}" for _ in range(20_000)]
    with EventLog(path, fsync=False) as log:
        database = repository_of(log).database
        for first in range(0, threads, 1000):
            rows = []
            for number in range(first, min(first + 1000, threads)):
                name, previous = f"thread-{number:06}", GENESIS
                at = (now - timedelta(days=30 * (1 - number / threads))).isoformat()
                request = f"From customer{number}@example.com: {' '.join(random.sample(words, 25))}"
                amount = str(random.randint(1, 1010))
                for row in paid if number % 100 else waiting:
                    text = row.payload.replace("REQUEST", request).replace("987654321", amount)
                    payload = text.replace("MODEL", MODELS[number % 3]).encode()
                    rows.append(new_row(previous, name, row.offset, row.kind, at, payload))
                    previous = rows[-1].hash
            with database.transaction() as execute:
                database.append(execute, rows)
            events += len(rows)
    return events


def measure(label: str, *words: object, times: int = 1) -> None:
    """Print the run whose CPU time is the median."""
    cpu, wall, memory, rows = sorted(timed(words) for _ in range(times))[times // 2]
    print(f"| {label} | {rows:,} | {cpu:.2f} s | {wall:.2f} s | {memory:.0f} MB |", flush=True)


def timed(words: Sequence[object]) -> tuple[float, float, float, int]:
    start = time.perf_counter()
    command = [sys.executable, "-m", "eventpregel", *map(str, words), "--json"]
    with tempfile.TemporaryFile() as output:
        child = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output)
        _, status, used = os.wait4(child.pid, 0)
        child.returncode = os.waitstatus_to_exitcode(status)
        wall = time.perf_counter() - start
        assert child.returncode == 0, command
        output.seek(0)
        rows = len(json.load(output))
    return used.ru_utime + used.ru_stime, wall, used.ru_maxrss / 1024, rows


def questions(log: Path, prices: Path, threads: int) -> None:
    thrice = partial(measure, times=3)
    thrice("nothing new", "sql", log, "SELECT 1")
    thrice("payments above 1,000, and who approved each", "sql", log, PAYMENTS)
    thrice("`threads --waiting 1d`", "threads", log, "--waiting", "1d")
    thrice("`search` for a customer", "search", log, f"customer{threads // 2}@example.com")
    thrice("`usage --since 7d --prices`", "usage", log, "--since", "7d", "--prices", prices)
    thrice("`usage --since 7d`, at list prices", "usage", log, "--since", "7d")
    thrice("`threads --status paused`", "threads", log, "--status", "paused")


def main(folder: Path, threads: int) -> None:
    log, prices = folder / "agent.db", folder / "prices.json"
    prices.write_text(json.dumps({model: {"input": 2, "output": 8} for model in MODELS}))
    with ProcessPoolExecutor(1) as apart:  # A child's peak memory starts from its parent's.
        print(f"{threads:,} threads, {apart.submit(write_log, log, threads).result():,} events")
    print("| command | rows | CPU | wall | memory |\n|---|---|---|---|---|")
    # As after `pip install`. Compiling the list prices alone would take half a second each time.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    os.environ["PYTHONPYCACHEPREFIX"] = str(folder / "bytecode")
    measure("the first build", "sql", log, "SELECT 1")
    sizes = [path.stat().st_size / 2**20 for path in (log, folder / "agent.db-tables")]
    questions(log, prices, threads)
    with EventLog(log, fsync=False) as opened:
        for number in range(100):
            run(opened, f"new-{number}", approve=True)
    measure("catching up with 100 new threads", "sql", log, "SELECT 1")
    measure("`recover`, with nothing to do", "recover", "benchmarks.queries:BUILDER", log, times=3)
    measure("`delete` of one thread", "delete", log, "thread-000001")
    doomed = (f"thread-{number:06}" for number in range(2, threads, 100))
    measure("`delete` of every hundredth thread", "delete", log, *doomed)
    print("The log takes {:,.0f} MB, and its tables {:,.0f} MB.".format(*sizes))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=100_000)
    parser.add_argument("--keep", type=Path, help="An empty folder in which to leave the log.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        main(options.keep or Path(scratch), options.threads)
