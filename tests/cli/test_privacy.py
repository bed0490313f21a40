"""Every file that is made from a log is private, and a file that exists keeps its mode."""

import os
import shutil
import sys
from pathlib import Path

import pytest

from eventpregel import EventLog
from tests.audit.support import record_refund
from tests.cli.support import GRAPH, cli

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="these modes are POSIX's")

WRITERS = [
    "export agent.db paid",
    "seal agent.db",
    "view agent.db -o",
    f"replay {GRAPH} agent.db --html",
]


@pytest.fixture(autouse=True)
def generous_umask(folder, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(folder))
    before = os.umask(0)
    yield
    os.umask(before)


def modes(pattern):
    return [file.stat().st_mode & 0o777 for file in Path().glob(pattern) if file.is_file()]


@pytest.mark.parametrize("mode", [None, 0o660])
def test_a_log_is_private_unless_you_share_it_and_its_side_files_follow(mode):
    if mode:
        Path("a.db").touch(mode)
    with EventLog("a.db") as log:
        record_refund(log)
        assert modes("a.db*") == [mode or 0o600] * 4


@pytest.mark.parametrize("words", WRITERS, ids=lambda words: words.split()[0])
def test_an_output_is_private_and_keeps_a_mode_that_you_gave_it(db, words):
    cli(*words.split(), "out")
    assert modes("out") == [0o600]
    os.chmod("out", 0o664)
    cli(*words.split(), "out")
    assert modes("out") == [0o664]


@pytest.mark.skipif(
    sys.platform == "win32" or os.geteuid() != 0, reason="only root gives files away"
)
def test_an_output_that_is_replaced_keeps_its_owner_and_group(db):
    Path("out").touch()
    os.chown("out", 12, 34)
    cli("seal", db, "out")
    assert (os.stat("out").st_uid, os.stat("out").st_gid) == (12, 34)


def test_the_page_that_view_opens_is_private(db, monkeypatch):
    monkeypatch.setattr("webbrowser.open", lambda _: True)
    cli("view", db)
    assert modes("*.html") == [0o600]


def test_the_scratch_copy_of_a_backup_is_private():
    with EventLog("a.db") as log:
        record_refund(log)
        for suffix in "", "-wal":
            shutil.copy(f"a.db{suffix}", f"backup.db{suffix}")
    with EventLog("backup.db", readonly=True) as backup:
        assert backup.threads() == ["t"]
        assert set(modes("*/*")) == {0o600}
