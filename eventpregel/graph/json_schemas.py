"""The types of a graph's input, output and context, as pydantic models and as JSON Schema.

A graph gives each as a type, or as a dict from keys to types where it has no class for them.
"""

from typing import Any, NotRequired, Required, get_origin

from typing_extensions import TypedDict, is_typeddict

from eventpregel.core.hints import class_hints


def _pydantic() -> Any:
    try:
        import pydantic
    except ImportError as error:
        raise ImportError("A graph's schemas need pydantic: pip install pydantic.") from error
    return pydantic


def _readable(described: Any, title: str) -> Any:
    """Before Python 3.12, pydantic takes a TypedDict only from `typing_extensions`."""
    make: Any = TypedDict
    optional: Any = NotRequired
    if isinstance(described, dict):
        return make(title, {key: optional[hint] for key, hint in described.items()})
    if not is_typeddict(described) or type(described).__module__ != "typing":
        return described
    hints = class_hints(described)
    for key in hints:  # Inheritance and `total` are lost, so each key must say for itself.
        origin: Any = get_origin(hints[key])
        if key in described.__optional_keys__ and origin is not Required:
            hints[key] = optional[hints[key]]
    remade = make(described.__name__, hints)
    remade.__doc__ = described.__doc__
    return remade


def json_schema(described: Any, title: str) -> dict[str, Any]:
    return {"title": title, **_pydantic().TypeAdapter(_readable(described, title)).json_schema()}


def output_model(described: Any, title: str) -> Any:
    """An output's keys are the model's own fields. A run may leave any of them unwritten."""
    keys = class_hints(described, extras=False) if is_typeddict(described) else described
    if not isinstance(keys, dict) or any(key.startswith("_") for key in keys):
        return model(described, title)
    return _pydantic().create_model(title, **{key: (hint, None) for key, hint in keys.items()})


def model(described: Any, title: str) -> Any:
    pydantic = _pydantic()
    if isinstance(described, type) and issubclass(described, pydantic.BaseModel):
        return described
    return type(title, (pydantic.RootModel[_readable(described, title)],), {})
