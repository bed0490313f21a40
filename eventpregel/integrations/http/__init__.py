"""The calls of an HTTP client as effects. See docs/http.md."""

from eventpregel.integrations.http.transports import record_client

__all__ = ["record_client"]
