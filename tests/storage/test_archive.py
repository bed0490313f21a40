import asyncio
import gzip
import os
import shutil
import signal
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from itertools import count
from pathlib import Path
from typing import TypedDict

import pytest

from eventpregel import START, Command, EventLog, Runs, StateGraph, generate_key, interrupt
from eventpregel.core.errors import EncryptionKeyError, LogError, UnknownThreadError
from eventpregel.log import files
from eventpregel.log.admin.retention import archive as archive_module
from eventpregel.log.admin.retention import erase
from eventpregel.log.admin.retention.archive import Archive
from tests.storage.support import chained, child, needs_fork, rewrite
from tests.support import database_of

pytestmark = pytest.mark.filterwarnings("ignore:.*PostgreSQL keeps")

NOW = timedelta(0)


class State(TypedDict):
    text: str


def work(state):
    if state["text"] == "fail":
        raise ValueError("failed")
    return {"text": interrupt("?") if state["text"] == "ask" else state["text"] + "!"}


BUILDER = StateGraph(State).add_node(work).add_edge(START, "work")


def run(log, thread, text=None):
    given = text if isinstance(text, Command) else {"text": text or f"SECRET of {thread}"}
    with suppress(ValueError):
        return BUILDER.compile(log).invoke(given, {"configurable": {"thread_id": thread}})


def rows(log):
    return {name: list(database_of(log).read(name)) for name in log.threads()}


def file_of(thread, folder="old"):
    return Path(Archive(folder).path(thread))


def held(folder="old"):
    return sorted(name.rpartition("-")[0] for name in os.listdir(folder) if ".jsonl" in name)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def log():
    with EventLog("agent.db", fsync=False) as log:
        yield log


@pytest.fixture(params=["sqlite", "postgres"])
def where(request):
    return request.getfixturevalue("postgres_url") if request.param == "postgres" else "agent.db"


@pytest.fixture
def either(where):
    with EventLog(where, fsync=False) as log:
        yield log


def test_only_what_is_old_finished_and_not_needed_is_moved(either):
    log = either
    for name in "done", "running", "crashed", "source", "used again", "a":
        run(log, name)
    run(log, "failed", "fail")
    run(log, "paused", "ask")
    log.fork("a", into="b")
    log.fork("b", into="c")
    log.fork("source", into="middle")
    log.fork("middle", into="young")
    log.fork("done", 2, into="half done")
    run(log, "alone")
    rewrite(database_of(log), "crashed", rows(log)["crashed"][:-1])
    cutoff = datetime.now(UTC)
    run(log, "young")
    run(log, "used again")
    lease, before = database_of(log).lock("running"), rows(log)
    log.seal("seal")

    planned = log.archive("old", before=cutoff, dry_run=True)
    assert (rows(log), os.path.exists("old")) == (before, False)
    report = log.archive("old", before=cutoff, actor="cron")
    lease.release()
    assert report == planned
    assert report.archived == held() == list(log.archived()) == ["a", "alone", "b", "c", "failed"]
    assert report.kept == {
        "running": "it is running",
        "crashed": "it crashed, and waits to be recovered",
        "paused": "it is paused",
        "half done": "it is paused",
        "done": "its fork 'half done' stays",
        "middle": "its fork 'young' stays",
        "source": "its fork 'middle' stays",
    }
    assert (log.verify(seal="seal").unchecked, list(log.deletions())) == (report.archived, [])
    found = log.verify(seal="seal", archive="old")
    assert (found.ok, found.archived, found.deleted) == (True, report.archived, [])
    assert log.verify("c", seal="seal", archive="old").archived == ["c"]
    log.load("old")
    assert (rows(log), log.archived()) == (before, {})
    assert log.verify(seal="seal", archive="old").ok


