"""Deleting 1,000 threads of 100,000, and archiving as many, while another process runs threads."""

import glob
import itertools
import mmap
import multiprocessing
import os
import time
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import TypedDict

import eventpregel as ep
from benchmarks.workloads import config
from eventpregel.log.chain import GENESIS, new_row
from eventpregel.log.eventlog import repository_of

EVERY, TOGETHER = 100, 10
KEPT, DOOMED = "(kept text)", "(lost text)"


class Claim(TypedDict):
    text: str
    step: int


def _graph(log):
    builder = ep.StateGraph(Claim).add_node("work", lambda state: {"step": state["step"] + 1})
    builder.add_edge(ep.START, "work")
    builder.add_conditional_edges("work", lambda state: "work" if state["step"] < 2 else ep.END)
    return builder.compile(log)


def _copy(recorded, number):
    """Of every hundred threads, one is to be deleted and one is old."""
    previous, text = GENESIS, DOOMED if number % EVERY == 0 else KEPT
    for _, offset, kind, at, payload, _ in recorded:
        when = "2001" + at[4:] if number % EVERY == EVERY // 2 else at
        data = payload.replace(KEPT, text).encode()
        yield (row := new_row(previous, f"claim-{number}", offset, kind, when, data))
        previous = row.hash


def _fill(log, threads):
    """Copies of one real run, ten at a time with their events interleaved, as on a server."""
    with ep.EventLog() as model:
        _graph(model).invoke({"text": KEPT * 40, "step": 0}, config())
        recorded = list(repository_of(model).database.read("t"))
    database = repository_of(log).database
    for first in range(0, threads, 1000):
        with database.transaction() as execute:
            for start in range(first, min(first + 1000, threads), TOGETHER):
                copies = (_copy(recorded, number) for number in range(start, start + TOGETHER))
                database.append(execute, [*itertools.chain(*zip(*copies, strict=True))])
    return threads * len(recorded)


def _keep_running(location, pipe):
    times = []
    with ep.EventLog(location) as log:
        app = _graph(log)
        pipe.send("ready")
        while not pipe.poll(0.005):
            start = time.perf_counter()
            app.invoke({"text": KEPT, "step": 0}, config(os.urandom(8).hex()))
            times.append(time.perf_counter() - start)
    pipe.send(times)


@contextmanager
def _beside_runs(location, figures):
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_keep_running, args=(location, theirs), daemon=True)
    process.start()
    ours.recv()
    start, cpu = time.perf_counter(), time.process_time()
    yield
    seconds, cpu = time.perf_counter() - start, time.process_time() - cpu
    ours.send("stop")
    times = ours.recv()
    process.join()
    others = f"{len(times):,} other runs meanwhile, the slowest {max(times, default=0):.2f} s"
    figures.append((f"{seconds:.1f} s ({cpu:.1f} s of CPU); {others}", seconds))


def _holds(path, text):
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        return data.find(text.encode()) >= 0


def retention(folder, scale, location=None):
    location, threads, figures = location or os.path.join(folder, "log.db"), 100_000 // scale, []
    with ep.EventLog(location, fsync=False) as log:
        events = _fill(log, threads)
    files, count = glob.glob(f"{folder}/log.db"), threads // EVERY
    size = "".join(f", {os.path.getsize(file) / 1e6:.0f} MB" for file in files)

    with _beside_runs(location, figures), ep.EventLog(location) as log:
        erased = log.delete_threads(f"claim-{number}" for number in range(0, threads, EVERY))
    assert len(erased) == count
    assert all(_holds(file, KEPT) and not _holds(file, DOOMED) for file in files)
    with _beside_runs(location, figures), ep.EventLog(location) as log:
        report = log.archive(os.path.join(folder, "old"), before=datetime(2002, 1, 1, tzinfo=UTC))
    assert len(report.archived) == count

    (deleting, seconds), (archiving, slower) = figures
    what = f"deleting {count:,} threads of {threads:,} ({events:,} events{size})"
    yield what, deleting, "under 10 s", seconds < 10
    yield f"archiving {count:,} more", archiving, "under 60 s", slower < 60
