"""For a pydantic state: refusing invalid writes at the barrier, before they reach the state.

A state is often half filled, since a later node supplies a required field. A validator that can
look at other fields was not written for that, so what it makes of such a state counts for nothing.
It has its say once the state is whole, and whenever a node reads the model.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, get_origin

from eventpregel.core.barrier import Check, Rejected
from eventpregel.core.commands import MISSING
from eventpregel.core.hints import is_pydantic, signature_of, unwrap
from eventpregel.core.values.list_cache import in_common, is_long
from eventpregel.core.values.trees import Codec, Tree
from eventpregel.graph.schemas import Schema


def write_check(schema: Schema) -> Check | None:
    build, keys = schema.reads.build, schema.reads.keys
    model = get_origin(schema.source) or schema.source
    if build is None or not is_pydantic(model):
        return None
    from pydantic import ValidationError

    managed = {key: compute(0) for key, compute in schema.reads.managed.items()}
    required = {key for key in keys if model.model_fields[key].is_required()}
    self_contained = {key for key in keys if not _sees_other_fields(model, key)}

    # Where nothing can look at a list as a whole, only its new items need to be checked.
    plain_lists = _plain_lists(model) if len(self_contained) == len(keys) else []

    def validate(values: Mapping[str, Tree], codec: Codec) -> None:
        build({key: codec.decode(values[key]) for key in keys if key in values} | managed)

    def check(old: Mapping[str, Tree], changed: Mapping[str, Tree], codec: Codec) -> None:
        written = [key for key in changed if key in schema.channels]
        if not written:
            return
        values = {key: tree for key, tree in {**old, **changed}.items() if tree is not MISSING}
        added = {
            key: new[in_common(before, new) :]
            for key in plain_lists
            if is_long(new := values.get(key, ())) and type(before := old.get(key)) is list
        }
        is_whole = required <= values.keys()
        try:
            if added and _passes(partial(validate, values | added, codec)):
                return
            validate(values, codec)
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


def _passes(validate: Callable[[], None]) -> bool:
    try:
        validate()
    except Exception:  # The check of the whole state will say where the fault is.
        return False
    return True


def _plain_lists(model: Any) -> list[str]:
    """The fields that are lists with no rule but that of their items, in a model with no other."""
    if not model.__pydantic_complete__:
        return []
    whole = _within("definitions", model.__pydantic_core_schema__)
    if whole["type"] != "model" or whole.get("custom_init") or whole.get("post_init"):
        return []
    return [
        key
        for key, field in whole["schema"].get("fields", {}).items()
        if (schema := _within("default", field["schema"]))["type"] == "list"
        and schema.keys() <= {"type", "items_schema", "metadata"}
    ]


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