def test_an_archived_name_does_not_start_afresh(either):
    log = either
    run(log, "t")
    log.export("t", "early.jsonl")
    run(log, "t", "more")
    log.archive("old", before=NOW)
    run(log, "u")
    for act in (
        lambda: run(log, "t"),
        lambda: BUILDER.compile(log).get_state({"configurable": {"thread_id": "t"}}),
        lambda: log.state("t"),
        lambda: list(log.events("t")),
        lambda: log.fork("u", into="t"),
    ):
        with pytest.raises(UnknownThreadError, match=r"'t' is archived in .*old"):
            act()
    with pytest.raises(LogError, match="lacks events of thread 't'"):
        log.load("early.jsonl")
    assert log.threads() == ["u"]
    assert log.delete_thread("t") == ["t"]
    assert run(log, "t", "new") == {"text": "new!"}
    assert log.archive("old", before=NOW).archived == ["t", "u"]
    assert log.verify(archive="old").ok
    with pytest.raises(LogError, match="lacks events of thread 't'"):
        log.load("early.jsonl")  # the one that was erased
    Path("old", f"._{file_of('t').name}").write_bytes(b"as macOS adds to a copy")
    assert (log.load("old"), log.state("t")) == (["t", "u"], {"text": "new!"})


def test_a_served_thread_moves_with_its_queue_unless_that_has_a_run_to_finish(log):
    async def serve():
        app = BUILDER.compile()
        async with Runs(app, log) as runs:
            await runs.describe("described", {"topic": "SECRET"})
            for name in "served", "queued":
                config = {"configurable": {"thread_id": name}}
                await (await runs.start({"text": f"SECRET of {name}"}, config)).join()
        async with Runs(app, log, concurrency=0) as runs:
            await runs.start({"text": "later"}, config)

    asyncio.run(serve())
    log.seal("seal")
    report, database = log.archive("old", before=NOW), database_of(log)
    assert report.archived == ["described", "served"]
    assert report.kept == {"queued": "it has a run to finish"}
    assert not any(b"of served" in file.read_bytes() for file in Path().glob("agent.db*"))
    assert log.verify(seal="seal", archive="old").ok
    assert log.load("old", threads=["served"]) == ["served"]
    assert list(database.queues()) == ["$runs/queued", "$runs/served"]
    assert log.delete_threads(report.archived) == report.archived
    assert (held(), list(database.queues())) == ([], ["$runs/queued"])


def test_a_fork_comes_back_with_its_ancestor_whole(log):
    run(log, "root", "ask")
    log.fork("root", into="fork", live=True)
    for name in "root", "fork":
        run(log, name, Command(resume=name))
    before = rows(log)
    log.archive("old", before=NOW)
    with pytest.raises(LogError, match="lacks events of thread 'root'"):
        log.load(file_of("fork"))  # The root would wait for its answer a second time.
    assert log.load("old", threads=["fork"]) == ["root", "fork"]
    assert rows(log) == before


def test_a_thread_that_came_back_is_archived_again_and_an_old_file_is_caught(log):
    run(log, "t")
    log.seal("seal")
    log.archive("old", before=NOW)
    early = file_of("t").read_bytes()
    log.load("old")
    run(log, "t", "more")
    assert log.archive("old", before=NOW).archived == ["t"]
    assert log.verify(seal="seal", archive="old").ok
    file_of("t").write_bytes(early)
    assert "is not the last in" in str(log.verify(seal="seal", archive="old"))


