"""The Merkle tree of RFC 6962, section 2.1, over the hashes of its leaves."""

from collections.abc import Sequence
from hashlib import sha256


def leaf_hash(leaf: bytes) -> bytes:
    return sha256(b"\0" + leaf).digest()


def root(leaves: Sequence[bytes]) -> bytes:
    if len(leaves) <= 1:
        return leaves[0] if leaves else sha256().digest()
    left = _left_size(len(leaves))
    return _node_hash(root(leaves[:left]), root(leaves[left:]))


def audit_path(leaves: Sequence[bytes], index: int) -> list[bytes]:
    """The siblings of the nodes from a leaf up to the root."""
    if len(leaves) == 1:
        return []
    left = _left_size(len(leaves))
    if index < left:
        return [*audit_path(leaves[:left], index), root(leaves[left:])]
    return [*audit_path(leaves[left:], index - left), root(leaves[:left])]


def root_from_path(leaf: bytes, index: int, size: int, path: Sequence[bytes]) -> bytes | None:
    """The root that a path leads to, or None if it is not one for that place in such a tree."""
    if not 0 <= index < size or (size == 1) != (not path):
        return None
    if size == 1:
        return leaf
    left = _left_size(size)
    if index < left:
        below = root_from_path(leaf, index, left, path[:-1])
        return below and _node_hash(below, path[-1])
    below = root_from_path(leaf, index - left, size - left, path[:-1])
    return below and _node_hash(path[-1], below)


def _node_hash(left: bytes, right: bytes) -> bytes:
    return sha256(b"\1" + left + right).digest()


def _left_size(size: int) -> int:
    """The largest power of two below `size`."""
    return 1 << (size - 1).bit_length() - 1
