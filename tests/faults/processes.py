"""Child processes of the tests' own."""

import multiprocessing
import os
import subprocess
import sys
import traceback
import warnings
from contextlib import contextmanager

import pytest

from tests.faults.support import PATIENCE, ROOT

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork and POSIX signals")


class Child:
    """A forked process that runs `function(child, *arguments)`. Both ends `send` and `receive`."""

    def __init__(self, function, *arguments):
        context = multiprocessing.get_context("fork")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=self._main, args=(theirs, function, arguments))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*multi-threaded", DeprecationWarning)
            self._process.start()
        theirs.close()

    def _main(self, pipe, function, arguments):
        self._pipe.close()
        self._pipe = pipe
        try:
            self.send(function(self, *arguments))
        except BaseException:
            self.send(AssertionError(f"In the child process:\n{traceback.format_exc()}"))

    def send(self, message):
        self._pipe.send(message)

    def receive(self, patience=PATIENCE):
        """The next message. The child's last one is what its function returned."""
        assert self._pipe.poll(patience), "the other process hangs"
        message = self._pipe.recv()
        if isinstance(message, AssertionError):
            raise message
        return message

    def has_spoken(self, within=0):
        return self._pipe.poll(within)

    def signal(self, number):
        os.kill(self._process.pid, number)

    def kill(self):
        self._process.kill()
        self._process.join()

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.kill()
        self._process.close()
        self._pipe.close()


@contextmanager
def children(count, function, *arguments):
    """`count` children, each given its number, that start together."""

    def main(child, number):
        child.receive()
        return function(number, *arguments)

    started = []
    try:
        started.extend(Child(main, number) for number in range(count))
        for child in started:
            child.send("go")
        yield started
    finally:
        for child in started:
            child.__exit__()


def in_new_interpreter(function, *arguments, **environment):
    """Call a module's function with text arguments, in a Python that shares nothing with this."""
    code = (
        f"from {function.__module__} import {function.__name__} as f; import sys; f(*sys.argv[1:])"
    )
    done = subprocess.run(
        [sys.executable, "-c", code, *map(str, arguments)],
        cwd=ROOT,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=2 * PATIENCE,
    )
    assert done.returncode == 0, done.stderr
    return done
