"""Threads from a LangGraph `SqliteSaver` file, as ordinary events. See docs/migrating.md.

`source` reads the file, `values` its blobs, `steps` works out what a checkpoint means, and
`scribe` writes the events that say the same. None of it needs LangGraph.
"""

from eventpregel.integrations.langgraph_import.importer import ImportReport, import_langgraph

__all__ = ["ImportReport", "import_langgraph"]
