"""What an experiment may not do outside an effect: reach the network, start a process, write a log.

Python announces most of these to an audit hook, which cannot be removed, and so is added by the
first experiment only. It does not announce a write to a socket that is open already, such as a
request on a kept-alive connection, so the methods for that are patched.

This catches a call that someone forgot to mark. It is no sandbox: a C library's own sockets, for
one, are never seen.
"""

import socket
import ssl
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from typing import Any, Final, NoReturn

from eventpregel.core.errors import LiveCallError
from eventpregel.log.database import WRITE
from eventpregel.runtime.calls.callers import users_line
from eventpregel.runtime.calls.threads import is_exempt, patch
from eventpregel.runtime.state.scope import CURRENT, Scope

_PROCESSES: Final = frozenset(
    ("subprocess.Popen", "os.system", "os.exec", "os.spawn", "os.posix_spawn", "os.startfile")
) | {"os.fork", "os.forkpty"}
_SOCKETS: Final = frozenset(("socket.connect", "socket.sendto", "socket.sendmsg"))
_EVENTS: Final = _PROCESSES | _SOCKETS | {"http.client.send", WRITE}

_is_admitted: Final = ContextVar("eventpregel_admitted", default=False)
"""True within a request whose host was allowed by name, whatever address or proxy it takes."""

_addresses: Final[dict[str, set[str]]] = {}
"""What the allowed names have resolved to. A socket knows its peer by address only."""


def install() -> None:
    """Begin to watch. Code outside an experiment is never refused."""
    _watch_python()
    _watch_clients()


@cache
def _watch_python() -> None:
    sys.addaudithook(_audit)
    patch(socket, "getaddrinfo", _resolve)
    for owner, name in (
        *((socket.socket, name) for name in ("send", "sendall", "sendfile")),
        *((ssl.SSLSocket, name) for name in ("send", "write")),
    ):
        patch(owner, name, _send)


def _watch_clients() -> None:
    """Only the modules that the program has loaded, since they are slow to import."""
    for httpx in map(sys.modules.get, ("httpx", "httpx2")):
        # Before a request takes a connection, its host has a name and the stack has its caller.
        if transport := getattr(httpx, "HTTPTransport", None):
            patch(transport, "handle_request", _request)
        if transport := getattr(httpx, "AsyncHTTPTransport", None):
            patch(transport, "handle_async_request", _async_request)
    if process := getattr(sys.modules.get("multiprocessing.process"), "BaseProcess", None):
        patch(process, "start", _start_process)  # Only one of its start methods is announced.


def refuse(scope: Scope, action: str, alternative: str = "") -> NoReturn:
    """Fail the scope's task, because its code does `action`."""
    where = f" at {line}" if (line := users_line()) else ""
    error = LiveCallError(
        f"Node {scope.attempt.node.name!r} {action}{where}, outside any effect, which a replay or"
        " an experimental fork may not do. Move the call into an @effect"
        f"{alternative and f', or {alternative}'}."
    )
    if scope.attempt.is_over:
        raise error
    scope.abort(error)


def _isolated() -> Scope | None:
    scope = CURRENT.get()
    return scope if scope is not None and scope.is_isolated else None


def _guarded() -> Scope | None:
    """The scope of the running code, if its I/O is to be checked."""
    scope = _isolated()
    return None if scope is None or _is_admitted.get() or is_exempt() else scope


def _audit(event: str, args: tuple[Any, ...]) -> None:
    if event not in _EVENTS:
        return
    if event == WRITE:
        # A store in memory may be the node's own scratch space, unless it is the graph's.
        if (scope := _isolated()) and args[1:] in (
            (),
            (getattr(scope.attempt.run.store, "_store", None),),
        ):
            refuse(scope, args[0])
    elif scope := _guarded():
        if event in _PROCESSES:
            refuse(scope, "starts a process")
        elif event == "http.client.send":
            _check_connection(scope, args[0])
        else:
            _check_socket(scope, *args)