def test_verify_catches_each_change_to_an_archive(log):
    for name in "tu":
        run(log, name)
    log.archive("old", before=NOW)
    sound = file_of("t").read_bytes()
    lines = gzip.decompress(sound).splitlines(keepends=True)
    edits = [lines[:-1], lines[:2] + lines[3:], [lines[0], lines[2], lines[1], *lines[3:]]]
    # The first ten bytes are gzip's header, which holds nothing of the thread.
    flips = [sound[:n] + bytes([sound[n] ^ 4]) + sound[n + 1 :] for n in range(10, len(sound), 41)]
    others = [b"", sound[:-1], sound[:200], file_of("u").read_bytes()]
    for data in *flips, *others, *(gzip.compress(b"".join(each)) for each in edits):
        file_of("t").write_bytes(data)
        found = log.verify(archive="old")
        assert ([problem.thread for problem in found.problems], found.archived) == (["t"], ["u"])
        with pytest.raises(LogError):
            log.load("old", threads=["t"])
    file_of("t").unlink()
    assert "no archive has" in str(log.verify("t", archive="old"))
    with pytest.raises(LogError, match="no folder olde"):
        log.verify(archive="olde")


def test_a_thread_that_was_rewritten_and_then_archived_fails_its_seal(log):
    run(log, "t")
    log.seal("seal")
    rewrite(database_of(log), "t", [])
    run(log, "t", "other")
    run(log, "t", "and longer")
    log.archive("old", before=NOW)
    assert "differs from the seal" in str(log.verify(seal="seal", archive="old"))


def test_an_old_archiving_does_not_excuse_a_thread_that_has_vanished_or_was_replaced(log):
    run(log, "t")
    log.archive("old", before=NOW)
    log.load("old")
    run(log, "t", "more")
    log.seal("seal")
    rewrite(database_of(log), "t", [])
    assert "missing with its whole thread" in str(log.verify(seal="seal"))
    rewrite(database_of(log), "t", chained("t", 1))
    assert "is not the one archived" in str(log.verify())


def test_a_damaged_thread_or_anothers_file_is_kept_and_the_rest_is_moved(log):
    with EventLog() as other:
        run(other, "taken")
        other.archive("old", before=NOW)
    theirs = file_of("taken").read_bytes()
    for name in "damaged", "sound", "taken":
        run(log, name)
    first, *rest = rows(log)["damaged"]
    rewrite(database_of(log), "damaged", [first._replace(at="2001"), *rest])
    report = log.archive("old", before=NOW)
    assert (report.archived, sorted(report.failed)) == (["sound"], log.threads())
    log.delete_threads(["damaged", "taken"])
    assert (held(), file_of("taken").read_bytes()) == (["sound", "taken"], theirs)


def test_a_file_that_reads_back_wrong_leaves_its_thread_in_the_log(log, monkeypatch):
    run(log, "t")
    monkeypatch.setattr(files, "sync", lambda fd: os.path.isfile(fd) and os.ftruncate(fd, 300))
    assert list(log.archive("old", before=NOW).failed) == log.threads() == ["t"]
    assert held() == []


def test_what_changes_during_archiving_stays(either, monkeypatch):
    log, create, sync = either, Archive.create, Archive.sync
    for name in "forked", "quiet", "used":
        run(log, name)
    monkeypatch.setattr(Archive, "create", lambda self: (create(self), run(log, "used")))
    monkeypatch.setattr(Archive, "sync", lambda self: (sync(self), log.fork("forked", into="f")))
    report = log.archive("old", before=NOW)
    assert report.kept == {"forked": "its fork 'f' stays", "used": "it has just been used"}
    assert (report.archived, log.verify(archive="old").ok) == (["quiet"], True)


def watch(log, patch, visit):
    """Call `visit` with a name before and after each step that changes a file or the log."""
    database = database_of(log)

    def around(owner, name):
        step = getattr(owner, name)

        def watched(*arguments, **options):
            visit(name)
            result = step(*arguments, **options)
            visit(f"after {name}")
            return result

        patch.setattr(owner, name, watched)

    @contextmanager
    def transaction(begin=database.transaction):
        with begin() as execute:
            yield execute
            visit("commit")
        visit("after commit")

    for owner, name in (os, "fsync"), (os, "replace"), (archive_module, "export"):
        around(owner, name)
    around(database, "remove")
    patch.setattr(database, "transaction", transaction)


