"""Values to trees and back: equal and of the same type, or refused. See docs/value-format.md."""

from eventpregel.log.codec.codec import ValueCodec
from eventpregel.log.codec.faults import MAX_DEPTH
from eventpregel.log.codec.registry import register_type
from eventpregel.log.codec.standins import StoredError, StoredObject

__all__ = ["MAX_DEPTH", "StoredError", "StoredObject", "ValueCodec", "register_type"]
