"""Telling which divergences have one cause, so that it is reported once.

Recordings hold different data, so one edit to a prompt or a rule gives each another diff. Two
divergences therefore count as one cause when the same node differs in the same way, in the same
arguments or keys. The values themselves play no part.
"""

import attrs

from eventpregel.audit.text import path
from eventpregel.log.plain import counted, printable
from eventpregel.replay.report import Divergence


@attrs.frozen
class SharedCause:
    """One cause: the `names` of the recordings that it breaks, and the first one's `divergence`."""

    divergence: Divergence
    names: list[str]

    def __str__(self) -> str:
        found, names = self.divergence, [printable(name) for name in self.names]
        if len(names) == 1:
            return f"{names[0]}: {found}"
        heading = f"{counted(len(names), 'recording')} diverge{cause_of(found)}."
        return "\n".join([heading, *(f"  {name}" for name in names), f"In the first: {found}"])


def cause_of(found: Divergence) -> str:
    """Words that are the same for all divergences of one cause: " at node 'a': its writes…"."""
    old, new, keys = found.expected, found.actual, []
    if type(old) is type(new) is dict and found.what not in ("route", "error"):
        keys = sorted(key for key in old | new if old.get(key, ...) != new.get(key, ...))
    where = path(found.ns, found.node)
    words = f" at node {where!r}" if where else ""
    return printable(f"{words}: {found.summary}" + (f" ({', '.join(keys)})" if keys else ""))
