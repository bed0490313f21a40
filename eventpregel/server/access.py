"""Who may call: the checks of address, Host and Origin, and then of the caller."""

import hmac
import ipaddress
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from typing import Any, Final, Literal, TypeAlias, get_args
from urllib.parse import urlsplit

import attrs
from starlette.requests import HTTPConnection, Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from eventpregel.core.errors import did_you_mean
from eventpregel.core.values.secrets import hide_credentials
from eventpregel.runs.accepting import has_scope

Action: TypeAlias = Literal["read", "run", "answer", "edit", "delete"]

SHORTEST_TOKEN: Final = 16


@attrs.frozen
class Caller:
    """Who sent a request, and what they may see and do.

    Args:
        name: Logged as the `actor` of all that they do.
        may: Any of "read", "run", "answer", "edit" and "delete". By default, all.
        scope: Metadata that a thread must have for them to see it. Their threads are given it.
        namespace: The part of the store that is theirs. By default that is all of it for a caller
            with no `scope`, and none for a caller with one.
    """

    name: str = attrs.field(validator=[attrs.validators.instance_of(str)])
    may: Collection[Action] = attrs.field(default=get_args(Action), kw_only=True)
    scope: Mapping[str, str] = attrs.field(factory=dict, kw_only=True)
    namespace: Sequence[str] | None = attrs.field(default=None, kw_only=True)

    def __attrs_post_init__(self) -> None:
        if isinstance(self.may, str) or isinstance(self.namespace, str):
            raise TypeError("A caller's `may` and `namespace` are lists, not text.")
        for action in set(self.may) - set(get_args(Action)):
            hint = did_you_mean(action, get_args(Action))
            raise ValueError(f"A caller cannot be allowed to {action!r}. {hint}")
        if not all(type(value) is str and value for value in self.scope.values()):
            raise TypeError(f"Each value of a caller's scope is text, unlike in {self.scope!r}.")
        if hide_credentials(self.scope)[1]:
            raise ValueError("A caller's scope is logged, so it cannot hold a credential.")

    def sees(self, metadata: Mapping[str, Any]) -> bool:
        """Whether a thread with this metadata is within their scope."""
        return has_scope(metadata, self.scope)


Authenticate: TypeAlias = Callable[[Request], Caller | Awaitable[Caller | None] | None]

LOCAL: Final = Caller("local")
"""Whoever calls a server that has no authentication, and so answers only this machine."""


def by_token(tokens: Mapping[str, Caller | str]) -> Authenticate:
    """A hook that knows callers by `Authorization: Bearer`, or by the SDKs' `x-api-key`."""
    if any(len(token) < SHORTEST_TOKEN for token in tokens) or not tokens:
        raise ValueError(
            f"Give at least one token, each of {SHORTEST_TOKEN} characters or more. To make one:"
            " python -c 'import secrets; print(secrets.token_urlsafe())'"
        )
    callers = {t.encode(): Caller(c) if isinstance(c, str) else c for t, c in tokens.items()}

    async def authenticate(request: Request) -> Caller | None:
        scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
        text = bearer if scheme.lower() == "bearer" else request.headers.get("x-api-key", "")
        given = text.encode("latin-1")
        return next((c for token, c in callers.items() if hmac.compare_digest(token, given)), None)

    return authenticate


def _address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


def is_loopback(host: str) -> bool:
    address = _address(host)
    return host == "localhost" if address is None else address.is_loopback


@attrs.frozen
class Gate:
    """Turns away what a web page could make a browser send, and strangers if nobody is asked.

    A page reaches a local server either from its own origin, which `Origin` shows, or by pointing
    its own name at this machine, which `Host` shows. A bare address cannot be pointed anywhere.
    """

    app: ASGIApp
    hosts: Collection[str]
    origins: Collection[str]
    authenticates: bool

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(HTTPConnection(scope)) if scope["type"] == "http" else None
        respond = self.app if refusal is None else JSONResponse({"detail": refusal}, 403)
        await respond(scope, receive, send)

    def _refusal(self, request: HTTPConnection) -> str | None:
        client = request.client and _address(request.client.host)
        if client and not client.is_loopback and not self.authenticates:
            return "This server has no authentication, so it answers only its own machine."
        host, origin = request.headers.get("host", ""), request.headers.get("origin")
        try:
            name = urlsplit(f"//{host}").hostname or ""
        except ValueError:
            name = ""
        if not (is_loopback(name) or name in self.hosts or (self.authenticates and _address(name))):
            return f"The host {name!r} is not this server's. List it, with `hosts` or --hostname."
        if origin not in (None, f"http://{host}", f"https://{host}", *self.origins):
            return f"The origin {origin!r} is not allowed. List it, with `origins` or --origin."
        return None
