"""Settings for the whole suite.

Hypothesis runs a quick, repeatable profile unless given `--hypothesis-profile=long`, which draws
fresh examples, and many more of them. `unshrunk` is the quick one, but reports a failure as soon
as it finds one.
"""

import os
import signal
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis.internal.conjecture import providers

# LangChain would otherwise send every test's trace out, on a machine that is set up for it.
os.environ["LANGSMITH_TRACING"] = "false"
os.environ["LANGCHAIN_TRACING_V2"] = "false"

os.environ.pop("PYTEST_ADDOPTS", None)  # It is for this suite, and not for those that tests run.
os.environ.pop("EVENTPREGEL_KEY", None)  # It would encrypt every test's log.

# A shell's background job ignores Ctrl-C, and so would the commands that the tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)

# No deadlines and no speed checks: a busy machine must not fail a test.
_patient = settings(deadline=None, suppress_health_check=[HealthCheck.too_slow], print_blob=True)
settings.register_profile("quick", _patient, max_examples=100, derandomize=True, database=None)
settings.register_profile("long", _patient, max_examples=700, derandomize=False)
settings.register_profile(
    "unshrunk", settings.get_profile("quick"), phases=[Phase.explicit, Phase.generate]
)
settings.load_profile("quick")

# Hypothesis also draws constants from whichever modules are loaded, which under `-n` depends
# on the tests that ran before. Without them, a seed gives the same examples every time.
providers._get_local_constants = lambda: providers._local_constants


@pytest.fixture(scope="session", autouse=True)
def cache_folder(tmp_path_factory):
    """The query tables of a log on PostgreSQL go here, not in the cache of the real user."""
    os.environ["EVENTPREGEL_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


def pytest_addoption(parser):
    parser.addoption("--note-slow", metavar="FILE", help="list the slow tests that pass")
    parser.addoption("--leave-out", metavar="FILE", help="deselect the tests in such a list")


def pytest_terminal_summary(terminalreporter, config):
    if path := config.getoption("--note-slow"):
        slow = [
            each.nodeid for each in terminalreporter.getreports("passed") if each.duration > 0.1
        ]
        Path(path).write_text("\n".join(slow))


def pytest_collection_modifyitems(config, items):
    if path := config.getoption("--leave-out"):
        listed = set(Path(path).read_text().splitlines())
        config.hook.pytest_deselected(items=[item for item in items if item.nodeid in listed])
        items[:] = [item for item in items if item.nodeid not in listed]
