"""Renders a log as one self-contained HTML page. It only reads the log, and needs no graph.

`document` reads threads into JSON data, and `page` puts documents into the file with the scripts in
assets/. There, source.js is the only script that knows where the data comes from.

A server sends `live_page` instead, whose scripts in assets/live/ ask it for `growing` documents.
"""

from eventpregel.viewer.document import Document, document
from eventpregel.viewer.limits import PageTooLargeError
from eventpregel.viewer.page import live_page, page, render

__all__ = ["Document", "PageTooLargeError", "document", "live_page", "page", "render"]
