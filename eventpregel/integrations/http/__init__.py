"""Records the requests of an httpx client, such as OpenAI's or Anthropic's, as effects.

It changes only the transports of the client that it is given, and logs through the calling task's
recorder. Start with `transports` and `exchange`. See docs/http.md.
"""

from eventpregel.integrations.http.transports import record_client

__all__ = ["record_client"]
