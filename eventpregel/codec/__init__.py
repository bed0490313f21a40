"""Turns values into trees and back, equal and of the same type, or else refuses them.

It uses only `core`, and serves runs with no log too. docs/value-format.md gives the format.
"""

from eventpregel.codec.codec import ValueCodec
from eventpregel.codec.faults import MAX_DEPTH
from eventpregel.codec.registry import register_type
from eventpregel.codec.standins import StoredError, StoredObject

__all__ = ["MAX_DEPTH", "StoredError", "StoredObject", "ValueCodec", "register_type"]
