"""Recordings as a test suite that lives in git.

`suite` replays many at once and groups their divergences, `coverage` says what none of them
exercises, and `transcripts` and `differences` show a reviewer what a recording means.
"""
