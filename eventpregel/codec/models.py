"""Pydantic models, which LangChain's messages are too. Nothing here imports pydantic."""

import sys
import typing
from collections.abc import Callable, Iterable
from functools import lru_cache, partial
from itertools import repeat, starmap
from operator import attrgetter, countOf
from types import NoneType, UnionType
from typing import Any, Final, get_args, get_origin

from eventpregel.codec import layouts
from eventpregel.codec.classes import ClassFinder
from eventpregel.codec.decoder import Decoder
from eventpregel.codec.encoder import Encoder, is_text
from eventpregel.codec.faults import Misfit, expect
from eventpregel.codec.layouts import Default, Layout, State
from eventpregel.codec.registry import name_of
from eventpregel.core.values.trees import TAG, Tree

_GENERIC_BUILTINS: Final = (list, dict, set, frozenset, tuple)
_SPECIAL_HINTS: Final = {"None": NoneType, "Any": Any, "...": ...}
_NONES: Final = repeat(None)
_BESIDES_FIELDS: Final = attrgetter(
    "__pydantic_fields_set__", "__pydantic_extra__", "__pydantic_private__"
)


def validate_by_name(cls: Any, fields: State, **options: Any) -> Any:
    """Pydantic is not a dependency, so nothing else holds it to the version that can do this."""
    version = sys.modules["pydantic"].VERSION
    if tuple(map(int, version.split(".")[:2])) < (2, 11):
        raise ImportError(
            f"Filling {cls.__name__} by its fields' names needs pydantic 2.11 or later, and this is"
            f' {version}. Run: pip install "pydantic>=2.11"'
        )
    return cls.model_validate(fields, by_name=True, **options)


class ModelLayout(Layout):
    """Besides its fields, a model has extras, private attributes and the set of fields given."""

    def __init__(self, cls: Any) -> None:
        defaults = {name: layouts.pydantic_default(f) for name, f in cls.model_fields.items()}
        super().__init__(cls, defaults)
        self.set_given = self.slots.pop("__pydantic_fields_set__").__set__
        self.set_extra = self.slots.pop("__pydantic_extra__").__set__
        self.set_private = self.slots.pop("__pydantic_private__").__set__
        self.set_state = vars(_base_model())["__dict__"].__set__
        self.only_dict = not self.slots
        self.allows_extra = cls.model_config.get("extra") == "allow"
        self.names = frozenset(self.order)
        self.private = _private_defaults(cls)
        self.generic = _write_hint(cls) if cls.__pydantic_generic_metadata__["origin"] else None

    def write(self, encoder: Encoder, value: Any, depth: int) -> Tree:
        tree = Layout.write(self, encoder, value, depth)
        given = value.__pydantic_fields_set__
        if not given <= self.names:
            given = [name for name in given if type(name) is str and is_text(name)]
        tree["given"] = sorted(given)
        extra, private = value.__pydantic_extra__, value.__pydantic_private__
        if extra or (extra is not None) != self.allows_extra:
            tree["extra"] = encoder.inner(value, extra, depth)
        if private is not None:
            tree["private"] = encoder.inner(value, private, depth)
            if deleted := [name for name in self.private if name not in private]:
                tree["unset"] = [*tree.get("unset", ()), *deleted]
        if self.generic:
            tree["generic"] = self.generic
        return tree

    def read(self, decoder: Decoder, tree: Tree) -> Any:
        if "dumped" in tree:
            return self._validate(decoder.fields(tree["v"]))
        state = self.read_state(decoder, tree)
        extra: State | None = {} if self.allows_extra else None
        if "extra" in tree:
            extra = self._read_extra(decoder, tree, state)
        has_private = self.private or "private" in tree
        private = self._read_private(decoder, tree) if has_private else None
        return self._model(state, tree["given"] if "given" in tree else tree["v"], extra, private)

    def _model(
        self, state: State, given: Iterable[str], extra: State | None, private: State | None
    ) -> Any:
        value = object.__new__(self.cls)
        if self.slots:
            self.fill(value, state)
        else:
            self.set_state(value, state)
        self.set_given(value, set(given))
        self.set_extra(value, extra)
        self.set_private(value, private)
        return value

    def is_regular(self, tree: Tree) -> bool:
        is_simple = not (self.slots or self.private or self.generic)
        return is_simple and "given" in tree and super().is_regular(tree)

    def states(self, values: list[Any], given: tuple[str, ...]) -> list[State]:
        states = super().states(values, given)
        rest: tuple[Any, ...] = set(given), {} if self.allows_extra else None, None
        return (
            states if states and countOf(map(_BESIDES_FIELDS, values), rest) == len(values) else []
        )

    def instances(self, states: list[State], given: tuple[str, ...]) -> list[Any]:
        """`_model` for many at once, a column at a time, which takes half as long."""
        values = list(starmap(object.__new__, repeat((self.cls,), len(states))))
        _set_each(self.set_state, values, states)
        _set_each(self.set_given, values, map(set.copy, repeat(set(given))))
        _set_each(
            self.set_extra, values, map(dict.copy, repeat({})) if self.allows_extra else _NONES
        )
        _set_each(self.set_private, values, _NONES)
        return values

    def _validate(self, dumped: State) -> Any:
        """An imported model: only validation can turn the dicts in it back into models."""
        dumped = _without_computed(self.cls, dumped)
        try:
            return self.cls(**dumped)
        except Exception:  # such as an alias, dumped by name, or a strict tuple, saved as a list
            try:
                return validate_by_name(self.cls, dumped, strict=False)
            except Exception as error:
                raise Misfit(
                    "its imported fields do not fit the class. Make the class accept them, and give"
                    f" a default to any field that its dumps exclude: {error}"
                ) from error

    def _read_extra(self, decoder: Decoder, tree: Tree, state: State) -> State | None:
        if tree["extra"] is None:
            return None
        extra = expect(dict, decoder.decode(tree["extra"]))
        for name in extra.keys() & (self.names - tree["v"].keys()):
            state[name] = extra.pop(name)  # It has become a field since.
        return extra

    def _read_private(self, decoder: Decoder, tree: Tree) -> State:
        private = expect(dict, decoder.decode(tree.get("private", {})))
        for name, default in self.private.items():
            if name not in private and name not in tree.get("unset", ()):
                private[name] = layouts.make_default(name, default, {})
        return private