def test_a_thread_leaves_only_after_its_file_and_its_folder_are_synced(log, monkeypatch):
    run(log, "t")
    steps = []
    watch(log, monkeypatch, steps.append)
    log.archive("old", before=NOW)
    assert " ".join(step for step in steps if " " not in step).endswith(
        "commit export fsync replace fsync remove commit"
    )


def small_family(log, suffix=""):
    run(log, f"root{suffix}")
    log.fork(f"root{suffix}", into=f"fork{suffix}")
    return rows(log)


def assert_nothing_is_lost(log, before):
    """Then archive again, bring everything back, and erase it."""
    assert log.verify(seal="seal", archive=["old"] if os.path.exists("old") else []).ok
    assert sorted([*log.threads(), *log.archived()]) == sorted(before)
    log.archive("old", before=NOW)
    assert (log.threads(), held()) == ([], sorted(before))
    log.load("old")
    assert rows(log) == before
    log.delete_threads(list(before))
    assert held() == []


def test_a_fault_at_any_step_loses_nothing(either, monkeypatch):
    for step in count():
        before, steps = small_family(either, step), count()
        either.seal("seal")

        def fail(_, steps=steps, step=step):
            if next(steps) == step:
                raise OSError(28, "No space left on device")

        with monkeypatch.context() as patch, suppress(LogError, OSError):
            watch(either, patch, fail)
            either.archive("old", before=NOW)
            break
        assert_nothing_is_lost(either, before)
    assert step > 20


@needs_fork
def test_a_kill_at_any_step_loses_nothing_and_leaves_nothing_that_delete_misses(log, monkeypatch):
    monkeypatch.setattr(erase, "BATCH", 1)

    def archive_until(pipe, step):
        steps = count()
        watch(
            log, monkeypatch, lambda _: next(steps) == step and os.kill(os.getpid(), signal.SIGKILL)
        )
        log.archive("old", before=NOW)

    for step in count():
        before = small_family(log, step)
        log.seal("seal")
        with child(archive_until, step) as (_, process):
            process.join()
            if process.exitcode == 0:
                break
            assert process.exitcode == -signal.SIGKILL
        if any(Path().glob("old/*.tmp")) and step % 2:
            log.delete_threads(list(before))
            assert held() == []
        else:
            assert_nothing_is_lost(log, before)
    assert step > 25


def test_delete_reaches_the_archive_and_its_forks(either):
    log = either
    small_family(log)
    run(log, "kept")
    log.seal("seal")
    log.archive("old", before=NOW)
    log.load("old", threads=["root"])
    with pytest.raises(LogError, match="forks depend on it: 'fork'"):
        log.delete_thread("root")
    assert log.delete_threads(["root"], forks=True, dry_run=True) == ["root", "fork"]
    assert held() == ["fork", "kept", "root"]
    assert log.delete_thread("root", forks=True) == ["root", "fork"]
    assert held() == list(log.archived()) == ["kept"]
    found = log.verify(seal="seal", archive="old")
    assert (found.ok, found.deleted) == (True, ["fork", "root"])


@pytest.mark.parametrize("encrypted", [False, True])
def test_a_search_finds_what_to_delete_in_both_places(where, encrypted):
    if encrypted:
        pytest.importorskip("cryptography")
    with EventLog(where, fsync=False, key=encrypted and generate_key()) as log:
        run(log, "first", "ann@example.com")
        assert log.delete_threads(log.search("ann@example.com")) == ["first"]
        run(log, "old", "for ann@example.com")
        run(log, "other", "joann@example.com")
        log.archive("old", before=NOW)
        run(log, "new", "Ann@example.com too")
        if encrypted:
            log.rotate_key(generate_key())
        assert log.delete_threads(log.search("ann@example.com"), dry_run=True) == ["new", "old"]
        assert log.delete_threads(search="ann@example.com") == ["new", "old"]
        assert (log.threads(), held()) == ([], ["other"])


