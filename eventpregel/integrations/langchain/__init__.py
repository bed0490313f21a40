"""LangChain models, tools and callbacks."""
