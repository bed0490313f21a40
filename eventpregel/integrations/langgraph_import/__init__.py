"""Imports the threads of a LangGraph saver as ordinary events, without LangGraph.

`source` or `postgres` reads the rows and `values` their blobs. `steps` works out what a checkpoint
means, after `old_formats` if need be, and `event_writer` writes the events that say the same.
"""

from eventpregel.integrations.langgraph_import.importer import ImportReport, import_langgraph

__all__ = ["ImportReport", "import_langgraph"]
