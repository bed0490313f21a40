"""The threads, pool jobs and coroutines in which a task's code runs."""

import threading

from eventpregel.runtime.flow import current_task


def current_strand() -> object:
    """Stands for the running coroutine, pool job or thread: code whose calls come one by one."""
    return current_task() or threading.current_thread()
