"""Checks today's code against a recorded thread. It makes no call, and writes to no log.

`plan` turns the events into checks, `replayer` runs each, and `comparison` judges the outcome.
"""
