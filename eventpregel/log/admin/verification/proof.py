"""Proofs: an export up to a thread's sealed head, with the path from that to the signed root.

An event's hash covers all that came before it, so the path vouches for every event in the file.
"""

from base64 import b64decode, b64encode
from contextlib import closing
from typing import Any

from eventpregel.core.errors import LogError
from eventpregel.log import files, sql
from eventpregel.log.admin.exports import jsonlines
from eventpregel.log.admin.exports.jsonlines import File
from eventpregel.log.admin.exports.loading import load
from eventpregel.log.admin.exports.parsing import Contents, inspect
from eventpregel.log.admin.exports.writing import ancestry, export
from eventpregel.log.admin.verification import merkle
from eventpregel.log.admin.verification.report import Problem, Verification
from eventpregel.log.admin.verification.seal import (
    Checkpoint,
    is_salt,
    leaf_hash,
    parse_checkpoint,
    read_seal,
    signature_fault,
)
from eventpregel.log.chain import EventRef, damaged
from eventpregel.log.connect import connect
from eventpregel.log.database import Database, Progress


def export_proof(
    database: Database,
    thread: str,
    target: File,
    seal: File,
    *,
    ancestors: bool = False,
    plain: bool = False,
    progress: Progress | None = None,
) -> int:
    """Write a thread as it was sealed, with its inclusion proof. Returns the event count."""
    jsonlines.refuse_target(target, seal)
    sealed = read_seal(database, seal)
    if sealed.checkpoint is None:
        raise LogError(
            f"{sealed.name} is not signed, so it proves nothing to an outsider. Write a seal with"
            " `eventpregel seal --sign`."
        )
    if database.head(thread) is None:
        raise sql.unknown_thread(database, thread)
    for head, salt in zip(sealed.heads, sealed.salts, strict=True):
        if head.thread == thread:
            index = sealed.leaves.index(leaf_hash(head, salt))
            break
    else:
        raise LogError(f"Thread {thread!r} is not in {sealed.name}. Write a new seal.")
    if not sql.has_event(database.query, head):
        raise damaged(thread, head.offset, f"is not the one that {sealed.name} has sealed")
    if not ancestors and (older := ancestry(database, head)[:-1]):
        raise LogError(
            f"Thread {thread!r} is a fork, so its proof would hold events of"
            f" {', '.join(repr(each.thread) for each in older)}. Allow that with ancestors=True."
        )
    path = [b64encode(node).decode() for node in merkle.audit_path(sealed.leaves, index)]
    proof = {"salt": salt, "index": index, "path": path, "checkpoint": sealed.checkpoint.note}
    return export(database, thread, target, plain=plain, up_to=head, proof=proof, progress=progress)


def verify_proof(path: files.Path, *, signer: files.Path) -> Verification:
    """Check that an export is a whole thread, unchanged, as the key in `signer` sealed it.

    It needs no log. A file that is cut, or is at odds with its own hashes, raises an error.
    """
    with closing(connect(None)) as nowhere:
        contents = inspect(nowhere, path)
        if "data_keys" in contents.header:  # Loading holds each to its thread's `key_hash`.
            load(nowhere, path)
    head, proof = contents.head, contents.header.get("proof")
    counts = len({event.thread for event in contents.events}), len(contents.events)
    checkpoint = parse_checkpoint(proof.get("checkpoint")) if isinstance(proof, dict) else None
    if checkpoint is None:
        fault = f"{contents.name} holds no proof that can be read. Ask for `export --proof`"
        problem = Problem(None, None, fault)
    elif forged := signature_fault(contents.name, checkpoint, signer):
        problem = Problem(None, None, forged)
    elif not _is_included(head, proof, checkpoint):
        problem = Problem(head.thread, head.offset, "is not the last one that was sealed")
    elif _covered(contents) != len(contents.events):
        problem = Problem(None, None, f"{contents.name} holds events that its proof does not cover")
    else:
        by, at = checkpoint.signer, checkpoint.at
        return Verification([], *counts, signer=by, signed_at=at, proved=head.thread)
    return Verification([problem], *counts)


def _covered(contents: Contents) -> int:
    """How many events the last one's hash vouches for: its thread's, and its ancestors' in part."""
    ends = {contents.head.thread: contents.head.offset}
    for branch, source in reversed(contents.branches):
        if branch.offset <= ends.get(branch.thread, -1):
            ends[source.thread] = max(source.offset, ends.get(source.thread, 0))
    return sum(end + 1 for end in ends.values())


def _is_included(head: EventRef, proof: Any, checkpoint: Checkpoint) -> bool:
    try:
        salt, index = proof["salt"], proof["index"]
        path = [b64decode(node, validate=True) for node in proof["path"]]
    except (KeyError, TypeError, ValueError):
        return False
    if not (is_salt(salt) and type(index) is int and all(len(node) == 32 for node in path)):
        return False
    leaf = leaf_hash(head, salt)
    return checkpoint.has_root(merkle.root_from_path(leaf, index, checkpoint.size, path))
