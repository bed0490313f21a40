"""For a pydantic state: refusing invalid writes at the barrier, before they reach the state.

A state is often half filled, since a later node supplies a required field. A validator that can
look at other fields was not written for that, so what it makes of such a state counts for nothing.
It has its say once the state is whole, and whenever a node reads the model.
"""

from collections.abc import Collection, Mapping
from typing import Any, get_origin

from eventpregel.core.barrier import Check, Rejected
from eventpregel.core.hints import is_pydantic, signature_of, unwrap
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

    def check(values: Mapping[str, Tree], changed: Collection[str], codec: Codec) -> None:
        written = [key for key in changed if key in schema.channels]
        if not written:
            return
        is_whole = required <= values.keys()
        state = {key: codec.decode(values[key]) for key in keys if key in values}
        try:
            build(state | managed)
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
