"""Changes to an encrypted log, by one who has no key but can recompute every hash."""

from base64 import b64decode, b64encode

import orjson
import pytest

import eventpregel as ep
from eventpregel import CorruptLogError
from eventpregel.log import snapshots
from eventpregel.log.chain import GENESIS, new_row
from eventpregel.log.records import parse, peek
from tests.audit.support import config, counter
from tests.cli.support import error, out
from tests.encryption.support import database_of, opened, rows_of, run
from tests.storage.support import grow, rewrite, tamper


def rechained(rows, thread="t"):
    chain, previous = [], GENESIS
    for offset, row in enumerate(rows):
        chain.append(new_row(previous, thread, offset, row.kind, row.at, row.payload.encode()))
        previous = chain[-1].hash
    return chain


def with_text(row, change):
    fields = peek(row)
    fields["encrypted"] = b64encode(change(b64decode(fields["encrypted"]))).decode()
    return row._replace(payload=orjson.dumps(fields).decode())


def flip(data, bit):
    return (int.from_bytes(data) ^ 1 << bit).to_bytes(len(data))


def test_every_flipped_bit_and_every_cut_of_a_payload_is_refused():
    with opened(None) as log:
        run(log)
        log.fork("t", into="fork")
        [row], keys = rows_of(log, "fork"), database_of(log).keys
        stored = row.payload.encode()
        flipped = [flip(stored, bit) for bit in range(8 * len(stored)) if bit % 8 != 7]  # ASCII
        for payload in [*flipped, *(stored[:size] for size in range(len(stored)))]:
            try:
                parse(new_row(GENESIS, *row[:4], payload), GENESIS, 0, keys)
            except CorruptLogError:
                continue
            pytest.fail(f"{payload} was taken")


CHANGES = {
    "a flipped bit": lambda r, _: [*r[:3], with_text(r[3], lambda d: flip(d, 200)), *r[4:]],
    "a cut payload": lambda r, _: [*r[:3], with_text(r[3], lambda d: d[:-1]), *r[4:]],
    "swapped rows": lambda r, _: [*r[:3], r[4], r[3], *r[5:]],
    "a row taken out": lambda r, _: r[:3] + r[4:],
    "another thread's row": lambda r, other: [*r[:3], other[3], *r[4:]],
    "another time": lambda r, _: [*r[:3], r[3]._replace(at=r[0].at), *r[4:]],
    "another kind": lambda r, _: [*r[:3], r[3]._replace(kind="run_ended"), *r[4:]],
    "a plain event": lambda r, _: [*r[:3], r[-1]._replace(payload='{"ns":"","status":"done"}')],
}


def test_a_change_is_found_with_the_key_even_if_the_chain_was_recomputed(location):
    with opened(location) as log, opened(location, False, readonly=True) as keyless:
        run(log)
        run(log, "other")
        rows, other = rows_of(log), rows_of(log, "other")
        for name, change in CHANGES.items():
            rewrite(database_of(log), "t", change(rows, other))
            assert [each.offset for each in keyless.verify().problems] == [3], name
            rewrite(database_of(log), "t", rechained(change(rows, other)))
            assert [each.offset for each in log.verify().problems] == [3], name
            with pytest.raises(CorruptLogError, match="offset 3 of thread 't' was not written"):
                run(log)


def test_an_event_of_another_history_of_the_same_thread_does_not_fit():
    with opened() as log:
        run(log)
    out("backup", "log.db", "backup.db")
    with opened() as log, opened("backup.db") as restored:
        run(log, value="one")
        run(restored, value="two")
        rewrite(database_of(log), "t", rechained(rows_of(log)[:-1] + rows_of(restored)[-1:]))
        assert not log.verify().ok


def test_a_proof_is_read_only_with_the_key_that_its_first_event_names():
    """GCM would let a dishonest owner make one ciphertext valid under a second key."""
    ep.generate_signing_key("acme")
    for is_honest in True, False:
        with opened(None) as log:
            with pytest.MonkeyPatch.context() as patch:
                if not is_honest:
                    patch.setattr("eventpregel.log.records._KEY_HASH", b'"key_hash":"%b0",')
                run(log)
            log.seal("seal", sign="acme")
            log.export_proof("t", f"{is_honest}.jsonl", seal="seal", plain=True)
    assert ep.verify_proof("True.jsonl", signer="acme.pub").ok
    with pytest.raises(CorruptLogError, match="do not match the data key"):
        ep.verify_proof("False.jsonl", signer="acme.pub")


def test_a_thread_cannot_be_given_another_name():
    with opened() as log:
        run(log)
        rewrite(database_of(log), "u", rechained(rows_of(log), "u"))
        tamper(database_of(log), "UPDATE eventpregel_keys SET thread = 'u' WHERE thread = 't'")
        with pytest.raises(CorruptLogError, match="data key of thread 'u'"):
            log.state("u")


@pytest.mark.parametrize(
    "statement",
    ["DELETE FROM eventpregel_keys", "UPDATE eventpregel_keys SET wrapped = 'A' || wrapped"],
)
@pytest.mark.parametrize("thread", ["t", "$log"])
def test_a_damaged_data_key_is_found_with_no_key_and_stops_a_backup(statement, thread):
    with opened() as log:
        run(log)
        tamper(database_of(log), f"{statement} WHERE thread = '{thread}'")
    assert "key is missing or damaged" in out("verify", "log.db", code=1)
    assert "No backup was written" in error("backup", "log.db", "backup.db", code=1)
    with pytest.raises(CorruptLogError, match="eventpregel_keys"), opened() as log:
        log.state("t")


def test_a_forged_snapshot_is_reported_and_not_read():
    with opened() as log:
        counter().compile(log).invoke({"a": 0, "b": 60}, config(recursion_limit=99))
        forged = ep.log.eventlog.repository_of(log).latest("t").projection.copy()
        forged.root.values = {"a": "forged"}
        body, checksum = snapshots.take(forged)[3:]
        tamper(database_of(log), ("UPDATE snapshots SET body = ?, checksum = ?", (body, checksum)))
    with opened() as log:
        assert log.state("t")["a"] == 60
        assert "snapshot" in str(log.verify())


def test_a_value_moved_within_the_store_is_refused():
    with opened(None) as log:
        store = ep.LogStore(log)
        store.put(("users", "ann"), "role", {"admin": True})
        store.put(("users", "bob"), "role", {"admin": False})
        first = "SELECT value FROM store_items ORDER BY rowid LIMIT 1"
        tamper(database_of(log), f"UPDATE store_items SET value = ({first})")
        with pytest.raises(CorruptLogError, match="changed or moved"):
            store.get(("users", "bob"), "role")


def test_an_encrypted_log_takes_no_plain_row(location):
    with opened(location) as log, pytest.raises(ep.LogError, match="refused events that are not"):
        grow(database_of(log), "t", [{"metadata": {"encrypted": "no"}}])
