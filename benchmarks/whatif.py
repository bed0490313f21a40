"""A what-if over many threads: `python -m benchmarks.whatif [THREADS]`.

Each thread has ten steps, a read-only call and a payment. Each what-if is the command itself, in a
process of its own, so its time includes starting up and its memory is its own.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from typing import TypedDict

from eventpregel import START, EventLog, StateGraph, effect

STEPS = 10


class Claim(TypedDict, total=False):
    amount: int
    score: int
    checks: int
    decision: str
    receipt: str


@effect(read_only=True)
def model(prompt, amount):
    return amount % 100


@effect
def pay(amount):
    return f"paid {amount}"


def build(prompt="Assess", limit=100):
    nodes = [("assess", lambda s: {"score": model(prompt, s["amount"]), "checks": 0})]
    nodes += [(f"check{n}", lambda s: {"checks": s["checks"] + 1}) for n in range(STEPS - 3)]
    nodes += [("decide", lambda s: {"decision": "pay" if s["score"] < limit else "review"})]
    nodes += [("pay", lambda s: {"receipt": s["decision"] == "pay" and pay(s["amount"])})]
    return StateGraph(Claim).add_sequence(nodes).add_edge(START, "assess")


unchanged = build
new_rule = partial(build, limit=90)
new_prompt = partial(build, prompt="Weigh", limit=90)


def measure(graph, db, threads):
    command = [sys.executable, "-m", "eventpregel", "whatif", f"benchmarks.whatif:{graph}", db]
    command += ["--compare", "decision", "--max-live-calls", str(threads), "--json"]
    began = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        report = json.load(process.stdout)
        _, _, used = os.wait4(process.pid, 0)
    outcomes = report["outcomes"]
    assert outcomes["same"] + outcomes["changed"] == threads, report["summary"]
    print(
        f"{graph}: {outcomes['changed']:,} changed, {used.ru_utime + used.ru_stime:.1f} s of CPU,"
        f" {time.perf_counter() - began:.1f} s in all, {used.ru_maxrss / 1024:.0f} MB"
    )


def main(threads):
    with tempfile.TemporaryDirectory() as folder:
        with EventLog(db := os.path.join(folder, "claims.db"), fsync=False) as log:
            app = build().compile(checkpointer=log)
            for number in range(threads):
                config = {"configurable": {"thread_id": f"claim-{number}"}}
                app.invoke({"amount": number}, config, durability="exit")
        for graph in "unchanged", "new_rule", "new_prompt":
            measure(graph, db, threads)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 10_000)
