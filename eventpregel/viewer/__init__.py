"""Renders a log as one self-contained HTML page. It only reads the log, and needs no graph."""

from eventpregel.viewer.page import render

__all__ = ["render"]
