"""Stores events, and reads threads back from them. It uses `core` and `codec`, and runs no node.

An event goes in through `writer`, `committer` and a `database`, and out through `repository`.
"""
