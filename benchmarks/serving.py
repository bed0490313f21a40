"""The server, on loopback: how fast it is, and whether runs survive kills and disconnects.

python -m benchmarks.serving speed [--langgraph PATH/bin/langgraph]
python -m benchmarks.serving endurance [--db postgresql://... --servers 2]

LangGraph's development server needs an environment of its own, with `langgraph-cli[inmem]`. It is
started with no keys, and with its analytics, version check, tracing and browser turned off.
Needs Linux, for the servers' CPU time.
"""

import argparse
import asyncio
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import uuid
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import aclosing, suppress
from pathlib import Path
from random import Random
from typing import Any

import httpx

from eventpregel import EventLog

SERVED = Path(__file__).resolve().with_name("served")
STEPS = ("check", "pay", "ship")
QUIET = {
    "LANGGRAPH_CLI_NO_ANALYTICS": "1",
    "LANGGRAPH_NO_VERSION_CHECK": "true",
    "LANGSMITH_TRACING": "false",
    "LOG_LEVEL": "ERROR",
}


class Server:
    def __init__(self, command: list[Any], folder: Path, **environment: str) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self.url, self._folder = f"http://127.0.0.1:{port}", folder
        self._command = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
        self._environment = {"HOME": str(folder), **QUIET, **environment}

    async def start(self) -> None:
        self.process = subprocess.Popen(
            self._command, cwd=self._folder, env=self._environment, stdout=subprocess.DEVNULL
        )
        async with connection() as http:
            for _ in range(600):
                with suppress(httpx.TransportError):
                    await http.get(f"{self.url}/ok")
                    return
                await asyncio.sleep(0.2)
        raise RuntimeError("The server did not start.")

    async def stop(self, *, kill: bool = True) -> None:
        self.process.kill() if kill else self.process.terminate()
        await asyncio.to_thread(self.process.wait)

    def cpu(self) -> float:
        fields = Path(f"/proc/{self.process.pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def ours(graphs: Any, db: Any, folder: Path) -> Server:
    command = [sys.executable, "-m", "eventpregel", "serve", graphs, db]
    return Server(command, folder, PYTHONPATH=str(SERVED.parents[1]), LEDGER=str(folder / "ledger"))


def connection() -> httpx.AsyncClient:
    return httpx.AsyncClient(timeout=120, trust_env=False, verify=False)  # It is plain HTTP.


async def events(
    http: httpx.AsyncClient, *request: str, **how: Any
) -> AsyncIterator[dict[str, str]]:
    async with http.stream(*request, **how) as reply:
        reply.raise_for_status()
        fields: dict[str, str] = {}
        async for line in reply.aiter_lines():
            if line:
                name, _, fields[name] = line.partition(": ")
            elif "event" in fields:
                yield fields
                fields = {}


async def chat(http: httpx.AsyncClient, url: str) -> float:
    """One turn on a new thread, to its end. Returns the seconds to its first token."""
    body = {"assistant_id": "agent", "input": {"messages": ["hi"]}, "if_not_exists": "create"}
    body["stream_mode"] = ["messages-tuple", "values"]
    path, began = f"{url}/threads/{uuid.uuid4()}/runs/stream", time.perf_counter()
    stream = events(http, "POST", path, json=body)
    tokens = [time.perf_counter() async for each in stream if each["event"] == "messages"]
    assert len(tokens) >= 39, f"It gave {len(tokens)} tokens."
    return tokens[0] - began


async def measure(name: str, server: Server, clients: int, turns: int) -> str:
    async def client(count: int) -> list[float]:
        async with connection() as http:
            return [await chat(http, server.url) for _ in range(count)]

    await server.start()
    try:
        first_token = statistics.median((await client(23))[3:])
        began, cpu = time.perf_counter(), server.cpu()
        await asyncio.gather(*(client(turns) for _ in range(clients)))
        rate, cost = clients * turns / (time.perf_counter() - began), server.cpu() - cpu
    finally:
        await server.stop()
    each = cost / clients / turns * 1000
    return f"| {name} | {first_token * 1000:.0f} ms | {rate:.0f} | {each:.0f} ms |"


async def speed(given: argparse.Namespace, folder: Path) -> None:
    project = folder / "langgraph.json"
    (folder / "chat.py").write_text((SERVED / "chat.py").read_text())
    project.write_text(json.dumps({"graphs": {"agent": "./chat.py:graph"}, "dependencies": ["."]}))
    servers = {"eventpregel": ours(project, given.db or folder / "log.db", folder)}
    clients = given.clients or 50
    if given.langgraph:
        flags = ["--no-browser", "--no-reload", "--allow-blocking", "--n-jobs-per-worker", clients]
        servers["langgraph dev"] = Server([given.langgraph, "dev", *flags], folder)
    rows = [await measure(*each, clients, given.turns or 6) for each in servers.items()]
    print("| server | first token | runs a second | its CPU time for a run |", *rows, sep="\n")


async def order(http: Any, urls: list[str], name: str, rng: Random, tally: Counter[str]) -> None:
    """Follow one run to its end, through whatever happens. It must see each step once."""
    path, seen, run, last = f"/threads/{name.partition('/')[0]}/runs", [], None, ""
    body = {"assistant_id": "agent", "input": {"order": name}, "stream_mode": "updates"}
    body["if_not_exists"] = "create"
    for _ in range(2000):
        url = rng.choice(urls) + path
        if run is None:
            stream = events(
                http, "POST", f"{url}/stream", json=body, headers={"Idempotency-Key": name}
            )
        else:
            stream = events(http, "GET", f"{url}/{run}/stream", headers={"Last-Event-ID": last})
        try:
            async with aclosing(stream):
                async for event in stream:
                    data, last = json.loads(event["data"]), event["id"]
                    run = run or data["run_id"]
                    seen += data if event["event"] == "updates" else ()
                    if rng.random() < 0.2:
                        tally["hang-ups by clients"] += 1
                        break
                else:
                    status = (await http.get(f"{url}/{run}")).raise_for_status().json()["status"]
                    if status not in ("pending", "running"):
                        tally["streams with a step lost or repeated"] += tuple(seen) != STEPS
                        return
        except (httpx.TransportError, httpx.HTTPStatusError):
            await asyncio.sleep(rng.uniform(0.5, 1.5))
    raise RuntimeError(f"Order {name} did not end.")


async def endurance(given: argparse.Namespace, folder: Path) -> None:
    db, tally, rng = given.db or folder / "log.db", Counter[str](), Random(0)
    servers = [ours(f"{SERVED}/orders.py:graph", db, folder) for _ in range(given.servers)]
    threads = [uuid.uuid4().hex for _ in range(given.clients or 200)]
    orders = {thread: [f"{thread}/{n}" for n in range(given.turns or 2)] for thread in threads}
    total, ledger = sum(map(len, orders.values())), folder / "ledger"
    ledger.touch()

    async def client(thread: str) -> None:
        async with connection() as http:
            for name in orders[thread]:
                await order(http, [each.url for each in servers], name, rng, tally)

    async def disturb() -> None:
        for sixth in range(1, 6):
            while ledger.read_text().count("\n") < total * sixth / 6:
                await asyncio.sleep(0.1)
            tally["SIGTERMs" if sixth == 3 else "SIGKILLs"] += 1
            await (server := servers[sixth % len(servers)]).stop(kill=sixth != 3)
            await server.start()

    try:
        await asyncio.gather(*(server.start() for server in servers))
        async with asyncio.timeout(900):
            await asyncio.gather(disturb(), *map(client, threads))
    finally:
        await asyncio.gather(*(server.stop() for server in servers))
    with EventLog(db, readonly=True) as log:
        for thread, names in orders.items():
            trail, starts = log.state(thread)["trail"], log.events(thread)
            tally["runs lost"] += sum(f"ship {name}" not in trail for name in names)
            tally["steps made twice"] += len(trail) - len(set(trail))
            tally["runs taken up again"] += sum(
                getattr(e, "mode", "") == "continue" for e in starts
            )
    payments = ledger.read_text().splitlines()
    tally["payments repeated under the same key"] = len(payments) - len(set(payments))
    tally["payments repeated under another key"] = len(set(payments)) - total
    print(
        f"{len(threads)} clients, {total} runs",
        *(f"{n} {what}" for what, n in tally.items()),
        sep="\n",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("which", choices=["speed", "endurance"])
    parser.add_argument("--clients", type=int)
    parser.add_argument("--turns", type=int, help="runs for each client")
    parser.add_argument("--servers", type=int, default=1)
    parser.add_argument("--db", help="by default, a new SQLite file")
    parser.add_argument("--langgraph", help="the `langgraph` command to compare with")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run((speed if given.which == "speed" else endurance)(given, Path(folder)))


if __name__ == "__main__":
    main()
