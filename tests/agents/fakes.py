"""A chat model that streams, calls tools, holds a key and counts its calls."""

import json
import re
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AIMessageChunk
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from langchain_core.utils.function_calling import convert_to_openai_tool

KEY = "sk-not-for-the-log"
USAGE = {"input_tokens": 7, "output_tokens": 3, "total_tokens": 10}


class Parrot(BaseChatModel):
    """Says "N: <the last message>" in its Nth call, or calls the first tool that it was given."""

    model: str = "parrot-1"
    temperature: float = 0.5
    api_key: str = KEY
    calls: Any = None
    before_token: Any = None

    def __init__(self, **fields):
        super().__init__(**{"calls": [], **fields})

    @property
    def _llm_type(self):
        return "parrot"

    @property
    def _identifying_params(self):
        return {"api_key": self.api_key}

    def _reply(self, messages, tools=(), **_):
        self.calls.append(messages)
        if tools:
            call = {"name": tools[0]["function"]["name"], "args": {"city": "Oslo"}, "id": "c1"}
            return AIMessage("", tool_calls=[call], usage_metadata=USAGE)
        return AIMessage(f"{len(self.calls)}: {messages[-1].content}", usage_metadata=USAGE)

    def _generate(self, messages, stop=None, run_manager=None, **kwargs):
        return ChatResult(generations=[ChatGeneration(message=self._reply(messages, **kwargs))])

    def _stream(self, messages, stop=None, run_manager=None, **kwargs):
        reply = self._reply(messages, **kwargs)
        for word in re.findall(r"\S+\s*", reply.content):
            if self.before_token:
                self.before_token(word)
            yield ChatGenerationChunk(message=AIMessageChunk(word))
        for call in reply.tool_calls:
            args = json.dumps(call["args"])
            for part in ({**call, "args": args[:5]}, {"args": args[5:]}):
                chunk = AIMessageChunk("", tool_call_chunks=[{**part, "index": 0}])
                yield ChatGenerationChunk(message=chunk)
        yield ChatGenerationChunk(message=AIMessageChunk("", usage_metadata=USAGE))

    def bind_tools(self, tools, **kwargs):
        return self.bind(tools=[convert_to_openai_tool(tool) for tool in tools], **kwargs)


class AsyncParrot(Parrot):
    async def _astream(self, messages, stop=None, run_manager=None, **kwargs):
        for chunk in Parrot._stream(self, messages, **kwargs):
            yield chunk


def talker(model, is_async=False):
    """A node that adds the model's reply."""

    def talk(state):
        return {"messages": [model.invoke(state["messages"])]}

    async def atalk(state):
        return {"messages": [await model.ainvoke(state["messages"])]}

    return atalk if is_async else talk
