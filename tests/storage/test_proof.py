import io
import json
import re
import runpy
from base64 import b64decode, b64encode
from hashlib import sha256
from pathlib import Path

import pytest

from eventpregel import EventLog, verify_proof
from eventpregel.core.errors import CorruptLogError, LogError
from eventpregel.log.admin.exports.writing import export
from eventpregel.log.admin.verification import merkle
from eventpregel.log.admin.verification.proof import export_proof
from eventpregel.log.admin.verification.seal import seal
from eventpregel.log.admin.verification.verify import verify
from tests.storage.support import branch, chained, erase, grow, rewrite
from tests.support import database_of
from tests.test_docs import ROOT, blocks

InvalidSignature = pytest.importorskip("cryptography.exceptions").InvalidSignature

from eventpregel.log.admin.verification import signing  # noqa: E402


@pytest.fixture(autouse=True)
def keys(tmp_path, monkeypatch):
    """Two keys of the same name."""
    monkeypatch.chdir(tmp_path)
    Path("other").mkdir()
    for path in "acme", "other/acme":
        signing.generate_signing_key(path)


@pytest.fixture
def outsider():
    """The check on the format page, which has no use of eventpregel."""
    page = (ROOT / "docs" / "proof.md").read_text(encoding="utf-8")
    [code] = [each.code for each in blocks(page) if each.mark == "save as check_proof.py"]
    assert not re.search(r"(import|from) eventpregel", code)
    Path("check_proof.py").write_text(code, encoding="utf-8")
    return runpy.run_path("check_proof.py")["check_proof"]


def verdicts(outsider, lines, key="acme.pub"):
    """Whether we accept these lines as a proof, and whether the outsider does."""
    Path("p").write_bytes(b"".join(lines))
    try:
        ours = verify_proof("p", signer=key).ok
    except LogError:
        ours = False
    try:
        return ours, bool(outsider("p", key))
    except (ValueError, LookupError, TypeError, InvalidSignature):
        return ours, False


def proof_of(db, thread, **options):
    seal(db, "s", sign="acme")
    export_proof(db, thread, "p", "s", **options)
    return Path("p").read_bytes().splitlines(keepends=True)


def with_footer(lines):
    """A forger mends the footer too."""
    end = {
        "end": "eventpregel-export",
        "events": len(lines) - 1,
        "hash": json.loads(lines[-1])["hash"],
    }
    return [*lines, json.dumps(end).encode()]


def test_the_tree_gives_the_roots_of_certificate_transparencys_test_data():
    data = ["", "00", "10", "2021", "3031", "40414243", "5051525354555657"]
    leaves = [merkle.leaf_hash(each) for each in (*map(bytes.fromhex, data), bytes(range(96, 112)))]
    starts = "e3b0c442 6e340b9c fac54203 aeb6bcfe d37ee418 4e3bbb1f 76e67dad ddb89be4 5dc9da79"
    assert [merkle.root(leaves[:size]).hex()[:8] for size in range(9)] == starts.split()
    path = [node.hex()[:8] for node in merkle.audit_path(leaves, 5)]
    assert path == ["bc1a0643", "ca854ea1", "d37ee418"]


def test_a_path_leads_to_the_root_only_from_its_own_place():
    for size in range(1, 18):
        leaves = [merkle.leaf_hash(bytes([n])) for n in range(size)]
        root = merkle.root(leaves)
        for index, leaf in enumerate(leaves):
            path = merkle.audit_path(leaves, index)
            places = range(-1, size + 1)
            assert [n for n in places if merkle.root_from_path(leaf, n, size, path) == root] == [
                index
            ]
            assert merkle.root_from_path(leaf, index, size, [*path, root]) != root


def test_the_example_of_the_signed_note_specification_verifies():
    Path("k").write_text("example.com/foo+530d903a+AekyeRrm56hApGFkyQR4ZCbV54Id2LKaANYcrnKv3U2k")
    note = (
        "This is an example message.\n\n— example.com/foo Uw2QOkn8srV1yJGh2VYRlL1Tnagv1YEq6TfXppzi2"
        "ONncAlTgK7Ztg1ERYNZXsYjOBH3mFXmRKuwHjG1Yu72IneyaQM=\n"
    )
    verifier = signing.read_verifier("k")
    assert verifier.has_signed(note)
    assert verifier.has_signed(note.replace("\n\n", "\n\n— witness AAAAAAAA\n"))
    assert not verifier.has_signed(note.replace("an example", "another"))


