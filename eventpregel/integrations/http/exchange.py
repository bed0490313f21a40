"""One request and its response as an effect: made and logged, or served from the log."""

import re
import sys
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, Final, NamedTuple

from eventpregel.core.calls.decision import HEADERS
from eventpregel.core.errors import GraphWarning, LogError
from eventpregel.core.ids import mark
from eventpregel.core.values.secrets import HIDDEN
from eventpregel.integrations.http import bodies, requests
from eventpregel.integrations.http.secrets import RequestSecrets
from eventpregel.integrations.http.wire import Body, Wire
from eventpregel.runtime.calls.descriptions import Effect
from eventpregel.runtime.calls.effects import log_result, recording_scope, unrecorded, unwrap
from eventpregel.runtime.drivers.flows import Flow
from eventpregel.runtime.recording.protocol import CallOutcome, StartedCall
from eventpregel.runtime.state.scope import Scope

_FRAMING: Final = ("content-encoding", "content-length", "transfer-encoding")
"""These describe bytes on the wire, and the body that the client gets is already decoded."""
_PLACEHOLDER: Final = re.compile(rf"(^|^Bearer |=){re.escape(HIDDEN)}($|&)")
_MODEL_PATH: Final = re.compile(
    r"[/:](chat|completions|count_tokens|embed(dings)?|generat(e|ions)|invoke[\w-]*|messages"
    r"|moderations|responses|speech|(stream)?[rR]awPredict)/?$"
)
_READS: Final = ("GET", "HEAD", "OPTIONS")
_ROUTINE: Final = re.compile(
    r"^(accept|baggage|connection|content-|host|user-agent|x-stainless-)"
    r"|(^|-)(correlation|date|idempotency|nonce|request-id|retry|timestamp|trace\w*)(-|$)"
)
"""Headers that say how a request travels or when it was sent, and not whom it is for."""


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
    secrets = RequestSecrets(settings.secret_names)
    shown = requests.describe(request, content, secrets)
    if requests.asks_token(shown):
        with unrecorded("a token request", "read_only"):
            return (yield wire.send(request))
    with scope.recorder.activity.running(is_async=wire.is_async):
        try:
            exchange = Exchange(scope, wire, secrets, shown, request, settings.fresh_on_retry)
            return (yield from exchange.make(request))
        except LogError as error:
            scope.abort(error)  # A client may disguise any error as a lost connection, and retry.


def _refuse_placeholder(request: Any) -> None:
    for name, value in (*request.url.params.multi_items(), *request.headers.multi_items()):
        if _PLACEHOLDER.search(value):
            raise ValueError(
                f"The request's {name!r} holds {HIDDEN}: a secret from an earlier response, which"
                " the log did not keep. Get it with a client that is not recorded, or let it be"
                " logged with record_client(client, show=[its name])."
            )


def _as_response(stored: Any) -> dict[str, Any]:
    """A logged response, or one for the body that a person gave in its place."""
    if isinstance(stored, dict) and {"status", "headers"} <= stored.keys():
        return stored
    kind, field = (
        ("text/plain", "text") if isinstance(stored, str) else ("application/json", "json")
    )
    return {"status": 200, "headers": [["content-type", kind]], field: stored}


