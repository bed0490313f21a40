"""One request and its response as an effect: made and logged, or served from the log."""

import re
import sys
import warnings
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, Final, NamedTuple

from eventpregel.core.errors import GraphWarning, LiveCallError, LogError
from eventpregel.integrations.http import bodies, requests
from eventpregel.integrations.http.secrets import HIDDEN, Secrets
from eventpregel.integrations.http.wire import Body, Wire
from eventpregel.runtime.calls import EffectCall, Live
from eventpregel.runtime.effects import Effect, in_flight, recording_scope, unwrap
from eventpregel.runtime.flow import Flow
from eventpregel.runtime.outputs import encode
from eventpregel.runtime.scope import Scope

_FRAMING: Final = ("content-encoding", "content-length", "transfer-encoding")
"""These describe bytes on the wire, and the body that the client gets is already decoded."""
_PLACEHOLDER: Final = re.compile(rf"(^|^Bearer |=){re.escape(HIDDEN)}($|&)")
_NEVER_SENT: Final = ("ConnectError", "ConnectTimeout", "PoolTimeout", "ProxyError")


class Settings(NamedTuple):
    fresh_on_retry: bool
    secret_names: Mapping[str, bool]


def send(wire: Wire, request: Any, settings: Settings) -> Flow[Any]:
    """The response to `request`."""
    scope = recording_scope()
    if scope is None or "upgrade" in request.headers:
        return (yield wire.send(request))
    content = yield wire.read(request)
    if "content-encoding" in request.headers:
        content = wire.decompress(request.headers, content)
    secrets = Secrets(settings.secret_names)
    shown = requests.describe(request, content, secrets)
    if requests.asks_token(shown):
        return (yield wire.send(request))
    with in_flight(scope.journal, is_async=wire.is_async):
        try:
            exchange = Exchange(scope, wire, secrets, shown, settings.fresh_on_retry)
            return (yield from exchange.make(request))
        except (LiveCallError, LogError) as error:
            # A client may disguise any error as a lost connection, which a node would retry.
            scope.attempt.journal.loose_ends.insert(0, partial(_fail_with, error))
            raise


def _fail_with(error: Exception) -> Flow[None]:
    yield from ()
    raise error


def _refuse_placeholder(request: Any) -> None:
    for name, value in (*request.url.params.multi_items(), *request.headers.multi_items()):
        if _PLACEHOLDER.search(value):
            raise ValueError(
                f"The request's {name!r} holds {HIDDEN}: a secret from an earlier response, which"
                " the log did not keep. Get it with a client that is not recorded, or let it be"
                " logged with record_client(client, show=[its name])."
            )


def _anywhere(call: EffectCall) -> Any:
    return call.args | {"server": None}


class Exchange:
    def __init__(
        self, scope: Scope, wire: Wire, secrets: Secrets, shown: dict[str, Any], fresh: bool
    ) -> None:
        self.scope, self.journal, self.wire, self.secrets = scope, scope.journal, wire, secrets
        self.method = shown["method"]
        self.from_model = requests.asks_model(shown.get("json"), shown["path"])
        # Deltas are kept by name, so a conversation has its own, and other paths share one.
        name = f"{self.method} {shown['path']}" if self.from_model else f"HTTP {self.method}"
        # An effect that wants a new answer would get the old one from its own request.
        caller = self.journal.task.effects.get(scope.path)
        fresh = (fresh and self.from_model) or (caller is not None and caller.fresh_on_retry)
        self.call = Effect(name, fresh_on_retry=fresh, incidental=["server"]).call(scope, (), shown)

    def make(self, request: Any) -> Flow[Any]:
        opened = yield from self.journal.open(self.call)
        if isinstance(opened, Live):
            return (yield from self._live(opened, request))
        try:
            stored = unwrap(self.journal, self.call, opened)
        except Exception as error:
            self._got_no_reply(error)
            raise
        self.take_note(stored)
        return self._response(stored["status"], stored["headers"], Recorded(self, stored))

    def _live(self, live: Live, request: Any) -> Flow[Any]:
        try:
            _refuse_placeholder(request)
            response = yield self.wire.send(request)
        except Exception as error:
            self._blame(error)
            self._got_no_reply(error)
            yield from self.journal.close(live, "raised", self.journal.codec.encode_error(error))
            raise
        framing = () if self.method == "HEAD" else _FRAMING
        headers = [pair for pair in response.headers.multi_items() if pair[0] not in framing]
        kept = [
            [name, self._to_keep(response.status_code, name, value)]
            for name, value in headers
            if name != "set-cookie"
        ]
        recording = Recording(
            self, live, response, {"status": response.status_code, "headers": kept}
        )
        body: Body = recording
        if response.status_code >= 300 or recording.kind == "application/json":
            # Nobody reads these as they come, and a client that retries does not read them at all.
            body = Recorded(self, (yield from recording.read_all()))
        else:
            self.scope.attempt.journal.loose_ends.append(recording.abandon)
        return self._response(response.status_code, headers, body, extensions=response.extensions)

    def _blame(self, error: BaseException) -> None:
        """Have the call made afresh if this error of its own fails the attempt."""
        self.secrets.clean(error)
        if not self.scope.attempt.is_over:
            self.journal.note_error(self.call.id, error)

    def _got_no_reply(self, error: Exception) -> None:
        library = self.wire.library
        was_sent = isinstance(error, library.TransportError) and not isinstance(
            error, tuple(getattr(library, name) for name in _NEVER_SENT)
        )
        may_have_acted = was_sent and self.method in ("POST", "PATCH") and not self.from_model
        self.journal.set_back(self.call, unanswered=may_have_acted)

    def _to_keep(self, status: int, header: str, value: str) -> str:
        if self.secrets.covers(header):
            return HIDDEN
        is_url = header.endswith("location") or value.startswith(("http://", "https://"))
        # An error would quote a redirect's URL. But a URL in a good reply's body is for the node.
        secrets = self.secrets if status >= 300 else self.secrets.afresh()
        return self.secrets.hide(secrets.url(value) if is_url else value)

    def _response(self, status: int, headers: Any, body: Body, **more: Any) -> Any:
        pairs = [(name.encode(), value.encode()) for name, value in headers]
        return self.wire.response(status, body, self._blame, headers=pairs, **more)

    def take_note(self, stored: dict[str, Any]) -> None:
        status = stored["status"]
        # The signature in a redirect is not kept, so only asking again can renew it.
        if status >= 400 or "error" in stored or (status >= 300 and self.method == "GET"):
            self.journal.set_back(self.call)
            return
        # A retry has got through, here or on another server. To repeat the tries before it would
        # do the same thing twice.
        for call in list(self.journal.setbacks.values()):
            if call.scope == self.call.scope and _anywhere(call) == _anywhere(self.call):
                self.journal.got_through(call.id)


