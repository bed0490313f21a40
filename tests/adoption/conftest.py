from tests.agents.conftest import is_async, log

__all__ = ["is_async", "log"]