class Exchange:
    def __init__(
        self,
        scope: Scope,
        wire: Wire,
        secrets: RequestSecrets,
        shown: dict[str, Any],
        request: Any,
        fresh: bool,
    ) -> None:
        self.scope, self.recorder, self.wire, self.secrets = scope, scope.recorder, wire, secrets
        self.method = shown["method"]
        self.from_model = requests.asks_model(shown.get("json"), shown["path"])
        # Deltas are kept by name, so a conversation has its own, and other paths share one.
        name = f"{self.method} {shown['path']}" if self.from_model else f"HTTP {self.method}"
        # An effect that wants a new answer would get the old one from its own request.
        caller = self.recorder.task.effects.get(scope.path)
        # A body alone does not show that nothing changes: an order may name a model of car.
        only_asks = self.from_model and _MODEL_PATH.search(shown["path"]) is not None
        effect = Effect(
            name,
            fresh_on_retry=(fresh and only_asks) or bool(caller and caller.fresh_on_retry),
            kind="read_only" if only_asks or self.method in _READS else "ordinary",
            is_data=True,  # Its credentials are hidden already, as the client's settings say.
        )
        headers = request.headers.multi_items()
        whose = sorted(h for h in headers if not (_ROUTINE.search(h[0]) or secrets.covers(h[0])))
        hints = {HEADERS: mark(whose)} if whose else {}
        about = {"credentials": secrets.known(), "hints": hints, "incidental": ["server"]}
        self.call = effect.call(scope, (), shown, **about)

    def make(self, request: Any) -> Flow[Any]:
        opened = yield from self.recorder.begin(self.call, self.scope.position())
        if isinstance(opened, StartedCall):
            return (yield from self._live(opened, request))
        stored = _as_response(unwrap(self.scope, self.call, opened))
        return self._response(stored["status"], stored["headers"], Recorded(self, stored))

    def _live(self, live: StartedCall, request: Any) -> Flow[Any]:
        try:
            _refuse_placeholder(request)
            with self.scope.within(live).entered():
                response = yield self.wire.send(request)
        except Exception as error:
            self._blame(error)
            stored = self.scope.codec.encode_error(error)
            yield from self.recorder.end(live, CallOutcome("raised", stored))
            raise
        self.secrets.learn_from_response(response.headers.multi_items())
        for secret in self.secrets.known():
            self.recorder.writer.secrets.learn(secret)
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
            self.scope.attempt.recorder.activity.loose_ends.append(recording.abandon)
        return self._response(response.status_code, headers, body, extensions=response.extensions)

    def _blame(self, error: BaseException) -> None:
        """Have the call made afresh if this error of its own fails the attempt."""
        self.secrets.clean(error)
        if not self.scope.attempt.is_over:
            self.recorder.activity.blame([self.call.id], error)

    def _to_keep(self, status: int, header: str, value: str) -> str:
        if self.secrets.covers(header):
            return HIDDEN
        is_url = header.endswith("location") or value.startswith(("http://", "https://"))
        # An error would quote a redirect's URL. But a URL in a good reply's body is for the node.
        secrets = self.secrets if status >= 300 else self.secrets.afresh()
        return self.secrets.hide(secrets.url(value) if is_url else value)

    def _response(self, status: int, headers: Any, body: Body, **more: Any) -> Any:
        pairs = [(name.encode(), value.encode()) for name, value in headers]
        response = self.wire.response(status, body, self._blame, headers=pairs, **more)
        if status >= 400:  # `raise_for_status` makes an error that carries it.
            self.recorder.activity.blame([self.call.id], response)
        return response

    def has_failed(self, stored: dict[str, Any]) -> bool:
        # The signature in a redirect is not kept, so only asking again can renew it.
        status: int = stored["status"]
        return status >= 400 or "error" in stored or (status >= 300 and self.method == "GET")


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
            raise self._exchange.wire.library.ReadError(
                "The log holds this response only as far as the node read it before, and the"
                " node now reads on. Resume the thread to make the request again."
            )
        return None

    def close(self) -> Flow[None]:
        yield from ()


class Recording:
    """A body that is passed on as it arrives, and logged when it ends, breaks or is left."""

    def __init__(
        self, exchange: Exchange, live: StartedCall, response: Any, head: dict[str, Any]
    ) -> None:
        self.kind = bodies.media_type(response.headers.get("content-type", ""))
        self._exchange, self._response, self._head = exchange, response, head
        self._live: StartedCall | None = live  # until there is nothing more to log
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
        stored = self._head | ending | body
        yield from log_result(exchange.scope, live, stored, failed=exchange.has_failed(stored))
        self._stored = stored
        if stored["status"] < 300 and (names := exchange.secrets.repeated_in(bytes(self._content))):
            message = f"The response to {live.call.name} repeats the request's {names}, so it now"
            cure = f"If that is no secret, use record_client(client, show={names})."
            warnings.warn(f"{message} reads {HIDDEN} there. {cure}", GraphWarning, stacklevel=2)
