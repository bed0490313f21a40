"""Write the golden encrypted log: `python -m tests.golden.encrypted tests/golden/<name>`."""

import sys
from pathlib import Path

from eventpregel import EventLog, LogStore
from tests.audit.support import record_refund

KEY = "epk1_" + bytes(range(32)).hex()


def main(folder):
    folder.mkdir()
    with EventLog() as plain, EventLog(folder / "encrypted.sqlite", key=KEY) as log:
        record_refund(plain, "paused")
        log.copy_from(plain)
        log.fork("paused", into="deleted")
        log.delete_thread("deleted", actor="ops")
        LogStore(log).put(("users", "ada"), "likes", {"tea": True})
        log.export("paused", folder / "paused.jsonl")
    (folder / "encrypted.sqlite-lock").unlink()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
