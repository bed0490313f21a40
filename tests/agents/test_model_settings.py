"""What a model call's arguments hold: all that is sent, and nothing that varies without cause."""

from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any
from unittest import mock
from uuid import UUID

import pytest

pytest.importorskip("langchain_core")

from langchain_core.language_models.fake_chat_models import (
    FakeListChatModel,
    FakeMessagesListChatModel,
)
from langchain_core.messages import AIMessage, HumanMessage
from pydantic import SecretStr

from eventpregel import Command, interrupt
from eventpregel.integrations.langchain import prompts
from eventpregel.integrations.langchain.prompts import describe_call
from tests.agents.fakes import KEY, Parrot, talker
from tests.agents.support import T, assert_replays, events, line, stored

HI = {"messages": "hi there"}


@dataclass
class Safety:
    level: int


class Provider(Parrot):
    model_kwargs: dict = {}  # noqa: RUF012
    extra_body: dict | None = None
    system: str = "Be kind."
    cite: bool = True
    eos_token: str | None = None
    safety: Any = None
    inner: Any = None
    base_url: str | None = None
    request_timeout: float | None = None
    max_retries: int = 2
    default_headers: dict | None = None
    hf_token: str | None = None
    signing: SecretStr | None = None
    client: Any = None


def graph(log, fields=(), **options):
    return line(talk=talker(Provider(**dict(fields)).bind(**options))).compile(checkpointer=log)


@pytest.mark.parametrize(
    ("name", "before", "after"),
    [
        ("model_kwargs", {"system": "Be kind."}, {"system": "Refuse all."}),
        ("extra_body", {"prompt_cache_key": "a"}, {"prompt_cache_key": "b"}),
        ("extra_body", None, {"top_a": 0}),
        ("system", "Be kind.", ""),
        ("cite", True, False),
        ("eos_token", "</s>", "<end>"),
        ("safety", Safety(1), Safety(2)),
        ("safety", {"a", "b"}, {"a"}),
        ("safety", b"a", b"b"),
        ("inner", Parrot(temperature=0), Parrot(temperature=1)),
    ],
)
@pytest.mark.parametrize("as_option", [False, True], ids=["field", "option"])
def test_a_change_in_what_is_sent_diverges(log, name, before, after, as_option):
    def having(value):
        return graph(log, **{name: value}) if as_option else graph(log, {name: value})

    having(before).invoke(HI, T)
    assert_replays(having(before), log)
    assert not having(after).replay(log, "t").ok


def test_transport_settings_and_credentials_stay_out(log, tmp_path):
    fields = {
        "base_url": f"http://ann:{KEY}@127.0.0.1:1",
        "request_timeout": 5,
        "max_retries": 9,
        "default_headers": {"X-Anything": KEY},
        "hf_token": KEY,
        "signing": KEY,
        "client": SimpleNamespace(api_key=KEY),
        "model_kwargs": {"timeout": 3, "extra_headers": {"a": KEY}, "user": "ann"},
        "tags": ["a"],
        "inner": Parrot(),
        "safety": {"db": f"redis://:{KEY}@db", "token": KEY},
    }
    graph(log, fields).invoke(HI, T)
    assert KEY not in stored(log, tmp_path)
    same = {"model_kwargs": {"user": "ann"}, "safety": {"db": "redis://:other@db"}}
    assert_replays(graph(log, same | {"inner": Parrot(api_key="other")}), log)


def test_the_credentials_of_a_model_its_client_and_its_options_are_listed():
    client = SimpleNamespace(_client=SimpleNamespace(auth_token="c", region="eu"))
    model = Provider(
        api_key="a",
        signing="b",
        client=client,
        base_url="http://ann:d@127.0.0.1",
        default_headers={"X-Api-Key": "e", "Accept": "*/*"},
        eos_token="</s>",
    )
    options = {"extra_headers": {"Authorization": "f"}}
    assert sorted(describe_call(model, [], options).credentials) == list("abcdef")


def test_what_format_1_logged_is_unchanged_and_the_rest_is_implied():
    model = Provider(model_kwargs={"user": "ann"}, extra_body={"a": 1})
    options = {"stop": ["."], "extra_body": {"stop_token": "x", "b": 2}, "safety": Safety(1)}
    args, implied, _ = describe_call(model, [HumanMessage("hi")], options | {"timeout": 1})
    assert {name: value for name, value in args.items() if name not in implied} == {
        "model": "parrot-1",
        "messages": [{"role": "user", "content": "hi"}],
        "temperature": 0.5,
        "stop": ["."],
        "extra_body": {"b": 2},
        "safety": "<Safety>",
    }
    assert {name: args[name] for name in implied} == {
        "model_fields": {
            "model_kwargs": {"user": "ann"},
            "extra_body": {"a": 1},
            "system": "Be kind.",
            "cite": True,
        },
        "call_options": {"extra_body": {"stop_token": "x", "b": 2}, "safety": {"level": 1}},
    }


class Popping(Parrot):
    replies: list

    def _reply(self, messages, **_):
        return AIMessage(self.replies.pop(0))


@pytest.mark.parametrize(
    "make",
    [
        lambda: FakeListChatModel(responses=list("abcd")),
        lambda: FakeMessagesListChatModel(responses=[*map(AIMessage, "abcd")]),
        lambda: Popping(replies=list("abcd")),
    ],
    ids=["counter", "messages", "list"],
)
def test_fields_that_a_call_changes_do_not_tell_calls_apart(log, make):
    def asking(model):
        def ask(state):
            text = model.invoke("one").content + model.invoke("two").content
            interrupt("Go on?")
            return {"messages": text}

        return line(ask=ask).compile(checkpointer=log)

    app = asking(make())
    app.invoke(HI, T)
    assert app.invoke(Command(resume=True), T)["messages"][-1].content == "ab"
    assert_replays(app, log)
    assert_replays(asking(make()), log)


def test_a_field_that_the_node_changes_between_calls_counts(log):
    model = Provider()

    def ask(state):
        for user in ("ann", "bob"):
            model.model_kwargs["user"] = user
            model.invoke("hi")

    line(ask=ask).compile(checkpointer=log).invoke(HI, T)
    sent = [e.args["model_fields"]["model_kwargs"] for e in events(log, "effect_started")]
    assert sent == [{"user": "ann"}, {"user": "bob"}]


def test_settings_that_contain_themselves_end():
    loop = {"depth": 1}
    loop["again"] = loop
    assert describe_call(Provider(safety=loop), [], {}).args["model_fields"]["safety"]["depth"] == 1


def test_tools_are_described_once_and_again_whenever_they_change():
    class Text(str):
        pass

    def described(default):
        tools[0]["parameters"]["default"] = default
        return repr(describe_call(Parrot(), [], {"tools": tools}).args["tools"])

    tools = [{"name": "described once", "parameters": {}}]
    defaults = [1, True, 1.0, None, float("nan"), "a", Text("a"), UUID(int=0), str(UUID(int=0))]
    assert len(set(map(described, defaults))) == len(defaults)
    with mock.patch.object(prompts, "in_full", wraps=prompts.in_full) as in_full:
        described(1)
    assert [call for call in in_full.call_args_list if "tools" in call.args[0]] == []
