"""The timeline: a log as one self-contained HTML page."""

from eventpregel.viewer.page import render

__all__ = ["render"]
