"""The `filter` of a search."""

import operator
from collections.abc import Callable, Mapping
from typing import Any, Final

from eventpregel.core.errors import did_you_mean

_OPERATORS: Final[dict[str, Callable[[Any, Any], Any]]] = {
    "$eq": operator.eq,
    "$ne": operator.ne,
    "$gt": operator.gt,
    "$gte": operator.ge,
    "$lt": operator.lt,
    "$lte": operator.le,
}


def matcher(wanted: Any) -> Callable[[Any], bool]:
    """A test of values. It is built first, so that a bad filter fails on an empty store too."""
    if not isinstance(wanted, Mapping):
        return _comparison("$eq", wanted)
    tests = [
        _comparison(key, inner) if str(key).startswith("$") else _field(key, matcher(inner))
        for key, inner in wanted.items()
    ]
    return lambda value: all(test(value) for test in tests)


def _field(key: Any, test: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, Mapping) and test(value.get(key))


def _comparison(name: str, operand: Any) -> Callable[[Any], bool]:
    if name not in _OPERATORS:
        raise ValueError(f"A filter has no operator {name!r}. {did_you_mean(name, _OPERATORS)}")

    def test(value: Any) -> bool:
        try:
            return bool(_OPERATORS[name](value, operand))
        except TypeError:  # such as a missing field against a number
            return False

    return test
