"""Runs what LangGraph built on this engine.

`adoption` has the public function. `graphs` turns a LangGraph graph into one of ours, with
`channels` and `policies` converting its parts. Its nodes keep their own code, and `task_config`
gives that code what it expects of a task. `tools` records LangGraph's tool calls, and `repeatable`
and `backends` what its libraries take from chance, the clock and files.

`patches` are the changes to LangGraph's classes, which do nothing outside our tasks. `private`
holds every name that LangGraph does not promise to keep.
"""

from importlib.util import find_spec

if find_spec("langgraph") is None:
    raise ModuleNotFoundError(
        'This part of eventpregel needs LangGraph. Run: pip install "eventpregel[langgraph]"',
        name="langgraph",
    )
