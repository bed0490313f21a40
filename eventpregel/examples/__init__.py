"""Runnable graphs to read and copy. They are written against the public API."""
