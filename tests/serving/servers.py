"""Servers on loopback, and the packages without which their tests are skipped."""

import socket
import threading
from contextlib import contextmanager

import pytest

for _needed in ("starlette", "uvicorn", "dotenv", "langchain_core", "langgraph_sdk"):
    pytest.importorskip(_needed)

import uvicorn  # noqa: E402
from langgraph_sdk import get_sync_client  # noqa: E402


@contextmanager
def serving(app):
    """The URL of an app that runs on a thread of this process."""
    with socket.create_server(("127.0.0.1", 0)) as listening:
        listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=5))
        thread = threading.Thread(target=server.run, args=([listening],))
        thread.start()
        try:
            yield f"http://127.0.0.1:{listening.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()


def client_of(url, token=None):
    return get_sync_client(url=url, api_key=token)
