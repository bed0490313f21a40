"""Retries, timeouts and error handlers."""

import asyncio
import time
import urllib.error

import pytest

from eventpregel import Command, NodeError, NodeTimeoutError, RetryPolicy, TimeoutPolicy
from eventpregel.runtime.policies import is_transient, retry_delay
from tests.engine.support import AT_ONCE, THREAD, ask, events, failing, graph, on, questions


def retried(node, policy=AT_ONCE, **options):
    return graph("START a z", a=node, options={"a": {"retry_policy": policy, **options}})


def test_an_error_reaches_the_caller_with_its_node_and_stays_in_the_state(run, log):
    app = graph("START a b", b=failing("b")).compile(log)
    with pytest.raises(KeyError) as caught:
        run.invoke(app, {})
    assert caught.value.__notes__ == ["In node 'b', at step 2."]
    state = run.state(app)
    assert (state.next, repr(state.tasks[0].error)) == (("b",), "KeyError('b')")
    assert run.invoke(app, None) == {"trail": ["a", "b"]}


def test_going_on_after_a_failure_skips_the_finished_siblings(run, log):
    app = graph("START a", "START b", b=failing("b")).compile(log)
    with pytest.raises(KeyError):
        run.invoke(app, {}, on("t", max_concurrency=1))
    assert run.invoke(app, None) == {"trail": ["a", "b"]}
    assert [event.node for event in events(log, "task_wrote")].count("a") == 1


def test_max_attempts_counts_the_first(run, any_log):
    app = retried(failing("a", 2, ConnectionError)).compile(any_log)
    assert run.invoke(app, {}) == {"trail": ["a", "z"]}
    with pytest.raises(ConnectionError):
        run.invoke(retried(failing("a", 3, ConnectionError)).compile(any_log), {})


@pytest.mark.parametrize("bug", [KeyError, TypeError, ValueError, FileNotFoundError])
def test_by_default_a_likely_bug_is_not_retried(run, bug):
    with pytest.raises(bug):
        run.invoke(retried(failing("a", 1, bug)).compile(), {})


@pytest.mark.parametrize("rule", [LookupError, [OSError, KeyError], lambda e: e.args == ("a",)])
def test_retry_on_takes_a_class_a_list_or_a_predicate(run, rule):
    policy = AT_ONCE._replace(retry_on=rule)
    assert run.invoke(retried(failing("a"), policy).compile(), {}) == {"trail": ["a", "z"]}
    with pytest.raises(ValueError, match="other"):
        run.invoke(retried(failing("other", 1, ValueError), policy).compile(), {})


def test_the_first_policy_that_covers_an_error_decides(run):
    policies = [
        RetryPolicy(retry_on=KeyError, max_attempts=1),
        AT_ONCE._replace(retry_on=Exception),
    ]
    assert run.invoke(retried(failing("a", 1, OSError), policies).compile(), {})["trail"][0] == "a"
    with pytest.raises(KeyError):
        run.invoke(retried(failing("a"), policies).compile(), {})


def test_delays_grow_to_their_cap():
    policy = RetryPolicy(1, 3, max_interval=10, max_attempts=5, jitter=False)
    delays = [retry_delay([policy], ConnectionError(), attempt) for attempt in range(1, 6)]
    assert delays == [1, 3, 9, 10, None]


@pytest.mark.parametrize(
    ("first", "attempt", "low", "high"), [(2, 1, 2, 3), (2, 9, 9, 10), (9.5, 1, 9.5, 10)]
)
def test_jitter_spreads_the_delays_and_keeps_under_the_cap(first, attempt, low, high):
    policy = RetryPolicy(first, max_interval=10, max_attempts=99)
    delays = {retry_delay([policy], ConnectionError(), attempt) for _ in range(100)}
    assert len(delays) > 50
    assert low <= min(delays) <= max(delays) <= high


def test_a_replaced_sleep_is_called_once_in_place_of_each_wait(run, monkeypatch):
    naps = []

    async def nap(seconds):
        naps.append(seconds)

    policy = RetryPolicy(1000, max_interval=5000, jitter=False)
    app = retried(failing("a", 2, ConnectionError), policy).compile()
    monkeypatch.setattr(time, "sleep", naps.append)
    monkeypatch.setattr(asyncio, "sleep", nap)
    assert run.invoke(app, {}) == {"trail": ["a", "z"]}
    assert naps == [1000, 2000]


def test_a_wait_ends_though_the_clock_is_frozen(monkeypatch):
    app = retried(failing("a", 1, ConnectionError), RetryPolicy(0.001)).compile()
    monkeypatch.setattr(time, "monotonic", lambda: 0.0)
    assert app.invoke({}) == {"trail": ["a", "z"]}


def refusal(package, status):
    """The error that a client raises for a status."""
    if package == "urllib":
        return urllib.error.HTTPError("/", status, "no", {}, None)
    client, httpx = pytest.importorskip(package), pytest.importorskip("httpx")
    if package == "requests":
        response = client.Response()
        response.status_code = status
        return client.HTTPError(response=response)
    response = httpx.Response(status, request=httpx.Request("GET", "/"))
    if package == "httpx":
        return httpx.HTTPStatusError("no", request=response.request, response=response)
    return client.APIStatusError("no", response=response, body=None)


