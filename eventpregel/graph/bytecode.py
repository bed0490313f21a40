"""Two facts that a function's bytecode can prove, each of which saves a step some work.

Both err on the side of knowing nothing: any instruction that is not understood, as in a later
Python, gives the slow and general answer.
"""

import dis
import inspect
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from operator import eq
from types import CodeType
from typing import Any, Final

from eventpregel.runtime.program import Glimpse, InputSpec

_SEES_LOCALS: Final = frozenset(
    {"locals", "vars", "eval", "exec", "breakpoint", "set_trace", "currentframe", "_getframe"}
)
_LOOK_UPS: Final = ("LOAD_GLOBAL", "LOAD_METHOD", "LOAD_ATTR")
_PATTERNS: Final = (  # each with the position of its key
    (("constant", "index"), 0),
    (("get", "constant", "call 1"), 1),
    (("get", "constant", "constant", "call 2"), 1),
)


def is_instant(function: Any) -> bool:
    """Whether a function has no loop and calls nothing but `len` and `get`, as most routers do."""
    return inspect.isfunction(function) and _is_instant(function.__code__)


@lru_cache(maxsize=1024)
def _is_instant(code: CodeType) -> bool:
    steps = list(dis.get_instructions(code))
    if any("BACKWARD" in step.opname or "IMPORT" in step.opname for step in steps):
        return False
    state = code.co_varnames[0] if code.co_argcount else None
    harmless = sum(
        (step.argval == "len" and "NULL" in step.argrepr)  # called, not passed on
        or (step.argval == "get" and "LOAD_FAST" in before.opname and before.argval == state)
        for before, step in pairwise(steps)
        if step.opname in _LOOK_UPS
    )
    return sum(step.opname.startswith("CALL") for step in steps) <= harmless


def glimpse(function: Any, reads: InputSpec) -> Glimpse | None:
    """The part of a dict state that a function reads, if it only ever asks for keys by name.

    Nothing else can then tell that the other keys are absent, so they need not be copied.
    """
    if reads.bare or reads.build is not None or not inspect.isfunction(function):
        return None
    named = _keys_read(function.__code__)
    if named is None or named.issuperset(reads.keys):
        return None
    managed = {key: compute for key, compute in reads.managed.items() if key in named}
    part = InputSpec([key for key in reads.keys if key in named], managed=managed)
    return Glimpse(function, function.__code__, part)


@lru_cache(maxsize=1024)
def _keys_read(code: CodeType) -> frozenset[str] | None:
    if not code.co_argcount or not _SEES_LOCALS.isdisjoint(code.co_names):
        return None
    state, keys = code.co_varnames[0], set()
    if state in code.co_cellvars:
        return None
    steps = list(dis.get_instructions(code))
    for index, step in enumerate(steps):
        names = step.argval if isinstance(step.argval, tuple) else (step.argval,)
        if "FAST" in step.opname and state in names:
            is_load = step.opname.startswith("LOAD_FAST") and state not in names[:-1]
            key = _key_asked_for(steps[index + 1 : index + 5]) if is_load else None
            if key is None:
                return None
            keys.add(key)
    return frozenset(keys)


def _key_asked_for(steps: Sequence[dis.Instruction]) -> str | None:
    """The key, if these instructions do `[key]`, `.get(key)` or `.get(key, constant)`."""
    for pattern, position in _PATTERNS:
        found = steps[: len(pattern)]
        if (
            len(found) == len(pattern)
            and all(map(eq, map(_kind, found), pattern))
            and not any(step.is_jump_target for step in found)
            and type(key := found[position].argval) is str
        ):
            return key
    return None


def _kind(step: dis.Instruction) -> str:
    name = step.opname
    if name == "BINARY_SUBSCR" or (name == "BINARY_OP" and step.argrepr == "[]"):
        return "index"
    if name in ("PRECALL", "CALL"):
        return f"call {step.arg}"
    if name in ("LOAD_CONST", "LOAD_SMALL_INT") or (
        name in ("BUILD_LIST", "BUILD_MAP") and not step.arg
    ):
        return "constant"
    return "get" if name in ("LOAD_METHOD", "LOAD_ATTR") and step.argval == "get" else name
