"""What `model_dump` gave, made fit to validate again."""

from typing import Any, get_args, get_origin


def without_computed(hint: Any, value: Any) -> Any:
    """Computed fields are dumped, at any depth, but validation takes them for extras."""
    if isinstance(hint, type) and hasattr(hint, "model_computed_fields"):
        return _of_model(hint, value)
    origin, arguments = get_origin(hint), get_args(hint)
    is_container = isinstance(origin, type) and hasattr(origin, "__iter__")
    if not is_container:  # a union, or Annotated
        return _as_any_of(arguments, value)
    if isinstance(value, dict):
        return {key: _as_any_of(arguments[1:], item) for key, item in value.items()}
    if isinstance(value, list):
        return [_as_any_of(arguments, item) for item in value]
    return value


def _as_any_of(hints: tuple[Any, ...], value: Any) -> Any:
    for hint in hints:
        value = without_computed(hint, value)
    return value


def _of_model(cls: Any, value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    fields, computed = cls.model_fields, cls.model_computed_fields
    if value.keys() - fields.keys() - computed.keys() and cls.model_config.get("extra") != "allow":
        return value  # It may be another member of a union, where that name is a real field.
    return {
        name: without_computed(fields[name].annotation, item) if name in fields else item
        for name, item in value.items()
        if name not in computed
    }