@pytest.mark.parametrize("package", ["urllib", "httpx", "requests", "openai", "anthropic"])
def test_by_default_an_http_error_is_judged_by_its_status(package):
    statuses = [301, 400, 401, 404, 408, 422, 429, 500, 503, 529]
    covered = [status for status in statuses if is_transient(refusal(package, status))]
    assert covered == [408, 429, 500, 503, 529]


def test_by_default_a_stream_that_breaks_after_a_200_is_retried():
    assert is_transient(refusal("anthropic", 200))


def test_by_default_a_clients_lost_connection_is_retried_and_a_bad_address_is_not():
    errors = pytest.importorskip("requests").exceptions
    lost = [errors.ConnectionError(), errors.ReadTimeout(), errors.ChunkedEncodingError()]
    assert all(map(is_transient, [*lost, urllib.error.URLError(ConnectionRefusedError())]))
    assert not any(map(is_transient, [errors.MissingSchema(), urllib.error.URLError("no host")]))


def test_a_node_knows_its_attempt(run):
    def node(state, runtime):
        if (attempt := runtime.execution_info.node_attempt) < 3:
            raise ConnectionError
        return {"count": attempt}

    assert run.invoke(retried(node).compile(), {})["count"] == 3


def test_a_handler_takes_over_after_the_retries_and_routes_in_place_of_the_edges(run, log):
    def apologise(state, error: NodeError):
        return Command(update={"trail": [f"{error.node}: {error.error!r}"]}, goto="undo")

    builder = retried(failing("a", 9, ConnectionError), error_handler=apologise)
    app = builder.add_node("undo", lambda state: {"trail": ["undo"]}).compile(log)
    assert run.invoke(app, {}) == {"trail": ["a: ConnectionError('a')", "undo"]}
    assert [event.then for event in events(log, "task_failed")] == ["retry", "retry", "handler"]


def test_a_handler_can_ask_and_its_node_does_not_run_again(run, log):
    app = retried(failing("a"), error_handler=ask("what now?")).compile(log)
    assert questions(run.invoke(app, {})) == ["what now?"]
    assert run.invoke(app, Command(resume="skip")) == {"trail": ["skip"]}


def test_a_handlers_own_error_fails_the_run(run):
    builder = retried(failing("a"), error_handler=failing("handler", 1, ValueError))
    with pytest.raises(ValueError, match="handler"):
        run.invoke(builder.compile(), {})


def test_node_defaults_give_way_to_a_nodes_own_policy(run):
    nodes = {name: failing(name, 1, ConnectionError) for name in "ab"}
    once = {"retry_policy": RetryPolicy(max_attempts=1)}
    builder = graph("START a b", options={"b": once}, **nodes)
    with pytest.raises(ConnectionError, match=r"^b"):
        run.invoke(builder.set_node_defaults(retry_policy=AT_ONCE).compile(), {})


async def hang(state):
    await asyncio.Event().wait()


@pytest.mark.parametrize(
    ("timeout", "kind"), [(0.01, "run"), (TimeoutPolicy(idle_timeout=0.01), "idle")]
)
def test_a_timeout_stops_each_attempt_of_an_async_node(log, timeout, kind):
    app = retried(hang, timeout=timeout).compile(log)
    with pytest.raises(NodeTimeoutError, match=f"Node 'a' hit its {kind} timeout.*Raise its"):
        asyncio.run(app.ainvoke({}, THREAD))
    assert [event.attempt for event in events(log, "task_failed")] == [1, 2, 3]


def test_heartbeats_put_off_the_idle_timeout_but_not_the_run_timeout():
    async def busy(state, runtime):
        while True:
            runtime.heartbeat()
            await asyncio.sleep(0)

    timeout = TimeoutPolicy(run_timeout=0.6, idle_timeout=0.5)
    with pytest.raises(NodeTimeoutError) as caught:
        asyncio.run(retried(busy, None, timeout=timeout).compile().ainvoke({}))
    assert caught.value.kind == "run"


def test_a_step_timeout_names_the_nodes_that_it_waited_for(log):
    app = graph("START hang", hang=hang).compile(log, step_timeout=0.01)
    with pytest.raises(TimeoutError, match=r"waiting for \['hang'\]\. Raise the graph's step_t"):
        asyncio.run(app.ainvoke({}, THREAD))
    assert graph("START hang").compile(log).invoke(None, THREAD) == {"trail": ["hang"]}


def test_a_failure_cancels_its_async_siblings():
    cancelled = []

    async def main():
        waiting = asyncio.Event()

        async def wait(state):
            try:
                waiting.set()
                await hang(state)
            except asyncio.CancelledError:
                cancelled.append("wait")
                raise

        async def fail(state):
            await waiting.wait()
            raise KeyError

        await graph("START wait", "START fail", wait=wait, fail=fail).compile().ainvoke({})

    with pytest.raises(KeyError):
        asyncio.run(main())
    assert cancelled == ["wait"]


def test_a_retry_policy_sees_the_errors_own_context_while_the_caller_handles_another():
    def node(state):
        try:
            raise KeyError
        except KeyError:
            raise ValueError("mine") from None

    seen = []
    policy = RetryPolicy(retry_on=lambda error: seen.append(type(error.__context__)))
    try:
        raise OSError
    except OSError:
        with pytest.raises(ValueError, match="mine"):
            retried(node, policy).compile().invoke({})
    assert seen == [KeyError]
