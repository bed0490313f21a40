"""Makes LangChain's callbacks, chat models and tools work inside a run.

`bridge` carries configs and callbacks across, `models` makes each call of a chat model an effect,
and `tools` holds `ToolNode`. Only `models` changes LangChain itself: it wraps the methods of chat
model classes, which behave as before outside a logged task.
"""

from importlib.util import find_spec

if find_spec("langchain_core") is None:
    raise ModuleNotFoundError(
        'This part of eventpregel needs langchain-core. Run: pip install "eventpregel[langchain]"',
        name="langchain_core",
    )
