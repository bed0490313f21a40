"""The chat models that the examples run on."""

import threading
from collections.abc import Callable, Sequence
from functools import cache
from importlib import import_module
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage, convert_to_openai_messages
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.runnables import Runnable
from langchain_core.utils.function_calling import convert_to_openai_tool

Script = Callable[[Sequence[BaseMessage]], AIMessage]


class ScriptedModel(BaseChatModel):
    """Not a language model: a plain function writes each reply, so that an example runs offline."""

    script: Script
    model: str = "scripted"

    @property
    def _llm_type(self) -> str:
        return "scripted"

    def _generate(self, messages: list[BaseMessage], *args: Any, **kwargs: Any) -> ChatResult:
        return ChatResult(generations=[ChatGeneration(message=self.script(messages))])

    def bind_tools(self, tools: Sequence[Any], **kwargs: Any) -> Runnable[Any, AIMessage]:
        return self.bind(tools=[convert_to_openai_tool(tool) for tool in tools], **kwargs)


class LocalModel(BaseChatModel):
    """A Hugging Face model on this machine. It is loaded by the first call, so not by a replay."""

    model: str
    max_tokens: int = 48

    @property
    def _llm_type(self) -> str:
        return "transformers"

    def _generate(self, messages: list[BaseMessage], *args: Any, **kwargs: Any) -> ChatResult:
        tokenizer, network = _load_weights(self.model)
        prompt = tokenizer.apply_chat_template(
            convert_to_openai_messages(messages),
            add_generation_prompt=True,
            return_dict=True,
            return_tensors="pt",
        )
        read = prompt["input_ids"].shape[1]
        [tokens] = network.generate(**prompt, max_new_tokens=self.max_tokens, do_sample=False)
        reply = AIMessage(
            tokenizer.decode(tokens[read:], skip_special_tokens=True),
            usage_metadata={
                "input_tokens": read,
                "output_tokens": len(tokens) - read,
                "total_tokens": len(tokens),
            },
            response_metadata={"model_name": self.model},
        )
        return ChatResult(generations=[ChatGeneration(message=reply)])

    def bind_tools(self, tools: Sequence[Any], **kwargs: Any) -> Runnable[Any, AIMessage]:
        raise ValueError("A local model cannot call tools here. Give --model PROVIDER:NAME.")


_LOADING = threading.Lock()


def _load_weights(name: str) -> tuple[Any, Any]:
    with _LOADING:  # Parallel tasks share one copy.
        return _weights(name)


@cache
def _weights(name: str) -> tuple[Any, Any]:
    transformers = _require("transformers", "pip install torch transformers")
    return (
        transformers.AutoTokenizer.from_pretrained(name),
        transformers.AutoModelForCausalLM.from_pretrained(name),
    )


def _require(module: str, command: str) -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        raise ImportError(f"This model needs {module}. Run: {command}") from error


def choose_model(name: str | None, script: Script) -> BaseChatModel:
    """No name: the script. `local:NAME`: a Hugging Face model. Any other goes to LangChain."""
    if name is None:
        return ScriptedModel(script=script)
    if name.startswith("local:"):
        return LocalModel(model=name.removeprefix("local:"))
    models = _require("langchain.chat_models", "pip install langchain and the provider's package")
    model: BaseChatModel = models.init_chat_model(name)
    return model
