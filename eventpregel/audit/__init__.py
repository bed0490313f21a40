"""Readings of a log that need none of the agent's code."""
