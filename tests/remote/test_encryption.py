"""A worker holds no key: the process that runs the graph encrypts what it does."""

import pytest

from eventpregel import Command, EventLog, LogStore, effect, generate_key, interrupt
from tests.remote.support import invoke, side_by_side


def test_a_workers_calls_questions_subgraph_and_store_items_are_encrypted(on_ray, marks, tmp_path):
    pytest.importorskip("cryptography")

    @effect
    def pay(who):
        return f"{who} {marks.add('pay')}"

    def buy(state, store):
        store.put(("users",), "SECRET", {"paid": (receipt := pay(state["given"]))})
        return {"out": [interrupt(receipt), store.get(("users",), "SECRET").value]}

    builder, key = side_by_side(("inner", side_by_side(buy).compile())), generate_key()
    for given in {"given": "SECRET"}, Command(resume="SECRET too"):
        with EventLog(tmp_path / "log.db", key=key, fsync=False) as log:
            result = invoke(on_ray(builder, checkpointer=log, store=LogStore(log)), given)
            assert log.verify().ok
            assert not any(b"SECRET" in file.read_bytes() for file in tmp_path.iterdir())
    assert (result["out"], marks.all()) == (["SECRET too", {"paid": "SECRET 1"}], ["pay"])
