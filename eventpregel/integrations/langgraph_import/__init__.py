"""Imports the threads of a LangGraph `SqliteSaver` file as ordinary events, without LangGraph.

`source` reads a copy of the file and `values` its blobs, `steps` works out what a checkpoint means,
and `event_writer` writes the events that say the same. It only adds new threads to the log,
and runs no node. See docs/migrating.md.
"""

from eventpregel.integrations.langgraph_import.importer import ImportReport, import_langgraph

__all__ = ["ImportReport", "import_langgraph"]
