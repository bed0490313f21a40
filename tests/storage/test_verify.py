import io
import tracemalloc

import pytest

from eventpregel.core.errors import LogError, UnknownThreadError
from eventpregel.log.admin.verification.seal import seal
from eventpregel.log.admin.verification.verify import verify
from eventpregel.log.database import DELETIONS
from tests.storage.support import branch, chained, erase, grow, rewrite, tamper, write


def found(db, thread=None, **options):
    result = verify(db, thread, **options)
    assert bool(result) == result.ok == (not result.problems)
    return [(problem.thread, problem.offset, problem.what) for problem in result.problems]


def only(problems, thread, offset, words):
    [(found_thread, found_offset, what)] = problems
    assert (found_thread, found_offset) == (thread, offset)
    assert words in what


def test_a_sound_log(db):
    branch(db, "fork", grow(db, "t", 1500)[3])
    done = []
    assert str(verify(db, progress=done.append)) == "OK: 1,501 sound events in 2 threads."
    assert sum(done) == 1501
    assert verify(db, "fork").events == 5
    with pytest.raises(UnknownThreadError, match="Did you mean 'fork'"):
        verify(db, "frok")


@pytest.mark.parametrize("offset", [0, 2, 4])
@pytest.mark.parametrize(
    "change",
    [
        *(f"{column} = {column} || ' '" for column in ("kind", "at", "payload", "hash")),
        "payload = CAST(payload AS BLOB)",
        "payload = CAST(x'ff' AS TEXT)",
        "kind = CAST(x'ff' AS TEXT)",
    ],
)
def test_any_changed_column_is_named(memory, change, offset):
    grow(memory, "t", 5)
    grow(memory, "u", 5)
    tamper(memory, f"UPDATE events SET {change} WHERE thread = 't' AND offset = {offset}")
    only(found(memory), "t", offset, "was changed")


@pytest.mark.parametrize("offset", [0, 15, 39])
@pytest.mark.parametrize(
    "change", ["thread = 'x'", "thread = x'74'", *(f"offset = {v}" for v in (-1, 99, 20.5, "'x'"))]
)
def test_any_moved_event_fails(memory, change, offset):
    grow(memory, "t", 40)
    tamper(memory, f"UPDATE events SET {change} WHERE offset = {offset}")
    assert not verify(memory)


def test_a_missing_event(db):
    grow(db, "t", 5)
    tamper(db, 'DELETE FROM events WHERE "offset" = 2')
    only(found(db), "t", 2, "is missing")
    assert "offset 2 of thread 't' is missing." in str(verify(db))


@pytest.mark.parametrize("order", ["021345", "041325", "023415", "041235", "043215"])
def test_reordered_events(memory, order):
    rows = grow(memory, "t", 6)
    rewrite(memory, "t", [rows[int(n)] for n in order])
    only(found(memory), "t", 1, "out of order")


@pytest.mark.parametrize("chain_it", [False, True])
def test_an_inserted_event(db, chain_it):
    rows = grow(db, "t", 5)
    intruder = chained("t", [{"forged": 1}], rows[1] if chain_it else None)
    rewrite(db, "t", rows[:2] + intruder + rows[2:])
    only(found(db), "t", 2, "was inserted")


def test_a_fork_answers_for_the_ancestry_that_it_rests_on(db):
    rows = grow(db, "root", 5)
    branch(db, "leaf", branch(db, "child", rows[2]))
    tamper(db, """UPDATE events SET at = '' WHERE thread = 'root' AND "offset" = 3""")
    assert found(db, "leaf") == []
    tamper(db, """UPDATE events SET at = '' WHERE thread = 'root' AND "offset" = 1""")
    only(found(db, "leaf"), "root", 1, "was changed")
    rewrite(db, "root", chained("root", [{}] * 5))
    only(found(db), "child", 0, "branches from an event that is missing or has changed")


def test_snapshots_are_checked_only_on_sound_chains(memory):
    grow(memory, "bad", 2)
    grow(memory, "good", 2)
    tamper(memory, "UPDATE events SET at = '' WHERE thread = 'bad'")
    problems = found(memory, check_snapshots=lambda thread: [(1, f"snapshot of {thread}")])
    assert problems[1:] == [("good", 1, "snapshot of good")]


@pytest.mark.parametrize(
    ("keep", "offset", "words"),
    [
        (lambda rows: rows[:3], 3, "tail was cut"),
        (lambda rows: [], 0, "whole thread"),
        (lambda rows: chained("t", [{}] * 9), 4, "rewritten"),
    ],
)
def test_what_only_a_seal_catches(db, tmp_path, keep, offset, words):
    rows, file = grow(db, "t", 5), tmp_path / "seal"
    grow(db, "u", 1)
    assert seal(db, file) == 2
    grow(db, "u", 1)
    grow(db, "new", 1)
    assert verify(db, seal=file).sealed == 2
    assert found(db, seal=file) == []
    rewrite(db, "t", keep(rows))
    assert found(db) == found(db, "u", seal=file) == []
    only(found(db, seal=file), "t", offset, words)
    only(found(db, "t", seal=file), "t", offset, words)


