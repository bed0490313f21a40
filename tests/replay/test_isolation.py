"""An experiment reaches nothing outside an effect. Every server here is the test's own."""

import asyncio
import http.client
import http.server
import importlib
import multiprocessing
import os
import platform
import socket
import subprocess
import sys
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import httpx
import pytest

from eventpregel import START, Command, EventLog, LiveCallError, LogStore, StateGraph, effect
from tests.faults.support import AT_ONCE, PATIENCE, State, T, chain, on

HOST = "127.0.0.1"


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.server.hits.append(self.path)
        self.send_response(204)
        self.end_headers()

    def log_message(self, *args):
        pass


@pytest.fixture
def server():
    with http.server.ThreadingHTTPServer((HOST, 0), Handler) as server:
        server.hits, server.url = [], f"http://{HOST}:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(params=["replay", "fork"])
def refusal(request):
    """Runs `action` in a node of an experiment. Returns why it was refused, or None."""

    def run(action, config=None, **options):
        def node(state):
            if is_experiment:
                action()

        async def awaiting(state):
            if is_experiment:
                await action()

        is_async, is_experiment = asyncio.iscoroutinefunction(action), False
        app = chain(awaiting if is_async else node, retry_policy=AT_ONCE).compile(log := EventLog())
        asyncio.run(app.ainvoke({}, T))
        is_experiment = True
        if request.param == "replay":
            report = app.replay(log, config=config, **options)
            assert report.ok or report.divergence.what == "effect", report
            return report.divergence and report.divergence.summary
        config = on(log.fork("t", into="fork"), **(config or {}))
        try:
            if is_async:
                asyncio.run(app.ainvoke({}, config, **options))
            else:
                app.invoke({}, config, **options)
        except LiveCallError as error:
            return str(error)
        return None

    return run


def by_httpx(host, port):
    httpx.get(f"http://{host}:{port}", trust_env=False)


def by_urllib(host, port):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    opener.open(f"http://{host}:{port}").close()


def by_socket(host, port):
    with socket.create_connection((host, port)) as connection:
        connection.sendall(b"GET / HTTP/1.1\r\n\r\n")
        connection.recv(100)


def by_async_httpx(host, port):
    async def get():
        async with httpx.AsyncClient(trust_env=False) as client:
            await client.get(f"http://{host}:{port}")

    asyncio.run(get())


def by_asyncio(host, port):
    async def get():
        reader, writer = await asyncio.open_connection(host, port)
        with closing(writer):
            writer.write(b"GET / HTTP/1.1\r\n\r\n")
            await reader.readline()

    asyncio.run(get())


def by_pool(host, port):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(by_socket, host, port)


def by_thread(host, port):
    thread = threading.Thread(target=by_socket, args=(host, port))
    thread.start()
    thread.join(PATIENCE)


every_client = pytest.mark.parametrize(
    "get", [by_httpx, by_urllib, by_socket, by_async_httpx, by_asyncio, by_pool, by_thread]
)


@every_client
def test_a_request_is_refused_with_its_line_and_the_cure(refusal, server, get):
    said = refusal(lambda: get(HOST, server.server_port))
    assert f"{HOST}:{server.server_port} at {__file__}:" in said
    assert f"@effect, or if it is harmless, pass allow_hosts=['{HOST}']" in said
    assert server.hits == []


@every_client
@pytest.mark.parametrize("host", [HOST, "localhost"])
def test_a_listed_host_is_reached(refusal, server, get, host):
    port = server.server_port
    assert refusal(lambda: get(host, port), allow_hosts=[host]) is None
    assert refusal(lambda: get(host, port), allow_hosts=f"{host}:{port}") is None
    assert refusal(lambda: get(host, port), allow_hosts=[f"{host}:{port + 1}"]) is not None
    assert len(server.hits) == 2


def test_a_url_is_not_a_host():
    with pytest.raises(ValueError, match="allow_hosts takes hosts"):
        chain(lambda state: None).compile().invoke({}, allow_hosts=[f"http://{HOST}"])


@pytest.mark.parametrize("library", ["httpx", "httpx2", "requests", "http.client", "socket"])
def test_a_kept_alive_connection_is_refused_and_still_works_afterwards(refusal, server, library):
    module = pytest.importorskip(library)
    if library == "socket":
        client = socket.create_connection((HOST, server.server_port))
    elif library == "http.client":
        client = http.client.HTTPConnection(HOST, server.server_port)
    elif library == "requests":
        client = module.Session()
        client.trust_env = False
    else:
        client = module.Client(trust_env=False)

    def get():
        if library == "socket":
            client.sendall(b"GET / HTTP/1.1\r\n\r\n")
            client.recv(1000)
        elif library == "http.client":
            client.request("GET", "/")
            client.getresponse().read()
        else:
            client.get(server.url)

    with closing(client):
        get()
        assert HOST in refusal(get)
        get()
    assert len(server.hits) == 2


def test_a_datagram_is_refused(refusal):
    with socket.socket(type=socket.SOCK_DGRAM) as inbox, socket.socket(type=inbox.type) as outbox:
        inbox.bind((HOST, 0))
        assert "sends to" in refusal(lambda: outbox.sendto(b"experiment", inbox.getsockname()))
        outbox.sendto(b"real", inbox.getsockname())
        assert inbox.recv(100) == b"real"


@pytest.mark.parametrize("how", ["subprocess", "system", "asyncio", "multiprocessing"])
def test_a_process_is_refused(refusal, tmp_path, how):
    mark = tmp_path / "mark"
    command = f'echo > "{mark}"'

    async def by_asyncio():
        await (await asyncio.create_subprocess_shell(command)).wait()

    start = {
        "subprocess": lambda: subprocess.run(command, shell=True),
        "system": lambda: os.system(command),
        "asyncio": by_asyncio,
        "multiprocessing": lambda: multiprocessing.get_context("spawn").Process().start(),
    }
    assert f"starts a process at {__file__}:" in refusal(start[how])
    assert not mark.exists()


