"""LangChain's callbacks, chat models and tools."""

from importlib.util import find_spec

if find_spec("langchain_core") is None:
    raise ModuleNotFoundError(
        'This part of eventpregel needs langchain-core. Run: pip install "eventpregel[langchain]"',
        name="langchain_core",
    )
