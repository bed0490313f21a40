"""Verifies, seals, exports and erases threads. It works on stored rows, and decodes no value."""
