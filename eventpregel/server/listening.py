"""Running an app under uvicorn, so that SIGTERM drains its runs."""

import asyncio
import signal
import socket
from collections.abc import Callable
from typing import Final

import uvicorn
from starlette.applications import Starlette

_LAST_REQUESTS: Final = 5
"""Seconds after the runs' own grace, for what is still being sent."""


def listen(app: Starlette, host: str, port: int, on_ready: Callable[[str], None]) -> None:
    """Serve until SIGTERM or Ctrl-C. `on_ready` is given the URL."""
    is_v6 = ":" in host
    family = socket.AF_INET6 if is_v6 else socket.AF_INET
    with socket.create_server((host, port), family=family, backlog=2048) as listening:
        listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Tokens are small.
        patience = int(app.state.runs.grace) + _LAST_REQUESTS
        config = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=patience)
        # Having shut down, uvicorn sends itself the signal again. By then there is nothing to do.
        earlier = signal.signal(signal.SIGTERM, lambda *_: None)
        try:
            on_ready(f"http://{f'[{host}]' if is_v6 else host}:{listening.getsockname()[1]}")
            _Server(config).run([listening])
        finally:
            signal.signal(signal.SIGTERM, earlier)


class _Server(uvicorn.Server):
    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """uvicorn tells the app only once all streams have ended, and they wait for the runs."""
        await asyncio.gather(self.config.app.state.runs.drain(), super().shutdown(sockets))  # type: ignore[union-attr]
