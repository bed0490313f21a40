"""Verifies, seals, proves, exports, archives and erases threads, without decoding any value."""