def test_a_seal_verifies_for_its_signer_alone(db):
    grow(db, "t", 2)
    seal(db, "signed", sign="acme")
    seal(db, "unsigned")
    found = verify(db, seal="signed", signer="acme.pub")
    assert (found.ok, found.signer, found.events) == (True, "acme", 2)
    assert found.signed_at == json.loads(Path("signed").read_bytes().splitlines()[0])["at"]
    assert (verify(db, seal="signed").ok, verify(db, seal="signed").signer) == (True, None)
    for file, key in ("signed", "other/acme.pub"), ("unsigned", "acme.pub"):
        found = verify(db, seal=file, signer=key)
        assert (found.ok, found.signer) == (False, None)
        assert "is not signed" in str(found)
    with pytest.raises(LogError, match="none was given"):
        verify(db, signer="acme.pub")
    rewrite(db, "t", chained("t", 1))
    assert "tail was cut" in str(verify(db, seal="signed", signer="acme.pub"))


def test_an_empty_log_can_be_signed(memory):
    seal(memory, "s", sign="acme")
    assert verify(memory, seal="s", signer="acme.pub").ok


def test_no_flipped_bit_changes_what_a_signed_seal_says(memory):
    grow(memory, "t", 2)
    seal(memory, "s", sign="acme")
    sound, passed = Path("s").read_bytes(), []
    for position in range(len(sound)):
        Path("s").write_bytes(flipped := _flip(sound, position))
        try:
            if verify(memory, seal="s", signer="acme.pub"):
                passed.append(flipped)
        except LogError:
            continue
    # The last character of a base64 text has bits to spare.
    assert [each for each in passed if each[:-7] != sound[:-7]] == []


def _flip(data, position):
    return data[:position] + bytes([data[position] ^ 1 << position % 7]) + data[position + 1 :]


def test_a_signed_seal_cannot_lose_a_thread_or_list_one_twice(memory):
    for name in "tu":
        grow(memory, name, 1)
    seal(memory, "s", sign="acme")
    header, t, u, footer = Path("s").read_text("utf-8").splitlines(keepends=True)
    for heads, words in ([t], "does not match"), ([t, u, u], "twice"):
        end = footer.replace('"heads":2', f'"heads":{len(heads)}')
        with pytest.raises(CorruptLogError, match=words):
            verify(memory, seal=io.StringIO("".join([header, *heads, end])), signer="acme.pub")


def test_each_thread_is_proved_as_of_the_seal(db, outsider):
    names = ["a", "b\n0", "ç", "d", "e"]
    for name in [*names, "gone"]:
        grow(db, name, 3)
    erase(db, "gone")
    seal(db, "s", sign="acme")
    for name in names:
        grow(db, name, 1)
        assert export_proof(db, name, "p", "s") == 3
        found = verify_proof("p", signer="acme.pub")
        assert (found.ok, found.events, found.signer) == (True, 3, "acme")
        assert [(e["thread"], e["offset"]) for e in outsider("p", "acme.pub")[1]] == [
            (name, offset) for offset in range(3)
        ]
    assert verdicts(outsider, [Path("p").read_bytes()], "other/acme.pub") == (False, False)


def test_a_proof_that_was_cut_swapped_extended_or_rewritten_fails(memory, outsider):
    grow(memory, "t", 3)
    grow(memory, "u", 1)
    header, *events, footer = proof_of(memory, "t")
    assert verdicts(outsider, with_footer([header, *events])) == (True, True)

    def exported(thread):
        export(memory, thread, "e")
        return Path("e").read_bytes().splitlines(keepends=True)[1:-1]

    grow(memory, "t", 1)
    longer = exported("t")
    rewrite(memory, "t", chained("t", [{"n": "other"}] * 3))
    a, b, c = events
    for forged in [a, b], [b, c], [a, c], [b, a, c], longer, exported("t"), exported("u") + events:
        assert verdicts(outsider, with_footer([header, *forged])) == (False, False)
    plain = json.dumps(json.loads(header) | {"proof": None}).encode() + b"\n"
    assert verdicts(outsider, [plain, *events, footer]) == (False, False)


