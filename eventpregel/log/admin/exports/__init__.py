"""Exports: `writing` makes one, `parsing` checks it, and `loading` takes it into a log.

`copying` chains a thread anew on its way into or out of encryption. Seals use `jsonlines` too.
"""
