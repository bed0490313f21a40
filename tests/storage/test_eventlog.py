"""`EventLog`'s own handling of its arguments."""

import io

import pytest

from eventpregel import EventLog, UnknownOffsetError, UnknownThreadError
from tests.storage.support import grow
from tests.support import database_of


@pytest.fixture
def log():
    with EventLog() as log:
        grow(database_of(log), "t", 3)
        yield log


def test_one_sealed_thread_that_was_deleted_is_reported(log, tmp_path):
    log.seal(tmp_path / "seal")
    log.delete_thread("t")
    found = log.verify("t", seal=tmp_path / "seal")
    assert (found.ok, found.deleted) == (True, ["t"])
    for name, seal in ("t", None), ("other", tmp_path / "seal"):
        with pytest.raises(UnknownThreadError):
            log.verify(name, seal=seal)


@pytest.mark.parametrize("file", [None, b"x", 3, io.BytesIO()], ids=lambda f: type(f).__name__)
def test_what_is_no_file_is_refused(log, file):
    uses = [log.load, log.seal, lambda target: log.export("t", target)]
    if file is not None:
        uses.append(lambda seal: log.verify(seal=seal))
    for use in uses:
        with pytest.raises(TypeError, match=f"not {type(file).__name__}. Give its path"):
            use(file)


def test_a_start_that_is_no_offset_is_refused(log):
    with pytest.raises(UnknownOffsetError, match="`start` is an offset"):
        log.events("t", start="1")
