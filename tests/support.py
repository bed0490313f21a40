"""Helpers for the whole suite."""

from eventpregel.log.eventlog import repository_of


def database_of(log):
    """The database behind an `EventLog`, for tests that lock it, break it or read its rows."""
    return repository_of(log).database
