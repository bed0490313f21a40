"""Credentials that pass through an effect reach its function, and never the log."""

from contextlib import suppress

import pytest

from eventpregel import Command, EventLog, effect, interrupt
from tests.faults.support import T, chain, events

KEY = "made-up-0123456789abcdef"


def refuse(key):
    raise PermissionError(f"Incorrect key: {key}")


class Client:
    def __init__(self, **attributes):
        vars(self).update(attributes or {"api_key": KEY})

    @effect(at_most_once=True)
    def search(self):
        refuse(vars(self))


WAYS = {
    "an argument": lambda: effect(lambda api_key: refuse(api_key))(KEY),
    "a default": lambda: effect(lambda api_key=KEY: refuse(api_key))(),
    "a header": lambda: effect(lambda headers: refuse(headers))({"Authorization": f"Bearer {KEY}"}),
    "a URL": lambda: effect(lambda url: refuse(url))(f"postgresql://me:{KEY}@127.0.0.1/db"),
    "an ignored argument": lambda: effect(lambda code: refuse(code), ignore="code")(KEY),
    "an ignored client": lambda: effect(lambda c: refuse(c.api_key), ignore="c")(Client()),
    "a key": lambda: effect(lambda url: refuse(url), key=lambda url: url)(f"db://me:{KEY}@db"),
    "a long list": lambda: effect(lambda rows: refuse(rows[0]))([{"api_key": KEY}] * 40),
    "a receiver's headers": lambda: Client(headers={"Authorization": KEY}).search(),
    "a receiver's token": lambda: Client(token=KEY).search(),
    "a receiver": lambda: Client().search(),
}


@pytest.mark.parametrize("call", WAYS.values(), ids=WAYS)
def test_no_credential_reaches_the_file(way, tmp_path, call):
    with EventLog(tmp_path / "log.db") as log:
        app = way.compile(chain(lambda _: call()), log)
        with pytest.raises(PermissionError, match=r"Incorrect key: .*\[hidden\]"):
            way.run(app, {})
        with suppress(PermissionError):
            way.run(app, None)  # An at-most-once call is asked about, which shows its receiver.
        assert "Incorrect key" in str(events(log, "task_failed")[0].error)
    assert not any(KEY.encode() in file.read_bytes() for file in tmp_path.iterdir())


def test_a_key_in_the_metadata_is_kept_out_of_errors(tmp_path):
    with EventLog(tmp_path / "log.db") as log, pytest.raises(PermissionError):
        chain(lambda _: refuse(KEY)).compile(log).invoke({}, T | {"metadata": {"api_key": KEY}})
    assert KEY.encode() not in (tmp_path / "log.db").read_bytes()


def test_a_token_that_is_no_credential_tells_calls_apart(log):
    send, orders = effect(lambda token: f"sent {token}"), iter([["ETH", "BTC"], ["BTC", "ETH"]])
    app = chain(lambda _: {"out": [[send(each) for each in next(orders)], interrupt("?")]})
    app = app.compile(log)
    app.invoke({}, T)
    assert app.invoke(Command(resume=1), T)["out"][0] == ["sent BTC", "sent ETH"]
