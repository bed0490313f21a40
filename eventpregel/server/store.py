"""The store's items, within the part of it that is the caller's."""

from collections.abc import Sequence
from typing import Any, Final

from starlette.exceptions import HTTPException
from starlette.responses import Response

from eventpregel.server import bodies
from eventpregel.server.endpoints import Call, route


def _is_theirs(call: Call, namespace: Sequence[str]) -> bool:
    if (own := call.caller.namespace) is None:
        return not call.caller.scope
    return tuple(namespace[: len(own)]) == tuple(own)


def _allowed(call: Call, namespace: Sequence[str]) -> tuple[str, ...]:
    if not _is_theirs(call, namespace) or any("." in label for label in namespace):
        raise HTTPException(
            403, f"{call.caller.name!r} may not use {list(namespace)} of the store."
        )
    return tuple(namespace)


def _narrowed(call: Call, prefix: Sequence[str]) -> tuple[str, ...]:
    """A search from above the caller's own part finds just that."""
    own = tuple(call.caller.namespace or ())
    return _allowed(call, own if own[: len(prefix)] == tuple(prefix) else prefix)


def _given(asked: bodies.Body, *names: str) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(asked, name)) is not None}


async def put(call: Call) -> Any:
    asked = await call.body(bodies.NewItem)
    where = _allowed(call, asked.namespace), asked.key
    await call.service.store.aput(*where, asked.value, **_given(asked, "index", "ttl"))
    return Response(status_code=204)


async def get(call: Call) -> Any:
    asked = call.query(bodies.ItemQuery)
    where = _allowed(call, asked.namespace.split(".")), asked.key
    item = await call.service.store.aget(*where, **_given(asked, "refresh_ttl"))
    return None if item is None else item.dict()


async def delete(call: Call) -> Any:
    asked = await call.body(bodies.ItemKey)
    await call.service.store.adelete(_allowed(call, asked.namespace), asked.key)
    return Response(status_code=204)


async def search(call: Call) -> Any:
    asked = await call.body(bodies.ItemSearch)
    how = _given(asked, "filter", "query", "refresh_ttl", "limit", "offset")
    items = await call.service.store.asearch(_narrowed(call, asked.namespace_prefix), **how)
    return {"items": [item.dict() for item in items if _is_theirs(call, item.namespace)]}


async def namespaces(call: Call) -> Any:
    asked = await call.body(bodies.NamespaceSearch)
    prefix, suffix = _narrowed(call, asked.prefix), tuple(asked.suffix or ())
    found = await call.service.store.alist_namespaces(
        prefix=prefix or None,
        suffix=suffix or None,
        **_given(asked, "max_depth", "limit", "offset"),
    )
    own = tuple(call.caller.namespace or ())
    return {"namespaces": [each for each in found if each[: len(own)] == own[: len(each)]]}


ROUTES: Final = [
    route("PUT", "/store/items", "edit", put),
    route("GET", "/store/items", "read", get),
    route("DELETE", "/store/items", "delete", delete),
    route("POST", "/store/items/search", "read", search),
    route("POST", "/store/namespaces", "read", namespaces),
]