def test_a_recorded_deletion_is_told_apart(db, tmp_path):
    grow(db, "t", 2)
    seal(db, tmp_path / "seal")
    erase(db, "t")
    for thread in None, "t":
        result = verify(db, thread, seal=tmp_path / "seal")
        assert (result.ok, result.deleted, result.restored) == (True, ["t"], [])
        assert "'t' was deleted on record" in str(result)


@pytest.mark.parametrize("thread", [None, "t"])
@pytest.mark.parametrize(
    "again",
    [
        lambda rows: chained("t", [{"again": 1}]),
        lambda rows: chained("t", [{"again": 1}] * 9),
        lambda rows: rows[:1],
        lambda rows: rows[:2],
        lambda rows: rows[:2] + chained("t", [{"again": 1}] * 2, rows[1]),
    ],
    ids=["shorter", "longer", "a part", "the sealed part", "the sealed part with another end"],
)
def test_a_sealed_thread_that_was_replaced_fails(db, tmp_path, again, thread):
    rows = grow(db, "t", 2)
    seal(db, tmp_path / "seal")
    rows += grow(db, "t", 2)
    erase(db, "t", actor="ann", reason="tidying")
    write(db, again(rows))
    only(found(db, thread, seal=tmp_path / "seal"), "t", 0, "replaced the sealed one")
    result = verify(db, thread, seal=tmp_path / "seal")
    assert (result.deleted, result.restored) == (["t"], [])
    assert "by 'ann' ('tidying')" in str(result)


@pytest.mark.parametrize("thread", [None, "t"])
def test_a_thread_that_is_back_whole_passes_and_its_deletion_shows(db, tmp_path, thread):
    rows = grow(db, "t", 2)
    seal(db, tmp_path / "seal")
    erase(db, "t")
    write(db, rows)
    result = verify(db, thread, seal=tmp_path / "seal")
    assert (result.ok, result.deleted, result.restored) == (True, ["t"], ["t"])
    assert "deleted on record since the seal, and imported again" in str(result)
    grow(db, "t", 1)
    erase(db, "t")
    write(db, rows)
    only(found(db, thread, seal=tmp_path / "seal"), "t", 0, "replaced the sealed one")


def test_a_named_thread_must_be_in_the_seal(db, tmp_path):
    seal(db, tmp_path / "seal")
    grow(db, "new", 2)
    assert found(db, seal=tmp_path / "seal") == []
    only(found(db, "new", seal=tmp_path / "seal"), "new", 0, "not in the seal")
    with pytest.raises(UnknownThreadError):
        verify(db, "nobody", seal=tmp_path / "seal")


def test_the_events_past_the_seal_are_counted(db, tmp_path):
    file = tmp_path / "seal"
    for thread in "t", "u", "gone":
        grow(db, thread, 3)
    erase(db, "gone")
    seal(db, file)
    assert (verify(db).past_seal, verify(db, seal=file).past_seal) == (None, 0)
    grow(db, "t", 2)
    grow(db, "new", 4)
    assert [verify(db, each, seal=file).past_seal for each in (None, "t", "u")] == [6, 2, 0]
    assert str(verify(db, seal=file)).endswith("2 compared with the seal; 6 events past the seal.")


def test_a_name_that_is_used_again_before_or_during_the_sealing_is_no_fault(memory):
    def reuse(thread):
        grow(memory, thread, 5)
        erase(memory, thread)
        grow(memory, thread, [{"again": 1}])

    class Interrupted(io.StringIO):
        def write(self, text):
            if '"thread":"before"' in text:
                reuse("during")
            return super().write(text)

    reuse("before")
    grow(memory, "during", 1)
    file = Interrupted()
    assert seal(memory, file) == 1
    result = verify(memory, seal=io.StringIO(file.getvalue()))
    assert (result.ok, result.deleted, result.past_seal) == (True, [], 2)


def test_an_earlier_deletion_excuses_nothing(memory, tmp_path):
    grow(memory, "t", 9)
    erase(memory, "t")
    grow(memory, "t", 2)
    seal(memory, tmp_path / "seal")
    rewrite(memory, "t", [])
    only(found(memory, seal=tmp_path / "seal"), "t", 0, "whole thread")
    rewrite(memory, DELETIONS, [])
    assert len(found(memory, seal=tmp_path / "seal")) == 2


def test_a_tail_cut_before_a_deletion_is_still_caught(memory, tmp_path):
    rows = grow(memory, "t", 5)
    seal(memory, tmp_path / "seal")
    rewrite(memory, "t", rows[:2])
    erase(memory, "t")
    assert not verify(memory, seal=tmp_path / "seal")


def test_a_seal_with_a_line_gone_is_refused(memory, tmp_path):
    grow(memory, "t", 1)
    file = tmp_path / "seal"
    seal(memory, file)
    lines = file.read_text().splitlines(keepends=True)
    for gone in range(3):
        file.write_text("".join(lines[:gone] + lines[gone + 1 :]))
        with pytest.raises(LogError, match=r"line \d"):
            verify(memory, seal=file)


def test_memory_does_not_grow_with_the_log(memory):
    def peak():
        tracemalloc.start()
        try:
            assert verify(memory)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    grow(memory, "t", 4000)
    small = peak()
    grow(memory, "t", 16_000)
    assert peak() < small * 1.5
