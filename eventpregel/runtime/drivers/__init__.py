"""Threads and asyncio: the ways to carry out a flow. It knows nothing of graphs."""
