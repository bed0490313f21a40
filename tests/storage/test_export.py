import io
import json
import os
import re
from contextlib import closing

import pytest

from eventpregel.core.errors import CorruptLogError, LogError, ThreadBusyError, UnknownThreadError
from eventpregel.log.admin.exports.loading import load
from eventpregel.log.admin.exports.writing import export
from eventpregel.log.admin.verification.verify import verify
from eventpregel.log.connect import connect
from tests.storage.support import branch, chained, grow, tamper, write

PAYLOADS = [
    {"z": 'é 😀 \u2028 \x7f \x1b "q" \\ /', "a": [1, -0.0, None, True], "payload": {"hash": "x"}},
    {"big": 2**64 - 1, "": {}},
    {"n": 0.1},
]


def exported(db, thread):
    file = io.StringIO()
    export(db, thread, file)
    return file.getvalue()


@pytest.fixture
def sample():
    """The text of an export, and its rows."""
    with closing(connect(None)) as source:
        rows = grow(source, "t", PAYLOADS)
        rows += [branch(source, "fork", rows[-1]), *grow(source, "fork", 1)]
        return exported(source, "fork"), rows


def everything(db):
    return [*db.read("t"), *db.read("fork")]


def test_a_thread_moves_with_its_hashes(db, sample, tmp_path):
    text, rows = sample
    done = []
    for _ in range(2):
        assert load(db, io.StringIO(text), progress=done.append) == ["t", "fork"]
    assert (everything(db), sum(done)) == (rows, 10)
    assert export(db, "fork", tmp_path / "out") == 5
    assert (tmp_path / "out").read_bytes() == text.encode()
    assert json.loads(text.split("\n")[1])["payload"] == PAYLOADS[0]


def test_a_fork_takes_exactly_the_ancestry_that_it_needs(db, memory):
    root = grow(db, "root", 9)
    first = branch(db, "child", root[2])
    branch(db, "child", root[8])
    branch(db, "leaf", first)
    branch(db, "leaf", root[4])
    grow(db, "unrelated", 1)
    assert load(memory, io.StringIO(exported(db, "leaf"))) == ["root", "child", "leaf"]
    assert {t: memory.head(t)[1] for t in memory.threads()} == {"root": 4, "child": 0, "leaf": 1}
    load(memory, io.StringIO(exported(db, "root")))
    assert list(memory.read("root")) == root
    assert verify(memory)


def each_line(change):
    return lambda text: "".join(change(json.loads(x)) + "\n" for x in text.split("\n")[:-1])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "resave",
    [
        lambda text: text.replace("\n", "\r\n"),
        lambda text: "\n" + text.replace("\n", " \n\t\n"),
        str.rstrip,
        each_line(json.dumps),
        each_line(lambda record: json.dumps(record, indent=2)),
        each_line(lambda record: json.dumps(dict(reversed(record.items())))),
    ],
)
def test_saving_it_again_changes_nothing(memory, sample, tmp_path, resave, encoding):
    (tmp_path / "in").write_bytes(resave(sample[0]).encode(encoding))
    load(memory, tmp_path / "in")
    assert everything(memory) == sample[1]


def test_numbers_keep_their_spelling(memory):
    with closing(connect(None)) as source:
        rows = grow(source, "t", ['{"a":[1e16,1e+16,1.50,-0,123456789012345678901234567890]}'])
        load(memory, io.StringIO(exported(source, "t").replace(",", " , ")))
    assert list(memory.read("t")) == rows


def test_any_cut_or_edit_is_refused_with_its_line(memory, sample):
    text = sample[0]
    for at, character in enumerate(text[:-1]):
        number = text.count("\n", 0, at) + 1
        edited = text[:at] + ("8" if character == "7" else "7") + text[at + 1 :]
        for damaged, lines in [(edited, [number]), (text[:at], [number - 1, number])]:
            with pytest.raises(LogError, match=r"line \d+") as caught:
                load(memory, io.StringIO(damaged))
            assert int(re.search(r"line (\d+)", str(caught.value))[1]) in lines
    assert list(memory.threads()) == []


def test_any_line_dropped_doubled_or_swapped_is_refused(memory, sample):
    lines = sample[0].split("\n")[:-1]
    for n, line in enumerate(lines):
        before, after = lines[:n], lines[n + 1 :]
        swapped = [[*before, after[0], line, *after[1:]]] if after else []
        for damaged in [before + after, [*before, line, line, *after], *swapped]:
            with pytest.raises(LogError, match=r"line \d"):
                load(memory, io.StringIO("\n".join(damaged)))
    assert list(memory.threads()) == []


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('{"n":0.1}', '{"n":9,"n":0.1}', "line 4.*repeats a key"),
        ('{"n":0.1}', '{"n":0.1},"note":"approved"', "line 4"),
        ('{"n":0.1}', '{"n":"\\ud800"}', "line 4"),
        ('{"n":0.1}', '{"n":' + "[" * 999 + "]" * 999 + "}", "line 4"),
        ('"version":2', '"version":3', "format version 3.*Upgrade"),
    ],
)
def test_what_a_reviewer_would_misread_is_refused(memory, sample, old, new, message):
    with pytest.raises(LogError, match=message):
        load(memory, io.StringIO(sample[0].replace(old, new)))


def test_a_conflict_or_a_live_run_takes_nothing(db, sample):
    lease = db.lock("fork")
    with pytest.raises(ThreadBusyError):
        load(db, io.StringIO(sample[0]))
    lease.release()
    grow(db, "fork", 1)
    with pytest.raises(LogError, match="already has a thread 'fork', which differs from offset 0"):
        load(db, io.StringIO(sample[0]))
    assert (list(db.threads()), db.is_locked("t")) == (["fork"], False)


def test_an_ancestor_that_has_gone_on_and_is_running_is_no_obstacle(db, sample):
    write(db, sample[1][:3] + chained("t", 2, sample[1][2]))
    lease = db.lock("t")
    assert load(db, io.StringIO(sample[0])) == ["t", "fork"]
    lease.release()


def test_a_failed_export_leaves_the_old_file(memory, tmp_path):
    grow(memory, "t", 300)
    tamper(memory, "UPDATE events SET at = '' WHERE offset = 299")
    (tmp_path / "out").write_text("old")
    with pytest.raises(CorruptLogError, match="offset 299"):
        export(memory, "t", tmp_path / "out")
    with pytest.raises(UnknownThreadError):
        export(memory, "u", tmp_path / "out")
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("out", "old")]


def test_wrong_paths(path, tmp_path):
    connect(tmp_path / "other.db").close()
    with closing(connect(path)) as db:
        rows = grow(db, "t", 1)
        os.link(path, tmp_path / "alias")
        for log in (path, f"{path}-wal", f"{path}-lock", tmp_path / "alias", tmp_path / "other.db"):
            with pytest.raises(LogError, match="Will not write over"):
                export(db, "t", log)
            with pytest.raises(LogError, match="is a log"):
                load(db, log)
        for wrong in (tmp_path, tmp_path / "no" / "file"):
            with pytest.raises(LogError, match="Cannot write"):
                export(db, "t", wrong)
            with pytest.raises(LogError, match="Cannot read"):
                load(db, wrong)
        assert list(db.read("t")) == rows
