"""Seals: every thread's head in a small file. Kept elsewhere, it shows what a chain cannot.

A signed seal adds a checkpoint (https://c2sp.org/tlog-checkpoint) of a Merkle tree over the heads,
so that one thread can be proved to an outsider. Such a proof shows a leaf's place and its
neighbours' hashes. Each leaf has a random salt, and they are sorted by hash, so that neither says
anything of another thread's name.

A head moves on, so one seal's tree is no prefix of the next. The checkpoints of one origin must
be, and so each seal has an origin of its own, which holds its time.
"""

import os
import re
from base64 import b64encode
from collections.abc import Iterator
from contextlib import closing
from itertools import chain
from typing import Final, NamedTuple

from eventpregel.core.errors import LogError
from eventpregel.log import archived, files, sql
from eventpregel.log.admin.deletions import Deletions
from eventpregel.log.admin.exports import jsonlines
from eventpregel.log.admin.exports.jsonlines import File, JsonLinesReader
from eventpregel.log.admin.verification import merkle
from eventpregel.log.chain import EventRef, now
from eventpregel.log.database import DELETIONS, Database, name_fault

_CHECKPOINT: Final = re.compile(
    r"(\S+)/eventpregel-seal/([0-9T:.-]{26})Z\n(0|[1-9][0-9]{0,18})\n(\S{44})\n"
    r"\n(?:— \S+ \S+\n){1,100}"
)


class Checkpoint(NamedTuple):
    """What a signed note says. Only `signed_by` shows that it is more than a claim."""

    note: str
    signer: str
    at: str
    size: int
    root: str

    def has_root(self, root: bytes | None) -> bool:
        return root is not None and b64encode(root).decode() == self.root


class Seal(NamedTuple):
    name: str
    heads: list[EventRef]
    salts: list[str]
    """One for each head, if there is a checkpoint."""
    leaves: list[bytes]
    checkpoint: Checkpoint | None


def seal(database: Database, path: File, *, sign: files.Path | None = None) -> int:
    """Write the seal, signed with the key in `sign` if given. Returns how many threads it has."""
    files.require(path, "write")
    _refuse_thread(database, path)
    signer = None
    if sign is not None:
        from eventpregel.log.admin.verification.signing import read_signer

        signer = read_signer(sign)
        jsonlines.refuse_target(path, sign, f"{sign}.pub")
    count = deletions = 0
    leaves, at = [], now()
    with jsonlines.writing(database, path) as write:
        write(jsonlines.header("seal", at=at))
        for head in _heads(database):
            salted = {}
            if signer:
                salted = {"salt": os.urandom(16).hex()}
                leaves.append(leaf_hash(head, **salted))
            write(jsonlines.line(**head._asdict(), **salted))
            count += 1
            deletions += head.thread == DELETIONS
        signed = {}
        if signer:
            origin = f"{signer.verifier.name}/eventpregel-seal/{at.removesuffix('+00:00')}Z"
            root = b64encode(merkle.root(sorted(leaves))).decode()
            signed = {"checkpoint": signer.sign(f"{origin}\n{count}\n{root}\n")}
        write(jsonlines.footer("seal", heads=count, **signed))
    return count - deletions


def _refuse_thread(database: Database, path: File) -> None:
    """Other commands take a thread in this place."""
    if not isinstance(path, str) or name_fault(path):
        return
    if database.head(path) or archived.copies(database, path):
        raise LogError(
            f"{path!r} is a thread, but a seal covers every thread, and takes the file to write."
            " To hand over one thread, sign a seal and use `eventpregel export --proof`. For a"
            f" file of that name, write {os.path.join(os.curdir, path)}."
        )


def _heads(database: Database) -> Iterator[EventRef]:
    """The head of the record of deletions, and then of each thread that no later deletion names.

    So whatever deletion follows the first head happened after its thread was sealed.
    """
    if last := database.head(DELETIONS):
        yield EventRef.of(last)
    meanwhile, seen = Deletions(database, last.offset + 1 if last else 0), set()
    for thread in chain(database.threads(), database.queues()):
        if (head := database.head(thread)) and not meanwhile.of(thread):
            seen.add(thread)
            yield EventRef.of(head)
    for moved in Deletions(database).archivings():  # Last, to include what has just been moved.
        if moved.name not in seen and not meanwhile.of(moved.name):
            yield EventRef.of(head) if (head := database.head(moved.name)) else moved.last


def leaf_hash(head: EventRef, salt: str) -> bytes:
    # The name comes last, as the one field that may hold a line feed.
    return merkle.leaf_hash(f"{salt}\n{head.offset}\n{head.hash}\n{head.thread}".encode())


def read_seal(database: Database, path: File) -> Seal:
    """A seal, whose heads are those of its checkpoint if it has one."""
    files.require(path, "read")
    heads: dict[str, EventRef] = {}
    salts = []
    with closing(JsonLinesReader(database, path, "seal")) as reader:
        at = reader.header().get("at")
        for _, fields in reader.records():
            reader.require(fields, thread=str, offset=int, hash=str)
            if not 0 <= fields["offset"] <= sql.LAST_OFFSET:
                raise reader.fault("the offset is out of range")
            if (thread := fields["thread"]) in heads:
                raise reader.fault(f"thread {thread!r} is here twice")
            heads[thread] = EventRef(thread, fields["offset"], fields["hash"])
            salts.append(fields.get("salt", ""))
        if reader.footer.get("heads") != len(heads):
            raise reader.fault("the footer does not match the heads before it")
        if "checkpoint" not in reader.footer:
            return Seal(reader.name, list(heads.values()), [], [], None)
        checkpoint = parse_checkpoint(reader.footer["checkpoint"])
        if checkpoint and all(map(is_salt, salts)):
            leaves = sorted(map(leaf_hash, heads.values(), salts))
            is_whole = (checkpoint.at, checkpoint.size) == (at, len(leaves))
            if is_whole and checkpoint.has_root(merkle.root(leaves)):
                return Seal(reader.name, list(heads.values()), salts, leaves, checkpoint)
        raise reader.fault("the checkpoint does not match the lines before it")


def is_salt(salt: object) -> bool:
    return isinstance(salt, str) and bool(re.fullmatch("[0-9a-f]{32}", salt))


def parse_checkpoint(note: object) -> Checkpoint | None:
    found = _CHECKPOINT.fullmatch(note) if isinstance(note, str) else None
    return found and Checkpoint(found[0], found[1], f"{found[2]}+00:00", int(found[3]), found[4])


def signature_fault(file: str, checkpoint: Checkpoint | None, signer: files.Path) -> str | None:
    """Why a file's checkpoint is not that of the public key in `signer`, if it is not."""
    from eventpregel.log.admin.verification.signing import read_verifier

    verifier = read_verifier(signer)
    if checkpoint is None:
        return f"{file} is not signed"
    if checkpoint.signer == verifier.name and verifier.has_signed(checkpoint.note):
        return None
    return (
        f"{file} is not signed by the key {verifier}. It names {checkpoint.signer!r} as its signer,"
        " and was made with another key, or edited"
    )
