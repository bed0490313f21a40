"""Where nodes run, what they are given, and what comes back."""

import asyncio
import os
import subprocess
import sys
import threading
import traceback
import types
from dataclasses import dataclass
from typing import Annotated, TypedDict

import pytest

import eventpregel
from eventpregel import (
    START,
    BaseStore,
    Command,
    InMemoryStore,
    NodeError,
    RemainingSteps,
    StateGraph,
    UntrackedValue,
    get_config,
    get_runtime,
    get_stream_writer,
)
from tests.faults.support import eventually
from tests.remote.support import CONFIG, State, either_way, events, fan_out, invoke, side_by_side


@either_way
def test_sync_and_async_nodes_run_in_workers(on_ray, run):
    def plain(state):
        return {"out": [(state["given"], os.getpid())]}

    async def awaited(state):
        await asyncio.sleep(0)
        return plain(state)

    app = on_ray(side_by_side(plain, awaited, ("wrapped", lambda state: awaited(state))))
    out = run(app, {"given": {1, 2}})["out"]
    assert [given for given, _ in out] == [{1, 2}] * 3
    assert os.getpid() not in [pid for _, pid in out]


def test_routers_handlers_and_chosen_nodes_stay_on_the_driver(on_ray):
    seen, lock = [], threading.Lock()

    def note(what, result=None):
        with lock:
            seen.append(what)
        return result

    def handler(state, error: NodeError):
        return note(type(error.error), Command(goto="near"))

    builder = StateGraph(State)
    builder.add_node("far", lambda state: None)
    builder.add_node("failing", lambda state: 1 / 0, error_handler=handler)
    builder.add_node("near", lambda state: note("near"), metadata={"ray": False})
    builder.add_edge(START, "far")
    builder.add_conditional_edges("far", lambda state: note("router", "failing"))
    invoke(on_ray(builder), {"given": 1})
    assert seen == ["router", ZeroDivisionError, "near"]


def test_a_node_gets_the_resources_that_it_asks_for(on_ray):
    def held(state):
        import ray

        return {"out": [ray.get_runtime_context().get_assigned_resources()]}

    builder = side_by_side(("a", held))
    builder.add_node("b", held, metadata={"ray": {"num_cpus": 2, "resources": {"press": 1}}})
    app = on_ray(builder.add_edge("a", "b"), executor=eventpregel.RayExecutor(num_cpus=0.5))
    assert invoke(app, {"given": 1})["out"] == [{"CPU": 0.5}, {"CPU": 2, "press": 1}]


def test_only_a_worker_that_used_a_gpu_exits_and_so_frees_its_memory(on_ray):
    def where(state):
        return {"out": [os.getpid()]}

    def is_gone(pid):
        try:
            os.kill(pid, 0)
        except ProcessLookupError:
            return True
        return False

    builder = side_by_side(("before", where))
    builder.add_node("gpu", where, metadata={"ray": {"num_gpus": 0.5}}).add_edge("before", "gpu")
    builder.add_node("after", where).add_edge("gpu", "after")
    _, gpu, after = invoke(on_ray(builder), {"given": 1})["out"]
    eventually(lambda: is_gone(gpu))
    assert not is_gone(after)


def test_a_node_sees_what_it_would_see_on_the_driver(on_ray, log):
    @dataclass
    class Typed:
        left: RemainingSteps
        given: int = 0
        seen: tuple = ()

    def look(state, config, runtime):
        assert get_config() is config
        assert get_runtime() is runtime
        info, own = runtime.execution_info, config["configurable"]
        assert own["checkpoint_ns"] == info.checkpoint_ns == f"look:{info.task_id}"
        about = {k: v for k, v in config["metadata"].items() if k != "langgraph_checkpoint_ns"}
        shape = type(state).__name__, state.given, state.left
        return {"seen": (shape, about, own["user"], runtime.context, info.checkpoint_id)}

    builder = side_by_side(look, state=Typed, metadata={"team": "a"})
    config = {"configurable": {"thread_id": "t", "user": "u"}, "metadata": {"actor": "ops"}}
    far, near = (
        app.invoke({"given": 7}, config, context={"key": 1})["seen"]
        for app in (on_ray(builder), builder.compile(checkpointer=eventpregel.EventLog()))
    )
    assert far == near


@either_way
def test_a_fan_out_wider_than_the_cluster_ends(on_ray, run):
    double = eventpregel.effect(lambda number: 2 * number, name="double")
    app = on_ray(fan_out(lambda state: {"out": [double(state["given"])]}, 20))
    assert run(app, {"given": None})["out"] == list(range(0, 40, 2))


@dataclass
class Counted:
    text: str
    pickled = 0

    def __reduce__(self):
        Counted.pickled += 1
        return Counted, (self.text,)


def test_state_is_shipped_once_until_it_changes(on_ray, monkeypatch):
    import ray

    sizes, put = [], ray.put
    monkeypatch.setattr(ray, "put", lambda data: sizes.append(len(data)) or put(data))
    monkeypatch.setattr(Counted, "pickled", 0)

    def first_letter(state):
        return {"out": [state["given"].text[0]]}

    readers = [(f"reader{number}", first_letter) for number in range(6)]
    builder = side_by_side(*readers)
    builder.add_node("edit", lambda state: {"given": Counted("b" * 200_000)})
    builder.add_node("last", first_letter).add_edge("reader0", "edit").add_edge("edit", "last")
    assert invoke(on_ray(builder), {"given": Counted("a" * 200_000)})["out"] == [*"aaaaaab"]
    assert (Counted.pickled, sum(size > 200_000 for size in sizes)) == (2, 2)