def test_no_flipped_bit_changes_what_a_proof_says(memory, outsider):
    for name in "tuv":
        grow(memory, name, 1)
    header, event, footer = proof_of(memory, "t")
    for position in range(len(event)):
        assert verdicts(outsider, [header, _flip(event, position), footer]) == (False, False)
    fields = json.loads(header)
    proof = fields["proof"]
    node = b64encode(_flip(b64decode(proof["path"][0]), 3)).decode()
    for change in (
        {"index": (proof["index"] + 1) % 3},
        {"index": "0"},
        {"salt": "0" * 32},
        {"path": [node, *proof["path"][1:]]},
        {"path": proof["path"][:-1]},
        {"path": None},
        {"checkpoint": proof["checkpoint"].replace("\n3\n", "\n4\n")},
        {"checkpoint": proof["checkpoint"].replace("seal/2", "seal/1")},
    ):
        edited = json.dumps(fields | {"proof": proof | change}).encode() + b"\n"
        assert verdicts(outsider, [edited, event, footer]) == (False, False), change


def test_a_proof_lets_no_guess_at_another_thread_be_confirmed(memory):
    """The outsider knows even the other thread's events, and its name sorts first."""
    [other], _ = grow(memory, "claim-6", 1), grow(memory, "claim-7", 1)
    places, siblings = set(), set()
    for _ in range(40):
        lines = proof_of(memory, "claim-7")
        assert b"claim-6" not in b"".join(lines)
        proof = json.loads(lines[0])["proof"]
        guess = f"\0{proof['salt']}\n0\n{other.hash}\nclaim-6"
        assert b64decode(proof["path"][0]) != sha256(guess.encode()).digest()
        places.add(proof["index"])
        siblings.add(proof["path"][0])
    assert (places, len(siblings)) == ({0, 1}, 40)


def test_a_forks_proof_holds_its_ancestors_only_when_allowed(memory, outsider):
    root = grow(memory, "root", 3)
    branch(memory, "fork", root[1])
    with pytest.raises(LogError, match=r"events of 'root'.*ancestors=True"):
        proof_of(memory, "fork")
    assert not Path("p").exists()
    header, *events, _ = proof_of(memory, "fork", ancestors=True)
    assert verdicts(outsider, with_footer([header, *events])) == (True, True)
    beyond = proof_of(memory, "root")[3]
    assert verdicts(outsider, with_footer([header, *events[:2], beyond, events[2]])) == (
        False,
        False,
    )


def test_what_cannot_be_proved_is_refused(memory):
    grow(memory, "t", 2)
    seal(memory, "signed", sign="acme")
    seal(memory, "unsigned")
    grow(memory, "new", 1)
    rewrite(memory, "t", chained("t", 1))
    for thread, target, file, words in [
        ("t", "p", "unsigned", "is not signed"),
        ("new", "p", "signed", "is not in signed"),
        ("nobody", "p", "signed", "has no thread"),
        ("t", "p", "signed", "is not the one that signed has sealed"),
        ("t", "signed", "signed", "Will not write over"),
    ]:
        with pytest.raises(LogError, match=words):
            export_proof(memory, thread, target, file)


def test_keys_are_private_never_replaced_and_never_quoted():
    secret = Path("acme").read_text()
    assert Path("acme").stat().st_mode & 0o077 == 0
    Path("half.pub").write_text("kept")
    Path("edited").write_text(secret.replace("acme", "acne"))
    with EventLog() as log:
        for act, words in [
            (lambda: signing.generate_signing_key("acme"), "File exists"),
            (lambda: signing.generate_signing_key("half"), "File exists"),
            (lambda: signing.generate_signing_key("a b"), "no space"),
            (lambda: log.seal("acme", sign="acme"), "Will not write over"),
            (lambda: log.seal("s", sign="acme.pub"), "is a public key"),
            (lambda: log.seal("s", sign="half.pub"), "is not a signing key"),
            (lambda: log.seal("s", sign="edited"), "does not match its id"),
            (lambda: log.seal("s", sign=secret), "not the key itself"),
            (lambda: signing.read_verifier("acme"), "is a private key"),
        ]:
            with pytest.raises(LogError, match=words) as caught:
                act()
            assert secret[-30:-1] not in str(caught.value)
    assert (Path("acme").read_text(), Path("half.pub").read_text()) == (secret, "kept")
    assert not any(map(Path.exists, [Path("half"), Path("s")]))


def test_a_threads_name_is_not_taken_for_a_seals_file():
    with EventLog() as log:
        grow(database_of(log), "claim-7", 1)
        with pytest.raises(LogError, match="'claim-7' is a thread"):
            log.seal("claim-7")
        assert not Path("claim-7").exists()
        log.seal("./claim-7")
        assert log.verify(seal="claim-7").ok