def _set_each(setter: Callable[[Any, Any], None], models: list[Any], items: Iterable[Any]) -> None:
    any(starmap(setter, zip(models, items, strict=False)))  # `zip` reuses one tuple of arguments


def _private_defaults(cls: Any) -> dict[str, Default]:
    """For those private attributes that have one."""
    undefined = sys.modules["pydantic_core"].PydanticUndefined
    return {
        name: partial(_private_default, declared)
        for name, declared in cls.__private_attributes__.items()
        if declared.default_factory is not None or declared.default is not undefined
    }


def _private_default(declared: Any, others: State) -> Any:
    return declared.default_factory() if declared.default_factory else declared.get_default()


def _base_model() -> Any:
    return getattr(sys.modules.get("pydantic.main"), "BaseModel", None)


def model_layout(cls: Any) -> Layout | None:
    base = _base_model()
    if base is None or cls is base or not issubclass(cls, base) or not layouts.is_plain(cls):
        return None
    return None if TAG in cls.model_fields else ModelLayout(cls)


def _write_hint(hint: Any) -> Tree:
    """A name, or a list of an origin's name and its arguments; None if it is anything else."""
    for name, special in _SPECIAL_HINTS.items():
        if hint is special:
            return name
    origin, arguments = get_origin(hint), get_args(hint)
    generic = getattr(hint, "__pydantic_generic_metadata__", None)
    if generic and generic["origin"]:
        head, arguments = name_of(generic["origin"]), generic["args"]
    elif origin in (typing.Union, UnionType):
        head = "Union"
    elif origin in _GENERIC_BUILTINS:
        head = name_of(origin)
    else:
        return name_of(hint) if origin is None and isinstance(hint, type) else None
    parts = [_write_hint(argument) for argument in arguments]
    return None if None in parts else [head, *parts]


def read_hint(classes: ClassFinder, tree: Tree) -> Any:
    """`Box[int]` exists only once some code has spelled it, so a reader may have to."""
    if type(tree) is str:
        if found := _SPECIAL_HINTS.get(tree) or classes.find(tree):
            return found
        raise Misfit(f"{tree} is not loaded. Import it before the thread is used.")
    head, *parts = expect(list, tree)
    arguments = tuple(read_hint(classes, part) for part in parts)
    origin: Any = typing.Union if head == "Union" else read_hint(classes, expect(str, head))
    if head != "Union" and origin not in _GENERIC_BUILTINS and model_layout(origin) is None:
        raise Misfit(f"{head} is not a pydantic model.")
    try:
        return origin[arguments]
    except Exception as error:
        raise Misfit(f"{head} no longer takes these type arguments.") from error


@lru_cache(maxsize=256)
def parametrised_as(origin: Any, name: str) -> type | None:
    """A class for `Box[...]` whose arguments no hint can spell, such as a `Literal` or a `TypeVar`.

    Restoring needs no arguments. The class has the stored name, so that its instances are stored
    again as they were, and pydantic counts them equal to those of any other `Box[...]`.
    """
    if model_layout(origin) is None:
        return None
    if not (parameters := origin.__pydantic_generic_metadata__["parameters"]):
        return None
    variable: Any = typing.TypeVar  # New ones make a class that nobody else has.
    cls: type = origin[tuple(variable(each.__name__) for each in parameters)]
    cls.__name__ = cls.__qualname__ = name
    return cls


def _without_computed(hint: Any, value: Any) -> Any:
    """Drop the computed fields that `model_dump` gave, since validation takes them for extras."""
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
        value = _without_computed(hint, value)
    return value


def _of_model(cls: Any, value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    fields, computed = cls.model_fields, cls.model_computed_fields
    if value.keys() - fields.keys() - computed.keys() and cls.model_config.get("extra") != "allow":
        return value  # It may be another member of a union, where that name is a real field.
    return {
        name: _without_computed(fields[name].annotation, item) if name in fields else item
        for name, item in value.items()
        if name not in computed
    }
