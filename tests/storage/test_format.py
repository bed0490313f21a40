"""The stored format is what docs/storage-format.md says, and stays so."""

import io
import re
from contextlib import closing
from pathlib import Path

import pytest

from eventpregel.core.errors import LogError
from eventpregel.log.admin.exports.loading import load
from eventpregel.log.admin.exports.writing import export
from eventpregel.log.admin.verification.seal import seal
from eventpregel.log.admin.verification.verify import verify
from eventpregel.log.connect import connect
from tests.storage.support import branch, chained, erase, grow, tamper, write

DOCUMENT = Path(__file__).parents[2] / "docs" / "storage-format.md"

VERSION_1 = (
    '{"format":"eventpregel-export","version":1,"thread":"t"}\n'
    '{"thread":"t","offset":0,"kind":"task_wrote","at":"2026-01-02T03:04:05.678901+00:00",'
    '"payload":{"text":"Zoë pays 1,5 €","n":[1,2.5,1e+16],"d":"2026-01-02"},'
    '"hash":"186453781f9248154e043ed5e4af7fd1c3109d7c95a9d5896be679f359d8ee94"}\n'
    '{"end":"eventpregel-export","events":1,'
    '"hash":"186453781f9248154e043ed5e4af7fd1c3109d7c95a9d5896be679f359d8ee94"}\n'
)


def test_a_version_1_export_loads_and_its_events_are_written_the_same(memory):
    assert load(memory, io.StringIO(VERSION_1)) == ["t"]
    export(memory, "t", again := io.StringIO())
    assert again.getvalue() == VERSION_1.replace('"version":1', '"version":2')


def version(location, new=None):
    """The log's format version, after setting it to `new`."""
    if str(location).startswith("postgres"):
        read, change = "SELECT * FROM eventpregel", "UPDATE eventpregel SET format_version ="
    else:
        read, change = "PRAGMA user_version", "PRAGMA user_version ="
    with closing(connect(location)) as db, db.transaction() as execute:
        if new:
            execute(f"{change} {new}")
        return execute(read)[0][0]


@pytest.fixture
def old(location):
    """A log of format 1 that has the thread `old`, open for writing."""
    with closing(connect(location)) as db:
        grow(db, "old", 3)
    assert (version(location), version(location, 1)) == (2, 1)
    with closing(connect(location)) as db:
        yield db


WRITES = {
    "one event": lambda db: grow(db, "old", 1),
    "many events": lambda db: grow(db, "new", 200),
    "a fork": lambda db: branch(db, "fork", db.head("old")),
    "a load": lambda db: load(db, io.StringIO(VERSION_1)),
    "a deletion": lambda db: erase(db, "old"),
}


@pytest.mark.parametrize("first", WRITES)
def test_the_first_write_raises_the_version(old, location, first):
    WRITES[first](old)
    assert version(location) == 2
    assert verify(old)


def test_the_version_is_raised_with_the_events_or_not_at_all(old, location):
    with pytest.raises(LogError, match="do not follow"):
        write(old, chained("old", 1))
    with pytest.raises(LogError, match="before its footer"):
        load(old, io.StringIO(VERSION_1.rpartition('{"end"')[0]))
    assert version(location) == 1
    grow(old, "old", 1)
    assert version(location) == 2


def test_what_adds_no_event_leaves_the_version(old, location):
    export(old, "old", exported := io.StringIO())
    seal(old, io.StringIO())
    old.lock("old").release()
    assert load(old, io.StringIO(exported.getvalue())) == ["old"]
    assert (erase(old, "nobody"), verify(old).events) == ([], 3)
    assert version(location) == 1


def test_a_write_never_lowers_the_version(old, location):
    version(location, 3)
    grow(old, "old", 1)
    with pytest.raises(LogError, match="format version 3"):
        connect(location)


def test_opening_and_reading_change_no_byte_of_a_version_1_file(path):
    before = (DOCUMENT.parents[1] / "tests/golden/v1/log.sqlite").read_bytes()
    path.write_bytes(before)
    with closing(connect(path)) as db:
        assert verify(db).events > 100
    assert path.read_bytes() == before


def test_the_documented_reader_checks_a_real_log(path):
    names = {}
    exec(re.search(r"```python\n(.*?)```", DOCUMENT.read_text("utf-8"), re.DOTALL)[1], names)
    with closing(connect(path)) as db:
        branch(db, "fork", grow(db, "é", [{"a": "😀"}] * 3)[1])
        grow(db, "gone", 1)
        erase(db, "gone")
        assert names["first_bad_event"](path) is None
        tamper(db, "UPDATE events SET payload = '{}' WHERE offset = 2")
        assert names["first_bad_event"](path) == ("é", 2)
