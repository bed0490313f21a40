"""Which model a recorded call asked, and how many tokens that took.

It knows the replies of LangChain's models and of OpenAI's and Anthropic's clients, whole or
streamed. `usage_of` describes one call. `spent` is for totals, in which each reply counts once.
"""

from collections.abc import Mapping
from itertools import takewhile
from typing import Any, Final, NamedTuple

from eventpregel.core.events import EffectFinished
from eventpregel.core.projection import Projection
from eventpregel.core.values.trees import TAG, Tree

_CACHE_WRITES: Final = ("cache_creation", "ephemeral_5m_input_tokens", "ephemeral_1h_input_tokens")


class Usage(NamedTuple):
    """One call of a model. The counts are None if the reply gave none, as when the call failed."""

    model: str
    input_tokens: int | None = None
    """All of them, those read from the provider's cache or written to it included."""
    output_tokens: int | None = None
    cache_read_tokens: int | None = None
    cache_write_tokens: int | None = None

    @property
    def tokens(self) -> int:
        return (self.input_tokens or 0) + (self.output_tokens or 0)


def usage_of(args: Tree, result: Tree = None) -> Usage | None:
    """The model and tokens of a call with these whole trees, or None if it asked no model."""
    asked, reply = _fields(args), _fields(result)
    if "method" in asked and "server" in asked and type(asked.get("path")) is str:
        body = _fields(asked.get("json"))
        asks = "messages" in body or ("model" in body and ("input" in body or "prompt" in body))
        reply = _fields(reply.get("json") or reply.get("reply"))
        if not asks or asked["path"].endswith(("/count_tokens", "/input_tokens")):
            return None
        return _from_provider(reply, body.get("model"))
    if type(asked.get("model")) is str and "messages" in asked and "usage" not in reply:
        return _from_langchain(result, asked["model"])
    # An effect of the user's own may return what a client gave it.
    return _from_provider(reply, None) if _fields(reply.get("usage")) else None


def tokens_in(result: Tree, depth: int = 2) -> int:
    """The tokens that a result reports near its top, whatever call it is of. Not for totals."""
    fields = _fields(result)
    if fields.get("usage_metadata"):
        return _from_langchain(result, "").tokens
    if fields.get("usage") and (found := _from_provider(fields, "unknown")):
        return found.tokens
    return next(filter(None, (tokens_in(part, depth - 1) for part in fields.values() if depth)), 0)


def spent(finished: EffectFinished, after: Projection) -> Usage | None:
    """What this event adds to a total, given the projection that has just folded it.

    That is nothing for a result that was reused or supplied. Where one recorded call passes on the
    reply of another, as a LangChain model does that of its recorded client, the inner one counts.
    """
    records = after.frames[finished.ns].tasks[finished.task].effects
    record = records[finished.call]
    if finished.origin != "live" or (found := usage_of(record.args, record.value)) is None:
        return None
    for later in takewhile(lambda each: each is not record, reversed(records.values())):
        inner = usage_of(later.args, later.value) if later.scope == finished.call else None
        if inner and (inner.model == found.model or found.tokens in (0, inner.tokens)):
            return None
    return found


def _from_provider(reply: Mapping[str, Any], asked: Any) -> Usage | None:
    if (model := _name(reply.get("model"), asked)) is None:
        return None
    used = _fields(reply.get("usage"))
    if not used:
        return Usage(model)
    details = _fields(used.get("prompt_tokens_details") or used.get("input_tokens_details"))
    # Anthropic counts the cache's tokens beside the input, and OpenAI within it.
    read = _count(used, "cache_read_input_tokens")
    written = _count(used, "cache_creation_input_tokens")
    return Usage(
        model,
        _count(used, "prompt_tokens") or _count(used, "input_tokens") + read + written,
        _count(used, "completion_tokens") or _count(used, "output_tokens"),
        read or _count(details, "cached_tokens"),
        written or _count(details, "cache_write_tokens"),
    )


def _from_langchain(result: Tree, asked: str) -> Usage:
    # Each of several choices carries the use of the whole call.
    whole = _fields(result[0] if type(result) is list and result else result)
    reply = _fields(whole.get("reply")) or whole
    # The reply's own name is the last resort, since joining chunks repeats it.
    chunks = whole["chunks"] if type(whole.get("chunks")) is list else []
    about = (_fields(_fields(part).get("response_metadata")) for part in (*chunks, reply))
    named = (_name(each.get("model_name"), each.get("model")) for each in about)
    model = next(filter(None, named), asked)
    used = _fields(reply.get("usage_metadata"))
    if not used:
        return Usage(model)
    details = _fields(used.get("input_token_details"))
    read = sum(_count(details, key) for key in details if key.endswith("cache_read"))
    total, *parts = (_count(details, key) for key in _CACHE_WRITES)
    counts = _count(used, "input_tokens"), _count(used, "output_tokens")
    return Usage(model, *counts, read, total or sum(parts))


def _fields(tree: Tree) -> Mapping[str, Any]:
    """The entries of a dict or the fields of an instance. Anything else has none."""
    if type(tree) is dict and TAG in tree:
        tree = tree.get("v")
    return tree if type(tree) is dict else {}


def _name(*candidates: Any) -> str | None:
    return next((each for each in candidates if each and type(each) is str), None)


def _count(counts: Mapping[str, Any], key: str) -> int:
    count = counts.get(key)
    return count if type(count) is int and 0 <= count < 2**40 else 0