def test_catching_the_refusal_does_not_hide_it(refusal, server):
    def stubborn():
        with suppress(BaseException):
            by_httpx(HOST, server.server_port)

    assert HOST in refusal(stubborn)


@pytest.mark.parametrize("how", ["run", "edit", "fork", "delete", "recover", "store"])
def test_another_log_is_left_alone(refusal, how):
    other = EventLog()
    app, store = chain(lambda state: {"out": 1}).compile(other), LogStore(other)
    app.invoke({}, on("other"))
    before = list(other.events("other"))
    change = {
        "run": lambda: app.invoke({}, on("other")),
        "edit": lambda: app.update_state(on("other"), {"out": 2}),
        "fork": lambda: other.fork("other", into="new"),
        "delete": lambda: other.delete_thread("other"),
        "recover": lambda: app.recover(),
        "store": lambda: store.put(("a",), "b", {}),
    }
    assert f"at {__file__}:" in refusal(change[how])
    assert refusal(lambda: app.get_state(on("other"))) is None
    assert (other.threads(), list(other.events("other"))) == (["other"], before)
    assert store.search(()) == []


@pytest.mark.parametrize("checkpointer", [None, False])
def test_a_subgraph_is_held_to_the_same(server, checkpointer):
    inner = chain(lambda state: by_httpx(HOST, server.server_port)).compile(checkpointer)

    def node(state):
        with suppress(Exception):
            inner.invoke({})

    app = chain(node).compile(log := EventLog())
    app.invoke({}, T)
    assert HOST in str(app.replay(log, "t"))
    with pytest.raises(LiveCallError, match=HOST):
        app.invoke({}, on(log.fork("t", into="fork")))
    assert len(server.hits) == 1
    assert app.replay(log, "t", allow_hosts=[HOST]).ok


def test_a_router_is_held_to_the_same(server):
    builder = StateGraph(State).add_node("node", lambda state: None).add_edge(START, "node")
    builder.add_conditional_edges("node", lambda state: by_httpx(HOST, server.server_port) or [])
    app = builder.compile(log := EventLog())
    app.invoke({}, T)
    assert HOST in str(app.replay(log, "t", stub=["node"]))
    with pytest.raises(LiveCallError, match=HOST):
        app.update_state(on(log.fork("t", into="fork")), {"out": 1}, as_node="node")
    assert len(server.hits) == 1


def test_real_runs_and_live_forks_are_not_refused(refusal, server):
    assert refusal(lambda: None) is None
    app = chain(lambda state: by_httpx(HOST, server.server_port)).compile(log := EventLog())
    app.invoke({}, T)
    app.invoke({}, on(log.fork("t", into="fork", live=True)))
    assert len(server.hits) == 2


def test_a_call_that_a_fork_makes_may_connect(server):
    @effect
    def fetch():
        by_pool(HOST, server.server_port)

    app = chain(lambda state: state.get("value") and fetch()).compile(log := EventLog())
    app.invoke({}, T)
    fork = on(log.fork("t", into="fork"))
    if "__interrupt__" in app.invoke({"value": True}, fork):
        app.invoke(Command(resume="call"), fork)
    assert len(server.hits) == 1


def test_an_import_and_its_threads_are_exempt(refusal, server, tmp_path, monkeypatch):
    (tmp_path / "eager.py").write_text(
        f"from {__name__} import by_socket, by_thread\n"
        f"by_socket({HOST!r}, {server.server_port})\n"
        f"by_thread({HOST!r}, {server.server_port})\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert refusal(lambda: importlib.import_module("eager")) is None
    del sys.modules["eager"]
    assert len(server.hits) == 2


@pytest.mark.parametrize("is_async", [False, True])
def test_an_experiment_that_runs_during_an_import_is_not(
    refusal, server, tmp_path, monkeypatch, is_async
):
    async def awaited():
        await asyncio.create_task(asyncio.open_connection(HOST, server.server_port))

    action = awaited if is_async else lambda: by_socket(HOST, server.server_port)
    monkeypatch.setattr(sys, "experiment", lambda: refusal(action), raising=False)
    (tmp_path / "script.py").write_text("import sys\nsaid = sys.experiment()\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert HOST in importlib.import_module("script").said
    del sys.modules["script"]


def test_platform_and_a_loop_s_own_sockets_are_exempt(refusal):
    async def harmless():
        platform.architecture()  # runs `file`
        await asyncio.to_thread(asyncio.run, asyncio.sleep(0))
        asyncio.get_running_loop().call_soon_threadsafe(int)

    assert refusal(harmless) is None


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("handler_is_async", [False, True])
def test_a_tracer_is_exempt(refusal, server, is_async, handler_is_async):
    callbacks = pytest.importorskip("langchain_core.callbacks")
    step = pytest.importorskip("langchain_core.runnables").RunnableLambda(lambda x: x, name="step")

    class Tracer(callbacks.BaseCallbackHandler):
        def on_chain_start(self, *args, name=None, **kwargs):
            if name in ("step", "node", "awaiting"):
                by_httpx(HOST, server.server_port)

    class AsyncTracer(callbacks.AsyncCallbackHandler):
        async def on_chain_start(self, *args, **kwargs):
            Tracer().on_chain_start(**kwargs)

    async def awaited():
        await step.ainvoke(1)

    config = {"callbacks": [AsyncTracer() if handler_is_async else Tracer()]}
    assert refusal(awaited if is_async else lambda: step.invoke(1), config) is None
    assert len(server.hits) == 2
