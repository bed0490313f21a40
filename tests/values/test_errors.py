import asyncio
import dataclasses
import json
import subprocess
import threading
import urllib.error

import orjson
import pydantic
import pytest

from eventpregel.codec import StoredError, ValueCodec
from eventpregel.core.errors import CorruptLogError, NodeTimeoutError, UnstorableValueError
from tests.values.support import in_new_process, round_trip, stored


def served(error):
    return ValueCodec().decode_error(stored(ValueCodec().encode_error(error)))


def raised(function, *args, **kwargs):
    try:
        function(*args, **kwargs)
    except Exception as error:
        return error
    pytest.fail("nothing was raised")


class Declined(Exception):
    def __new__(cls, *, code):
        return super().__new__(cls)

    def __init__(self, *, code):
        super().__init__(f"declined with {code}")
        self.code = code


@dataclasses.dataclass(slots=True)
class Slotted(Exception):
    reason: str | None


@pytest.mark.parametrize(
    ("error", "attributes"),
    [
        (ValueError(), ""),
        (KeyError(("a", 1)), ""),
        (ValueError("a\udc80"), ""),
        (OSError("plain"), "errno"),
        (raised(open, "/no/such/file"), "errno strerror filename"),
        (raised(b"\xff".decode), "encoding object start end reason"),
        (raised(json.loads, "{"), "pos doc"),
        (raised(compile, "(", "f.py", "eval"), "msg lineno filename"),
        (raised(getattr, threading.Lock(), "absent"), "name"),
        (ModuleNotFoundError("no", name="m"), "name"),
        (StopIteration(3), "value"),
        (MemoryError(), ""),
        (SystemExit(2), "code"),
        (asyncio.CancelledError(), ""),
        (subprocess.CalledProcessError(1, ["ls"], b"out"), "returncode cmd output"),
        (Declined(code=51), "code"),
        (Slotted(None), "reason"),
        (NodeTimeoutError("n", 1.5, "idle"), "node elapsed kind"),
        (UnstorableValueError("lock", "no", ("a",)), "path"),
    ],
    ids=lambda case: type(case).__name__,
)
def test_an_error_comes_back_as_its_own_class(error, attributes):
    again = served(error)
    assert (type(again), again.args, str(again)) == (type(error), error.args, str(error))
    for name in attributes.split():
        assert getattr(again, name) == getattr(error, name)
    assert ValueCodec().encode_error(again) == ValueCodec().encode_error(error)


def test_groups_causes_and_notes():
    inner = KeyError("k")
    inner.__cause__ = OSError(2, "gone")
    inner.add_note("while paying")
    again = served(ExceptionGroup("two", [inner, ExceptionGroup("one", [ValueError(1)])]))
    assert str(again) == "two (2 sub-exceptions)"
    (key_error,) = again.subgroup(KeyError).exceptions
    assert type(key_error.__cause__) is FileNotFoundError
    assert key_error.__notes__ == ["while paying"]


@pytest.mark.parametrize("hidden", [False, True])
def test_a_validation_error(hidden):
    class Form(pydantic.BaseModel, hide_input_in_errors=hidden):
        age: int = pydantic.Field(gt=0)
        name: str
        code: str

        @pydantic.field_validator("code")
        @classmethod
        def refuse(cls, code):
            raise ValueError("bad code")

    error = raised(Form, age=-1, code="hunter2")
    again = served(error)
    assert (type(again), str(again)) == (pydantic.ValidationError, str(error))
    assert again.json(include_input=not hidden) == error.json(include_input=not hidden)
    assert ("hunter2" in repr(ValueCodec().encode_error(error))) is not hidden


def test_an_api_error_keeps_its_status_and_not_its_key():
    openai = pytest.importorskip("openai")
    httpx = pytest.importorskip("httpx")
    request = httpx.Request("POST", "https://example.com", headers={"authorization": "sk-key"})
    kept = {"retry-after": "3", "retry-after-ms": "2500", "x-ratelimit-reset-tokens": "2s"}
    headers = kept | {"set-cookie": "sk-key"}
    response = httpx.Response(429, request=request, headers=headers, text="slow")
    error = openai.RateLimitError("Slow down", response=response, body={"code": "rate"})
    again = served(error)
    assert (type(again), str(again), again.code) == (openai.RateLimitError, "Slow down", "rate")
    assert (again.status_code, again.response.status_code, again.response.text) == (
        429,
        429,
        "slow",
    )
    headers = again.response.headers
    assert headers == kept
    assert "Retry-After" in headers
    assert (headers["Retry-After"], headers.get("Retry-After-Ms")) == ("3", "2500")
    assert "sk-key" not in repr(ValueCodec().encode_error(error))


def test_the_text_survives_the_loss_of_what_it_came_from():
    class Chatty(Exception):
        def __str__(self):
            return f"locked: {self.lock.locked()}"

    chatty = Chatty()
    chatty.lock = threading.Lock()
    http = urllib.error.HTTPError("https://example.com", 404, "Not Found", {}, None)
    for error in (chatty, ValueError(object()), KeyError(object()), http):
        again = served(served(error))
        assert isinstance(again, type(error))
        assert str(again) == str(error)
    assert type(served(ValueError(object()))) is ValueError


def test_nothing_makes_an_error_unstorable():
    class Unprintable(Exception):
        def __str__(self):
            raise RuntimeError

    looped = ValueError("loop")
    looped.me = looped.again = looped.__cause__ = looped
    heavy = ValueError("heavy")
    heavy.body = bytes(2**27)
    chain = ValueError(0)
    for n in range(300):
        chain = ExceptionGroup(str(n), [chain])
    for error in (Unprintable(), looped, chain, heavy):
        tree = ValueCodec().encode_error(error)
        assert len(orjson.dumps(tree)) < 128 * 2**20
        assert type(ValueCodec().decode_error(tree)) is type(error)
    assert str(served(looped)) == "loop"


def test_a_missing_class_gives_a_stand_in_that_its_base_catches():
    tree = ValueCodec().encode_error(raised(json.loads, "{")) | {"type": "absent:Error"}
    again = ValueCodec().decode_error(tree)
    assert isinstance(again, StoredError)
    assert isinstance(again, ValueError)
    assert (again.type_name, str(again), again.pos) == ("absent:Error", tree["message"], 1)
    assert ValueCodec().encode_error(again) == tree


def test_a_class_that_is_no_error_is_not_made():
    tree = {"$": "error", "type": "subprocess:Popen", "message": "m", "args": ["absent-program"]}
    assert type(ValueCodec().decode_error(tree)) is StoredError
    with pytest.raises(CorruptLogError):
        ValueCodec().decode_error({"$": "tuple", "v": []})


def test_our_own_errors_are_stored_under_their_public_names():
    tree = ValueCodec().encode_error(NodeTimeoutError("n", 1, "run"))
    assert tree["type"] == "eventpregel:NodeTimeoutError"
    assert "eventpregel." not in repr(tree)
    code = """
import sys, orjson
from eventpregel.codec import ValueCodec
print(type(ValueCodec().decode_error(orjson.loads(sys.stdin.read()))).__name__)
"""
    assert in_new_process(code, orjson.dumps(tree)) == "NodeTimeoutError"


def test_an_error_is_a_value_too():
    assert round_trip({"last": Declined(code=5)})["last"].code == 5


def test_without_a_log_the_error_itself_is_served():
    codec, error = ValueCodec(mode="volatile"), ValueError(object())
    assert codec.decode_error(codec.encode_error(error)) is error
