"""Runs a compiled graph: calls its nodes, and appends the events that follow from what they do.

Each part uses only those listed after it. docs/architecture.md traces a step through them.

- `execution`: what a run does, from `lifecycle.launch` down to the call of one node.
- `views`: what streams and `get_state` show.
- `calls`: what a node's code calls, such as `effect` and `interrupt`.
- `state`: what a run, an attempt and a scope hold.
- `recording`: how calls and questions are matched with the log, and written to it.
- `drivers`: threads and asyncio.

The modules at this level, such as `program`, are plain descriptions that every part may use.
"""
