"""Stores: memory that threads share. Unlike a log, a store is changed in place."""

from eventpregel.log.stores.base import BaseStore, InvalidNamespaceError, Item
from eventpregel.log.stores.durable import LogStore
from eventpregel.log.stores.memory import InMemoryStore

__all__ = ["BaseStore", "InMemoryStore", "InvalidNamespaceError", "Item", "LogStore"]
