"""Where parcels are worked on: in this process, in several, or on an executor's cluster."""

import signal
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, closing, contextmanager
from functools import partial
from typing import NamedTuple, Protocol

from eventpregel.whatif.parcels import Case, parcels
from eventpregel.whatif.rerun import Settings
from eventpregel.whatif.worker import Done, Worker

_worker: Worker
"""That of this process, if it is one of a pool's."""


class Pool(NamedTuple):
    workers: int
    submit: Callable[[Sequence[Case]], Future[list[Done]]]


class Cluster(Protocol):
    """An executor that can also spread a what-if's threads, as `RayExecutor` does."""

    def pool(self, settings: Settings, max_live_calls: int) -> AbstractContextManager[Pool]: ...


def local_worker(settings: Settings, max_live_calls: int) -> Worker:
    """One that has all the live calls to itself."""
    return Worker(settings, partial(threading.Semaphore(max_live_calls).acquire, False))


def here(
    settings: Settings, max_live_calls: int, cases: Iterable[Case]
) -> Generator[Done, None, None]:
    with closing(local_worker(settings, max_live_calls)) as worker:
        yield from worker.work(cases)


def spread(
    opening: AbstractContextManager[Pool], cases: Iterable[Case]
) -> Generator[Done, None, None]:
    """In the order of the cases, of which only a few are out at a time."""
    with opening as pool:
        out: deque[Future[list[Done]]] = deque()
        for parcel in parcels(cases, pool.workers):
            out.append(pool.submit(parcel))
            if len(out) > 2 * pool.workers:
                yield from out.popleft().result()
        while out:
            yield from out.popleft().result()


@contextmanager
def processes(settings: Settings, max_live_calls: int, jobs: int) -> Iterator[Pool]:
    """They are forked, since a graph is full of lambdas and clients that cannot be pickled."""
    import multiprocessing
    from concurrent.futures import ProcessPoolExecutor

    if "fork" not in multiprocessing.get_all_start_methods():
        raise ValueError("This system cannot fork a process. Leave `jobs` out, or use Ray.")
    context = multiprocessing.get_context("fork")
    left = context.Value("d", max_live_calls)  # A semaphore cannot count so high on every system.

    def take() -> bool:
        with left.get_lock():
            left.value -= 1
            return bool(left.value >= 0)

    pool = ProcessPoolExecutor(jobs, context, _start, (Worker(settings, take),))
    try:
        yield Pool(jobs, lambda parcel: pool.submit(_work, parcel))
    finally:
        pool.shutdown(cancel_futures=True)


def _start(worker: Worker) -> None:
    global _worker
    _worker = worker
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # The parent alone reports a Ctrl-C.


def _work(parcel: Sequence[Case]) -> list[Done]:
    return list(_worker.work(parcel))
