"""Digests that a cache can trust from one run to the next.

A graph with no log shares the objects that it cannot copy, and `digest` knows such an object by
its address. That stays the same when the object is changed in place, and passes to another object
when it is freed. So here a shared object is known by its pickle, which is never loaded.
"""

import os
import pickle
from hashlib import sha256
from types import SimpleNamespace
from typing import Final
from weakref import WeakKeyDictionary

from eventpregel.core.values.digest import digest
from eventpregel.core.values.shared_objects import SharedObject, replace_shared
from eventpregel.core.values.trees import TAG, Tree

_CLASS_MARKS: Final[WeakKeyDictionary[type, str]] = WeakKeyDictionary()


def content_digest(tree: Tree) -> str | None:
    """`digest`, for a tree that shares nothing. None if there is no telling what it holds."""
    try:
        contents = replace_shared(tree, _by_content)
    except Exception:  # Pickling runs the object's own code.
        return None
    return digest(contents)


def shares_objects(tree: Tree) -> bool:
    """Whether decoding it hands out anything but copies and classes."""
    if type(tree) is SharedObject:
        return not isinstance(tree.value, type)
    parts = tree.values() if type(tree) is dict else tree if type(tree) is list else ()
    return any(map(shares_objects, parts))


def _by_content(value: object) -> Tree:
    if isinstance(value, type):
        return {TAG: "foreign", "v": _mark_of(value)}
    hashed = sha256()
    _Pickler(SimpleNamespace(write=hashed.update)).dump(value)
    return {TAG: "foreign", "v": hashed.hexdigest()}


def _mark_of(cls: type) -> str:
    """Unlike a name or an address, it is never another class's."""
    return _CLASS_MARKS.get(cls) or _CLASS_MARKS.setdefault(cls, os.urandom(16).hex())


class _Pickler(pickle.Pickler):
    def persistent_id(self, obj: object) -> str | None:
        if type(obj) is object:
            raise pickle.PicklingError("Sentinels differ, but all have one pickle.")
        return _mark_of(obj) if isinstance(obj, type) else None
