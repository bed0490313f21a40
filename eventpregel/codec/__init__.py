"""Values to trees and back: equal and of the same type, or refused. See docs/value-format.md."""

from eventpregel.codec.codec import ValueCodec
from eventpregel.codec.faults import MAX_DEPTH
from eventpregel.codec.registry import register_type
from eventpregel.codec.standins import StoredError, StoredObject

__all__ = ["MAX_DEPTH", "StoredError", "StoredObject", "ValueCodec", "register_type"]