def test_a_class_that_comes_back_is_left_as_it_was(on_ray):
    @dataclass
    class Point:
        x: int

        def moved(self):
            return Point(self.x + 1)

    method = Point.moved
    app = on_ray(side_by_side(("move", lambda state: {"given": state["given"].moved()})))
    assert invoke(app, {"given": Point(1)})["given"] == Point(2)
    assert Point.moved is method


def test_changes_in_place_reach_no_other_task(on_ray):
    numpy = pytest.importorskip("numpy")

    def meddle(state):
        items, array = state["given"]
        items.append("mine")
        array += 1
        return {"out": [(len(items), int(array.sum()))]}

    app = on_ray(side_by_side(*[(f"n{number}", meddle) for number in range(5)]))
    result = invoke(app, {"given": [[], numpy.zeros(1000)]})
    assert result["out"] == [(1, 1000)] * 5
    assert (result["given"][0], result["given"][1].sum()) == ([], 0)


def test_custom_chunks_arrive_in_order_while_the_node_runs(on_ray, marks):
    def talk(state, writer):
        for number in range(5):
            writer(number)
        marks.wait_for("heard")
        get_stream_writer()("bye")

    chunks = []
    for chunk in on_ray(side_by_side(talk)).stream({"given": 1}, CONFIG, stream_mode="custom"):
        chunks.append(chunk)
        marks.add("heard")
    assert chunks == [0, 1, 2, 3, 4, "bye"]


def test_the_store_is_the_drivers(on_ray, log):
    async def remember(state, store):
        assert isinstance(store, BaseStore)
        store.put(("notes",), "new", {"n": (await store.aget(("notes",), "old")).value["n"] + 1})

    store = InMemoryStore()
    store.put(("notes",), "old", {"n": 1})
    invoke(on_ray(side_by_side(remember), store=store), {"given": 1})
    assert store.get(("notes",), "new").value == {"n": 2}
    assert [event.name for event in events(log, "effect_finished")] == ["store.get", "store.put"]


class Declined(ConnectionError):
    """Pickle cannot rebuild this one."""

    def __init__(self, code, *, reason):
        super().__init__(f"{code}: {reason}")
        self.code, self.lock = code, threading.Lock()


def test_an_error_keeps_its_type_fields_cause_and_traceback(on_ray):
    def pay(state):
        try:
            return {}["card"]
        except KeyError as error:
            raise Declined(402, reason="no card") from error

    with pytest.raises(Declined, match="402: no card") as caught:
        invoke(on_ray(side_by_side(pay)), {"given": 1})
    error = caught.value
    assert (type(error), error.code, type(error.__cause__)) == (Declined, 402, KeyError)
    assert 'return {}["card"]' in "".join(traceback.format_exception(error))


def test_a_node_that_cannot_be_shipped_is_named_on_compiling(on_ray):
    lock = threading.Lock()
    guarded = side_by_side(("guarded", lambda state: lock.locked()))
    for builder in (guarded, side_by_side(("outer", guarded.compile()))):
        with pytest.raises(TypeError, match=r"Node 'guarded' cannot run on Ray.*'ray': False"):
            on_ray(builder)


class WithHandle(TypedDict):
    handle: Annotated[object, UntrackedValue]


@pytest.mark.parametrize(
    ("node", "given", "context", "what"),
    [
        (lambda state: None, threading.Lock(), None, "the state key 'handle'"),
        (lambda state: None, 1, threading.Lock(), "the run's context or config"),
        (lambda state: {"handle": threading.Lock()}, 1, None, "its result"),
    ],
)
def test_a_value_that_cannot_be_shipped_is_named(on_ray, node, given, context, what):
    app = on_ray(side_by_side(("work", node), state=WithHandle))
    with pytest.raises(TypeError, match=f"Node 'work' cannot run on Ray: {what} cannot be shipped"):
        invoke(app, {"handle": given}, context=context)


def test_a_node_whose_module_the_workers_lack_is_named(on_ray, monkeypatch):
    module = types.ModuleType("only_on_the_driver")
    exec("def lonely(state): pass", vars(module))
    monkeypatch.setitem(sys.modules, module.__name__, module)
    with pytest.raises(TypeError, match=r"Node 'lonely' .*No module named 'only_on_the_driver'"):
        invoke(on_ray(side_by_side(module.lonely)), {"given": 1})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_gpu": 1}, "Node 'n' cannot ask Ray for 'num_gpu'. Did you mean 'num_gpus'"),
        ({"num_cpus": -1}, "Ray refuses the options of node 'n'"),
        ("gpu", "metadata of node 'n' is a dict"),
    ],
)
def test_bad_options_are_refused_on_compiling(on_ray, options, message):
    with pytest.raises(ValueError, match=message):
        on_ray(side_by_side(("n", lambda state: None), metadata={"ray": options}))


@pytest.mark.parametrize("given", [{"num_cpus": "1"}, {"num_cpus": -1}, {"max_restarts": 1.5}])
def test_bad_arguments_are_refused(cluster, given):
    with pytest.raises(ValueError, match=f"{next(iter(given))} must be"):
        eventpregel.RayExecutor(**given)


def test_without_a_cluster_none_is_started(on_ray, monkeypatch):
    monkeypatch.setattr("ray.is_initialized", lambda: False)
    with pytest.raises(RuntimeError, match=r"Call ray\.init\(\)"):
        invoke(on_ray(side_by_side(("n", lambda state: None))), {"given": 1})


def test_without_ray_the_error_names_the_extra():
    code = "import sys; sys.modules['ray'] = None; from eventpregel import RayExecutor"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert 'RayExecutor needs Ray. Run: pip install "eventpregel[ray]"' in done.stderr
