"""Checks today's code against a recorded thread. It makes no call, and writes to no log.

`plan` turns the events into checks, and `replayer` runs each. `recorder` serves an attempt's calls,
`verdict` judges how it ended, and `comparison` collects the differences.
"""
