"""The stored format is what docs/storage-format.md says, and stays so."""

import io
import re
from contextlib import closing
from pathlib import Path

from eventpregel.log.connect import connect
from eventpregel.log.export import export, load
from tests.storage.support import branch, erase, grow, tamper

DOCUMENT = Path(__file__).parents[2] / "docs" / "storage-format.md"

VERSION_1 = (
    '{"format":"eventpregel-export","version":1,"thread":"t"}\n'
    '{"thread":"t","offset":0,"kind":"task_wrote","at":"2026-01-02T03:04:05.678901+00:00",'
    '"payload":{"text":"Zoë pays 1,5 €","n":[1,2.5,1e+16],"d":"2026-01-02"},'
    '"hash":"186453781f9248154e043ed5e4af7fd1c3109d7c95a9d5896be679f359d8ee94"}\n'
    '{"end":"eventpregel-export","events":1,'
    '"hash":"186453781f9248154e043ed5e4af7fd1c3109d7c95a9d5896be679f359d8ee94"}\n'
)


def test_a_version_1_export_loads_and_is_written_the_same(memory):
    assert load(memory, io.StringIO(VERSION_1)) == ["t"]
    export(memory, "t", again := io.StringIO())
    assert again.getvalue() == VERSION_1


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
