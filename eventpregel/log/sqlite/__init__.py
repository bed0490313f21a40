"""The log in a SQLite file or in memory. Only this package opens or locks a log's own files."""
