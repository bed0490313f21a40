"""Matches an attempt's calls and questions with those in the log, and logs the new ones.

Start with `protocol`, then `recorder`. It is given a `Site`, and knows nothing else of the run.
"""