def _start_process(start: Any, process: Any) -> Any:
    if scope := _guarded():
        refuse(scope, "starts a process")
    return start(process)


# Hosts


def _listed(scope: Scope, port: object) -> Collection[str]:
    """The hosts that the caller allows on this port."""
    allowed = scope.attempt.run.options.allow_hosts
    return [host.removesuffix(f":{port}").strip("[]") for host in allowed]


def _is_allowed(scope: Scope, host: str, port: object) -> bool:
    names = _listed(scope, port)
    if host.lower() in map(str.lower, names):
        return True
    for name in names:
        if host not in _addresses.get(name.lower(), ()):  # It may have connected before this run.
            with suppress(OSError, UnicodeError):
                socket.getaddrinfo(name, None)
        if host in _addresses.get(name.lower(), ()):
            return True
    return False


def _resolve(resolve: Any, host: Any, port: Any, *args: Any, **kwargs: Any) -> Any:
    """Note the answer, since the next one for the same name may differ."""
    found = resolve(host, port, *args, **kwargs)
    if scope := _isolated():
        name = (host.decode() if isinstance(host, bytes) else str(host)).lower()
        if any(name in each.lower() for each in scope.attempt.run.options.allow_hosts):
            _addresses.setdefault(name, set()).update(entry[4][0] for entry in found)
    return found


def _refuse_host(scope: Scope, verb: str, host: str, port: object) -> NoReturn:
    place = host if port is None else f"{f'[{host}]' if ':' in host else host}:{port}"
    refuse(scope, f"{verb} {place}", f"if it is harmless, pass allow_hosts=[{host!r}]")


# Sockets


def _check_socket(scope: Scope, sock: Any, address: Any = None) -> None:
    verb = "connects to" if address is not None and sock.type == socket.SOCK_STREAM else "sends to"
    if address is None:
        with suppress(OSError):  # If it is not connected, the write fails by itself.
            address = sock.getpeername()
    if not address or _is_within_process():
        return
    host, port = address[:2] if isinstance(address, tuple) else (address, None)
    names = getattr(sock, "server_hostname", None) or str(host), str(host)
    if not any(_is_allowed(scope, name, port) for name in names):
        if verb == "connects to":
            sock.close()  # Its maker closes it only after an OSError.
        _refuse_host(scope, verb, names[0], port)


def _is_within_process() -> bool:
    """On Windows a socket pair, such as the one that wakes an event loop, is a TCP connection."""
    frame: Any = sys._getframe()
    while frame is not None and frame.f_globals.get("__name__", "").startswith("eventpregel."):
        frame = frame.f_back
    return frame is not None and frame.f_code.co_name.endswith(("socketpair", "_write_to_self"))


def _send(send: Any, sock: Any, /, *args: Any, **kwargs: Any) -> Any:
    if scope := _guarded():
        _check_socket(scope, sock)
    return send(sock, *args, **kwargs)


# HTTP clients


def _check_connection(scope: Scope, connection: Any) -> None:
    """For `http.client`, and so for urllib and requests."""
    if not _is_allowed(scope, connection.host, connection.port):
        connection.close()  # Else it would wait for the reply, and fail its next user.
        _refuse_host(scope, "sends a request to", connection.host, connection.port)


@contextmanager
def _admitting(url: Any) -> Iterator[None]:
    if scope := _guarded():
        port = url.port or (443 if url.scheme == "https" else 80)
        if not _is_allowed(scope, url.host, port):
            _refuse_host(scope, "sends a request to", url.host, port)
    token = _is_admitted.set(_isolated() is not None)
    try:
        yield
    finally:
        with suppress(ValueError):  # A coroutine that is being collected may be in any context.
            _is_admitted.reset(token)


def _request(send: Any, transport: Any, request: Any) -> Any:
    with _admitting(request.url):
        return send(transport, request)


async def _async_request(send: Any, transport: Any, request: Any) -> Any:
    with _admitting(request.url):
        return await send(transport, request)
