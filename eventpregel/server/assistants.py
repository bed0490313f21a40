"""Assistants: one for each graph, under the graph's name."""

from collections.abc import Callable
from typing import Any, Final

from pydantic import PydanticUserError

from eventpregel.graph.json_schemas import json_schema
from eventpregel.log.chain import now
from eventpregel.server import bodies, shapes
from eventpregel.server.endpoints import Call, as_json, route

_STARTED: Final = now()


def _assistant(name: str) -> dict[str, Any]:
    return {
        **dict.fromkeys(("assistant_id", "graph_id", "name"), name),
        **dict.fromkeys(("created_at", "updated_at"), _STARTED),
        "config": {},
        "context": {},
        "metadata": {"created_by": "system"},
        "description": None,
        "version": 1,
    }


async def search(call: Call) -> Any:
    asked = await call.body(bodies.AssistantSearch)
    found = [
        each
        for each in map(_assistant, sorted(call.runs.graphs, reverse=asked.sort_order == "desc"))
        if asked.graph_id in (None, each["graph_id"])
        and (asked.name or "").lower() in each["name"].lower()
        and all(each["metadata"].get(key) == value for key, value in asked.metadata.items())
    ]
    end = asked.offset + asked.limit
    page = [shapes.selected(each, asked.select) for each in found[asked.offset : end]]
    return as_json(page, headers={"X-Pagination-Next": str(end)} if end < len(found) else None)


async def get(call: Call) -> Any:
    call.graph(name := call.request.path_params["assistant"])
    return _assistant(name)


async def schemas(call: Call) -> Any:
    graph = call.graph(name := call.request.path_params["assistant"])
    state = getattr(getattr(graph, "builder", None), "state_schema", graph._program.output_type)
    return {
        "graph_id": name,
        "input_schema": _schema(graph.get_input_jsonschema),
        "output_schema": _schema(graph.get_output_jsonschema),
        "state_schema": _schema(lambda: json_schema(state, f"{graph.name}_state")),
        **dict.fromkeys(("context_schema", "config_schema"), _schema(graph.get_context_jsonschema)),
    }


def _schema(make: Callable[[], Any]) -> Any:
    try:
        return make()
    except PydanticUserError:  # It has a type with no JSON form, for which the protocol has null.
        return None


async def drawing(call: Call) -> Any:
    graph = call.graph(call.request.path_params["assistant"])
    return graph.get_graph(xray=call.query(bodies.Drawing).xray).to_json()


ROUTES: Final = [
    route("POST", "/assistants/search", "read", search),
    route("GET", "/assistants/{assistant}", "read", get),
    route("GET", "/assistants/{assistant}/schemas", "read", schemas),
    route("GET", "/assistants/{assistant}/graph", "read", drawing),
]
