"""The secret filter, on its own."""

import pickle
from base64 import b64encode
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple
from uuid import UUID

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import AnyUrl, BaseModel, SecretStr

from eventpregel import START, EventLog, StateGraph
from eventpregel.codec import ValueCodec
from eventpregel.core.values.secrets import (
    HIDDEN,
    Secrets,
    fingerprint,
    hide_credentials,
    is_credential,
)
from eventpregel.integrations.http import secrets as http

KEY = "sk-live-0123456789abcdef"
codec = ValueCodec()


@dataclass(frozen=True)
class Account:
    user: str
    password: str


class Login(NamedTuple):
    user: str
    password: str


class Settings(BaseModel, frozen=True):
    api_key: str


@pytest.mark.parametrize(
    "name", ["api_key", "OPENAI_API_KEY", "x-api-key", "clientSecret", "Set-Cookie", "db_password"]
)
def test_names_of_credentials(name):
    assert is_credential(name)


@pytest.mark.parametrize("name", ["token", "key", "max_tokens", "idempotency_key", "secretary"])
def test_names_of_ordinary_data(name):
    assert not is_credential(name)


HOLDERS = [
    lambda key: {"api_key": key},
    lambda key: {"headers": {"Accept": "*/*", "Authorization": key}},
    lambda key: {"headers": [("Accept", "*/*"), ("X-Api-Key", key)]},
    lambda key: {"headers": ([b"authorization", key],)},
    lambda key: {"headers": OrderedDict(cookie=key)},
    lambda key: {"by_tenant": {1: {"password": key}}},
    lambda key: {"cookies": {"session": key}},
    lambda key: {"tools": [{"type": "mcp", "authorization": key}]},
    lambda key: {"secret": {"name": "db", "value": key}},
    lambda key: {"account": Account("ann", key)},
    lambda key: {"login": Login("ann", key)},
    lambda key: {"settings": Settings(api_key=key)},
    lambda key: {"url": f"postgresql://ann:{key}@db/shop"},
    lambda key: {"url": f"https://shop.example/find?q=tea&api_key={key}&page=2"},
    lambda key: {"dsn": f"host=db password={key} user=ann"},
    lambda key: {"dsn": f"Server=db;Pwd={key};Uid=ann"},
]


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_credential_is_hidden_in_values_and_in_trees(holder):
    named = holder(KEY)
    assert hide_credentials(named) == (holder(HIDDEN), [KEY])
    assert named == holder(KEY)
    assert hide_credentials(codec.encode(named)) == (codec.encode(holder(HIDDEN)), [KEY])
    assert hide_credentials(holder(HIDDEN)) == (holder(HIDDEN), [])


def test_bytes_and_pydantic_types_are_texts_too():
    named = {"password": KEY.encode(), "db": AnyUrl(f"redis://:{KEY}@db/0")}
    hidden = {"password": HIDDEN, "db": f"redis://:{HIDDEN}@db/0"}, [KEY, KEY]
    assert hide_credentials(named) == hide_credentials(codec.encode(named)) == hidden
    assert hide_credentials({"token": SecretStr(KEY)}) == ({"token": HIDDEN}, [KEY])


@pytest.mark.parametrize(
    "value",
    [
        {"token": "ETH", "api_key": None, "password": ""},
        ["password", "email"],
        {"properties": {"password": {"type": "string"}}},
        "Is password=hunter2 a good one?",
        "https://shop.example:8080/a@b",
        [{"text": "a conversation"}] * 100,
        {"$": "bytes", "v": "a"},
        Account,
    ],
)
def test_anything_else_is_the_same_object(value):
    shown, found = hide_credentials({"given": value})
    assert shown["given"] is value
    assert found == []


def test_a_value_that_contains_itself_is_left_to_the_codec():
    loop = {}
    loop["again"] = loop
    assert hide_credentials({"loop": loop})[0]["loop"] is loop


names = st.sampled_from(["password", "cookies", "value", "user", "v"])
values = st.recursive(
    names | st.sampled_from([b"cookie", "a://b:c@d", "", 1, None]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner, inner)
        | st.builds(Account, inner, inner)
        | st.dictionaries(names | st.sampled_from([1, b"secret"]), inner, max_size=3)
    ),
)


