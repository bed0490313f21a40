"""The rules of a graph run: its events, the state that they add up to, and what runs next.

Nothing here does I/O or imports another package of eventpregel. Start with `events` and `fold`.
"""
