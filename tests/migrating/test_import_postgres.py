"""Importing from a `PostgresSaver`."""

from urllib.parse import urlsplit

import pytest

pytest.importorskip("langgraph.checkpoint.postgres")

from langgraph.checkpoint.postgres import PostgresSaver

import eventpregel
from eventpregel import EventLog, LogError, import_langgraph
from tests.cli.support import cli
from tests.migrating.engines import LANGGRAPH, thread
from tests.migrating.scenarios import SCENARIOS
from tests.migrating.test_import_threads import CONFIG, comparable, history, present
from tests.storage.postgres_server import postgres_server  # noqa: F401


@pytest.fixture(scope="module")
def url(postgres_server):  # noqa: F811
    return postgres_server.new_database()


@pytest.fixture
def old(url):
    with PostgresSaver.from_conn_string(url) as saver:
        saver.setup()
        saver.conn.execute("TRUNCATE checkpoints, checkpoint_blobs, checkpoint_writes")
        yield saver


def begun(name, old, ran):
    theirs = SCENARIOS[name].build(LANGGRAPH, ran, old)
    SCENARIOS[name].before(LANGGRAPH, theirs, CONFIG)
    return theirs


@pytest.mark.parametrize(
    "name",
    [
        *["line-edited_in_the_past", "questions-second", "parallel-half", "joins-half_filled"],
        *["sends-half", "failure-answered", "handled-asking", "nested-second", "routed-failed"],
        *["remembers-second_call", "function-paused_again"],
    ],
)
def test_a_thread_reads_and_goes_on_as_in_langgraph(name, old, url):
    build, _, after = SCENARIOS[name]
    theirs = begun(name, old, ran := [])
    ours = build(eventpregel, ran_here := ran.copy(), log := EventLog())

    for _ in range(2):  # The second time, it is found unchanged.
        report = import_langgraph(url, log)
        assert (report.threads, report.skipped) == (["t"], [])

    assert (history(ours), present(ours)) == (history(theirs), present(theirs))
    result = comparable(after(LANGGRAPH, theirs, CONFIG)), present(theirs)
    assert (comparable(after(eventpregel, ours, CONFIG)), present(ours)) == result
    assert sorted(ran_here) == sorted(ran)
    assert "has changed in the source" in str(import_langgraph(url, log))


def test_older_tables_keep_sends_only_among_the_writes(old, url):
    begun("sends-pending", old, [])
    old.conn.execute("""UPDATE checkpoints SET checkpoint = checkpoint || '{"v": 3}'""")
    old.conn.execute("DELETE FROM checkpoint_blobs WHERE channel = '__pregel_tasks'")
    ours = SCENARIOS["sends-pending"].build(eventpregel, [], EventLog())
    import_langgraph(url, ours.checkpointer)
    assert ours.get_state(thread()).next == ("w", "w", "w")


def test_the_command_takes_a_url(old, url, tmp_path):
    begun("line-done", old, [])
    cli("import-langgraph", url, tmp_path / "new.db")
    with EventLog(tmp_path / "new.db") as log:
        assert log.threads() == ["t"]


def test_a_wrong_database_is_refused_without_its_password(postgres_server):  # noqa: F811
    for name, words in [("postgres", "does not have the tables"), ("absent", "Cannot read")]:
        url = postgres_server.url(name)
        with pytest.raises(LogError, match=words) as raised:
            import_langgraph(url, EventLog())
        assert urlsplit(url).password not in str(raised.value)
