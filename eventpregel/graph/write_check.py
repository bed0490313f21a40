"""For a pydantic state: refusing invalid writes at the barrier, before they reach the state.

A state is often half filled, since a later node supplies a required field. A validator that can
look at other fields was not written for that, so what it makes of such a state counts for nothing.
It has its say once the state is whole, and whenever a node reads the model.
"""

from collections.abc import Mapping
from typing import Any, Final, get_origin

from eventpregel.core.barrier import Check, Rejected
from eventpregel.core.commands import MISSING
from eventpregel.core.hints import is_pydantic, signature_of, unwrap
from eventpregel.core.values.list_cache import is_long
from eventpregel.core.values.trees import Codec, Tree
from eventpregel.graph.schemas import Schema

_NOT_RULES: Final = ("default", "metadata", "serialization")


def write_check(schema: Schema) -> Check | None:
    build, keys = schema.reads.build, schema.reads.keys
    model = get_origin(schema.source) or schema.source
    if build is None or not is_pydantic(model):
        return None
    from pydantic import ValidationError

    managed = {key: compute(0) for key, compute in schema.reads.managed.items()}
    required = {key for key in keys if model.model_fields[key].is_required()}
    self_contained = {key for key in keys if not _sees_other_fields(model, key)}

    # Where nothing can look at a list as a whole, items that have passed are not checked again.
    # Each such field has a kind of its own in the list cache, which counts those items.
    plain_lists = {key: object() for key in _plain_lists(model)}

    def decoded(values: Mapping[str, Tree], codec: Codec) -> dict[str, Any]:
        return {key: codec.decode(values[key]) for key in keys if key in values} | managed

    def passes(values: Mapping[str, Tree], codec: Codec) -> bool:
        """A quick yes for a state with long lists. After a no, the whole state is checked."""
        lists = codec.lists
        known = {k: lists.find(values[k]) for k in plain_lists if lists and is_long(values.get(k))}
        if not known:
            return False
        unchecked = {k: each.items[each.covered(plain_lists[k]) :] for k, each in known.items()}
        try:
            build(decoded({**values, **unchecked}, codec))
        except Exception:
            return False
        for key, each in known.items():
            each.accumulate(plain_lists[key], None, lambda *_: None)
        return True

    def check(old: Mapping[str, Tree], changed: Mapping[str, Tree], codec: Codec) -> None:
        written = [key for key in changed if key in schema.channels]
        if not written:
            return
        values = {key: tree for key, tree in {**old, **changed}.items() if tree is not MISSING}
        is_whole = required <= values.keys()
        if is_whole and plain_lists and passes(values, codec):
            return
        state = decoded(values, codec)
        try:
            build(state)
        except ValidationError as error:
            faults = {
                e["loc"][:1] for e in error.errors() if e["type"] != "missing" or e["loc"][1:]
            }
            if is_whole:
                named = [key for key in written if (key,) in faults or () in faults]
            else:
                named = [key for key in written if (key,) in faults and key in self_contained]
            if named:
                raise Rejected(error, named) from None
        except Exception:
            if is_whole:
                raise

    return check


def _plain_lists(model: Any) -> list[str]:
    """The list fields whose items are validated one by one, and seen by no other validator."""
    if not model.__pydantic_complete__:
        return []
    whole = _within("definitions", model.__pydantic_core_schema__)
    if whole["type"] != "model" or whole.get("custom_init") or whole.get("post_init"):
        return []
    if _is_shown_fields([whole["schema"], model.__pydantic_core_schema__.get("definitions")]):
        return []
    return [
        key
        for key, field in whole["schema"].get("fields", {}).items()
        if (schema := _within("default", field["schema"]))["type"] == "list"
        and schema.keys() <= {"type", "items_schema", "metadata"}
    ]


def _is_shown_fields(part: Any) -> bool:
    """Whether pydantic hands the model's fields to a function anywhere in this part of a schema."""
    if type(part) in (list, tuple):
        return any(map(_is_shown_fields, part))
    if type(part) is not dict or part.get("type") == "model":  # Those inside see its own fields.
        return False
    if part.get("type") == "with-info" or part.get("default_factory_takes_data"):
        return True
    is_node = type(part.get("type")) is str  # or else it maps names to fields
    return any(_is_shown_fields(v) for k, v in part.items() if not (is_node and k in _NOT_RULES))


def _within(kind: str, schema: Any) -> Any:
    return schema["schema"] if schema["type"] == kind else schema


def _sees_other_fields(model: Any, key: str) -> bool:
    """Whether one of the field's validators takes more than the value, such as `info`."""
    declared = model.__pydantic_decorators__
    validators = [
        each.func
        for each in (*declared.field_validators.values(), *declared.validators.values())
        if {key, "*"} & set(each.info.fields)
    ]
    _, marks = unwrap(model.model_fields[key].rebuild_annotation())
    validators += [mark.func for mark in marks if hasattr(mark, "func")]
    return any(map(_takes_more, validators))


def _takes_more(validator: Any) -> bool:
    try:
        parameters = signature_of(validator).parameters.values()
    except ValueError:  # some builtins, such as int
        return False
    return any(each.default is each.empty for each in list(parameters)[1:])