def test_archiving_takes_the_bytes_out_of_the_log_and_its_tables_and_keeps_its_files_private(log):
    run(log, "t")
    assert log.search("SECRET")
    assert b"secret" in Path("agent.db-tables").read_bytes()
    log.archive("old", before=NOW)
    assert not any(b"secret" in f.read_bytes().lower() for f in Path().glob("agent.db*"))
    assert log.search("SECRET", archived=False) == []
    assert log.query("SELECT * FROM threads", archived=False) == []
    assert b"SECRET" in gzip.decompress(file_of("t").read_bytes())
    assert not any(path.stat().st_mode & 0o077 for path in [Path("old"), *Path("old").iterdir()])


def test_delete_asks_where_the_archive_is_if_it_or_the_log_has_moved(log):
    for name in "tu":
        run(log, name)
    log.archive("old", before=NOW)
    log.close()
    shutil.copy("agent.db", "copy.db")
    with EventLog("copy.db") as copy, pytest.raises(LogError, match=r"from the log .*agent\.db"):
        copy.delete_thread("t")
    os.rename("old", "moved")
    os.mkdir("old")  # as when a disk is not mounted
    with EventLog("agent.db") as log:
        with pytest.raises(LogError, match=r"no longer there.*archive=DIR"):
            log.delete_thread("t")
        assert log.delete_threads(["t"], archive="moved") == ["t"]
        assert held("moved") == ["u"]
        with pytest.warns(UserWarning, match="'u', but an archived copy was not found"):
            log.delete_threads(["u"], archive="old")


def test_delete_says_so_if_a_threads_file_was_taken_out_of_the_archive(log):
    run(log, "t")
    log.archive("old", before=NOW)
    file_of("t").rename("cold storage")
    with pytest.warns(UserWarning, match="'t', but an archived copy was not found"):
        assert log.delete_thread("t") == ["t"]


def test_an_encrypted_archive_comes_back_after_a_rotation_and_its_key_goes_with_it(where):
    pytest.importorskip("cryptography")
    old, new = generate_key(), generate_key()
    with EventLog(where, key=old, fsync=False) as log:
        before = small_family(log)
        log.seal("seal")
        log.archive("old", before=NOW)
        log.rotate_key(new)
    assert not any(b"SECRET" in gzip.decompress(file_of(name).read_bytes()) for name in before)
    with EventLog(where, readonly=True) as log:
        assert log.verify(seal="seal", archive="old").archived == ["fork", "root"]
    with EventLog(key=old) as reader, EventLog(key=new) as other:
        reader.load("old")
        assert reader.state("fork") == {"text": "SECRET of root!"}
        with pytest.raises(EncryptionKeyError):
            other.load("old")
    with EventLog(where, key=new, fsync=False) as log:
        log.load("old", threads=["fork"])
        assert (rows(log), run(log, "root", "on")) == (before, {"text": "on!"})
        assert log.archive("old", before=NOW).archived == ["fork", "root"]
        log.delete_thread("root", forks=True)
        assert database_of(log).query("SELECT thread FROM eventpregel_keys") == [("$log",)]


def test_a_log_is_not_encrypted_without_its_archived_threads(log):
    pytest.importorskip("cryptography")
    run(log, "t")
    log.archive("old", before=NOW)
    with EventLog(key=generate_key()) as encrypted:
        with pytest.raises(LogError, match="Import them first"):
            encrypted.copy_from(log)
        log.load("old")
        encrypted.copy_from(log)
        assert encrypted.verify().ok


def test_any_name_gets_a_file_of_its_own_inside_the_folder(log):
    names = sorted(["../up", "a/b", "A/B", "-rf", ".", "é" * 300, "é" * 301, "line\nfeed"])
    for name in names:
        run(log, name)
    assert log.archive("old", before=NOW).archived == names
    assert len({name.lower() for name in os.listdir("old")}) == len(names) + 1
    with EventLog() as reader:
        assert sorted(reader.load("old")) == names
