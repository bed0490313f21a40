"""Checking today's code against a recorded thread."""
