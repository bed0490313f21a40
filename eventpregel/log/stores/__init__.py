"""Stores: memory that threads share. Unlike a log, a store is changed in place.

`LogStore` keeps a table in a log's database, and never touches its events.
"""

from eventpregel.log.stores.base import BaseStore, InvalidNamespaceError, Item
from eventpregel.log.stores.durable import LogStore
from eventpregel.log.stores.memory import InMemoryStore

__all__ = ["BaseStore", "InMemoryStore", "InvalidNamespaceError", "Item", "LogStore"]
