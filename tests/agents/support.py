import asyncio
from itertools import pairwise

from eventpregel import START, MessagesState, StateGraph

T = {"configurable": {"thread_id": "t"}}


def line(state=MessagesState, /, **nodes):
    """A builder whose nodes run one after another. A node may be `(function, options)`."""
    builder = StateGraph(state)
    for name, node in nodes.items():
        action, options = node if isinstance(node, tuple) else (node, {})
        builder.add_node(name, action, **options)
    for source, target in pairwise([START, *nodes]):
        builder.add_edge(source, target)
    return builder


def invoke(is_async, app, *args, **kwargs):
    return asyncio.run(app.ainvoke(*args, **kwargs)) if is_async else app.invoke(*args, **kwargs)


def stream(is_async, app, *args, **kwargs):
    async def collect():
        return [chunk async for chunk in app.astream(*args, **kwargs)]

    return asyncio.run(collect()) if is_async else list(app.stream(*args, **kwargs))


def events(log, kind, thread="t"):
    return [event for event in log.events(thread) if event.kind == kind]


def stored(log, tmp_path, thread="t"):
    """The thread as it is stored."""
    path = tmp_path / f"{thread}.jsonl"
    log.export(thread, path)
    return path.read_text(encoding="utf-8")


def assert_replays(app, log, is_async=False, **options):
    replay = app.areplay if is_async else app.replay
    report = replay(log, "t", **options)
    report = asyncio.run(report) if is_async else report
    assert report.ok, str(report)
    return report
