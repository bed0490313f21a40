"""A what-if's threads on the cluster."""

import pytest

from eventpregel import EventLog, InMemoryStore, what_if
from tests.cli.support import data
from tests.whatif.claims import MADE, cautious, record


def test_threads_are_spread_under_one_limit_and_their_branches_come_back(cluster, tmp_path):
    from eventpregel import RayExecutor

    log, into = record(EventLog(tmp_path / "a.db", fsync=False), more=6), tmp_path / "b.db"
    options = {"answer": lambda question: True, "max_live_calls": 7, "executor": RayExecutor()}
    report = what_if(cautious(), log, into=into, **options)
    assert (report.calls.live, report.outcomes["stopped"], MADE) == (7, 3, [])
    words = "tests.whatif.claims:cautious", tmp_path / "a.db", "--into", into, "--answer", "true"
    again = data("whatif", *words, "--ray", "auto")  # It finds this process connected already.
    assert (again["calls"]["live"], again["outcomes"]["changed"]) == (3, 7)
    with pytest.raises(TypeError, match="pass a function that builds it"):
        what_if(cautious().copy({"store": InMemoryStore()}), log, **options)