class Recorded:
    """A body from the log. It ends as the real one did."""

    def __init__(self, exchange: Exchange, stored: dict[str, Any]) -> None:
        self._exchange, self._stored = exchange, stored
        self._pieces: Iterator[bytes] = bodies.pieces(stored)

    def read(self) -> Flow[bytes | None]:
        yield from ()
        if (piece := next(self._pieces, None)) is not None:
            return piece
        if "error" in self._stored:
            raise self._stored["error"]
        if self._stored.get("abandoned"):
            self._exchange.journal.set_back(self._exchange.call)
            raise self._exchange.wire.library.ReadError(
                "The log holds this response only as far as the node read it before, and the"
                " node now reads on. Resume the thread to make the request again."
            )
        return None

    def close(self) -> Flow[None]:
        yield from ()


class Recording:
    """A body that is passed on as it arrives, and logged when it ends, breaks or is left."""

    def __init__(self, exchange: Exchange, live: Live, response: Any, head: dict[str, Any]) -> None:
        self.kind = bodies.media_type(response.headers.get("content-type", ""))
        self._exchange, self._response, self._head = exchange, response, head
        self._live: Live | None = live  # until there is nothing more to log
        self._next = exchange.wire.next_piece(response)
        self._content = bytearray()
        self._passed = 0
        self._stored: dict[str, Any] = {}

    def read(self) -> Flow[bytes | None]:
        while (yield from self._receive()):
            end = len(self._content)
            if self.kind == bodies.EVENT_STREAM:  # By whole lines, so no key is cut in two.
                end = 1 + max(self._content.rfind(mark, self._passed) for mark in b"\r\n")
            if end > self._passed:
                return self._pass_on(end)
        return self._pass_on(len(self._content)) or None

    def read_all(self) -> Flow[dict[str, Any]]:
        """The response as it was logged."""
        try:
            while (yield from self._receive()):
                pass
        except Exception:
            if "error" not in self._stored:
                raise
        finally:
            yield self._exchange.wire.close(self._response)
        return self._stored

    def _pass_on(self, end: int) -> bytes:
        piece, self._passed = bytes(self._content[self._passed : end]), end
        return self._exchange.secrets.hide(piece)

    def _receive(self) -> Flow[bool]:
        try:
            piece = yield self._next
        except Exception as error:
            self._exchange.secrets.clean(error)
            yield from self._log(error=error)
            raise
        except BaseException:
            self._live = None  # As after a crash, the call has no outcome and is made again.
            raise
        if piece is None:
            yield from self._log()
            return False
        self._content += piece
        self._exchange.scope.attempt.progress()
        return True

    def close(self) -> Flow[None]:
        unwinding = sys.exception()
        yield self._exchange.wire.close(self._response)
        # A cancelled call stays open. So, until its task ends, does one that the garbage collector
        # closes, since that may happen in the middle of another append.
        if unwinding is None or isinstance(unwinding, Exception):
            yield from self.abandon()

    def abandon(self) -> Flow[None]:
        yield from self._log(abandoned=True)

    def _log(self, **ending: Any) -> Flow[None]:
        exchange, live, self._live = self._exchange, self._live, None
        if live is None or exchange.scope.attempt.is_over:
            return
        content = exchange.secrets.hide(bytes(self._content), is_error=self._head["status"] >= 400)
        body = bodies.store(content, self.kind, from_model=exchange.from_model)
        if "abandoned" in ending and bodies.is_whole(body):
            ending = {}
        stored, node = self._head | ending | body, exchange.scope.attempt.node.name
        tree = encode(exchange.journal.codec, stored, f"the response to {live.call.name}", node)
        exchange.take_note(stored)
        yield from exchange.journal.close(live, "returned", tree)
        self._stored = stored
        if stored["status"] < 300 and (names := exchange.secrets.repeated_in(bytes(self._content))):
            message = f"The response to {live.call.name} repeats the request's {names}, so it now"
            cure = f"If that is no secret, use record_client(client, show={names})."
            warnings.warn(f"{message} reads {HIDDEN} there. {cure}", GraphWarning, stacklevel=2)
