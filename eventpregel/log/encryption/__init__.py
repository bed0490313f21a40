"""Encryption at rest, in two levels: each thread's data key encrypts its events and snapshots,
and the user's key wraps the data keys. So a rotation rewrites only those.

`keys` reads the user's keys, `cipher` is the one use of `cryptography`, and `keyring` keeps the
data keys in the database. The form of an encrypted payload is in `log.records`.
"""