@given(st.dictionaries(names, values))
def test_hiding_and_encoding_give_the_same_in_either_order(named):
    shown, found = hide_credentials(named)
    assert hide_credentials(codec.encode(named)) == (codec.encode(shown), found)


def knowing(*values):
    secrets = Secrets()
    for value in values:
        secrets.learn(value)
    return secrets


def test_every_text_of_an_error_is_scrubbed():
    key = "0f8fad5b-d9cb-469f-a165-70867728950e"
    inner = OSError(13, f"bad {key}", key.encode())
    inner.details = {key: (Account("ann", key), UUID(key))}
    inner.add_note(f"sent {key}")
    inner.__cause__ = KeyError(key)
    tree = codec.encode_error(ExceptionGroup(f"with {key}", [inner]))
    scrubbed = knowing(f"Bearer {key}").scrub(tree)
    assert key not in str(scrubbed)
    (error,) = codec.decode_error(scrubbed).exceptions
    assert (type(error), error.errno, error.filename) == (PermissionError, 13, HIDDEN.encode())
    assert error.details == {HIDDEN: (Account("ann", HIDDEN), HIDDEN)}
    assert (error.__notes__, error.__cause__.args) == ([f"sent {HIDDEN}"], (HIDDEN,))


@pytest.mark.parametrize(
    ("value", "quoted"),
    [
        ("Basic " + b64encode(b"ann:open-sesame").decode(), "open-sesame"),
        ("theme=dark; session=0123456789", "0123456789"),
        ("p@ss/word", "p%40ss%2Fword"),
        ("p%40ss%2Fword", "p@ss/word"),
        ("back\\slash", "back\\\\slash"),
    ],
)
def test_a_credential_is_known_in_parts_and_escaped(value, quoted):
    assert knowing(value).scrub(f"refused {quoted}.") == f"refused {HIDDEN}."


def test_an_error_may_itself_name_a_credential():
    error = ValueError(f"refused {KEY}")
    error.__cause__ = ConnectionError()
    error.__cause__.headers = {"Authorization": f"Bearer {KEY}"}
    error = codec.decode_error(Secrets().scrub(codec.encode_error(error)))
    assert (str(error), error.__cause__.headers) == (f"refused {HIDDEN}", {"Authorization": HIDDEN})


def test_ordinary_words_and_the_class_of_an_error_stay():
    secrets = knowing("none", "builtins")
    error = codec.decode_error(secrets.scrub(codec.encode_error(KeyError("none of builtins"))))
    assert (type(error), error.args) == (KeyError, (f"none of {HIDDEN}",))
    assert pickle.loads(pickle.dumps(secrets)).known() == ["none", "builtins"]


def test_threads_learn_together():
    secrets, keys = Secrets(), [f"{KEY}-{n:03}" for n in range(200)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(secrets.learn, keys))
    assert secrets.scrub(keys) == [HIDDEN] * 200


def test_a_new_cookie_is_kept_out_of_errors_only():
    secrets = http.RequestSecrets({})
    secrets.pairs([("authorization", "a")])
    secrets.learn_from_response([("set-cookie", f"id={KEY}; Domain=shop.example"), ("etag", "1")])
    assert secrets.known() == ["a", f"id={KEY}"]
    assert secrets.hide(f"{KEY} at shop.example", is_error=True) == f"{HIDDEN} at shop.example"
    assert secrets.hide(KEY) == KEY


def test_fingerprints_tell_credentials_apart():
    assert fingerprint(["a", "b"]) == fingerprint(["b", "a"]) == "242b82fc"
    assert len({fingerprint(each) for each in (["a", "b"], ["ab"], ["a"], ["\ud800"], [])}) == 5


def test_metadata_reaches_the_node_whole_and_the_log_without_credentials():
    log, seen = EventLog(), []
    builder = StateGraph(dict).add_node("look", lambda _, config: seen.append(config["metadata"]))
    app = builder.add_edge(START, "look").compile(checkpointer=log)
    config = {"configurable": {"thread_id": "t"}}
    app.invoke({}, config | {"metadata": {"actor": "ann", "api_key": KEY}})
    stored = app.get_state(config).metadata
    assert (seen[0]["api_key"], stored["api_key"], stored["actor"]) == (KEY, HIDDEN, "ann")
