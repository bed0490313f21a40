"""Adding up the tokens of model calls, and what they cost."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Final, NamedTuple, TypeAlias

from eventpregel.audit.usage import Usage
from eventpregel.core.errors import LogError, did_you_mean
from eventpregel.query.reading import Reader

GROUPS: Final = {
    "model": "model",
    "node": "node",
    "thread": "thread",
    "name": "name",
    "graph": "(SELECT graph FROM runs WHERE thread = calls.thread AND offset = calls.run)",
    "actor": "(SELECT actor FROM runs WHERE thread = calls.thread AND offset = calls.run)",
    "day": "substr(at, 1, 10)",
    "month": "substr(at, 1, 7)",
}

Prices: TypeAlias = Callable[[Usage, int, datetime], float | None]
"""The cost of some like calls, from their total use, number and time. None if it is not known."""

_COUNTS: Final = Usage._fields[1:]
_RATES: Final = ("input", "output", "cache_read", "cache_write")
_DATED: Final = re.compile(r"[-@](\d{4}-\d\d-\d\d|\d{8})$")

# A list price can depend on the hour and on a prompt's length, so calls are grouped by those too.
_USE: Final = f"""SELECT {{groups}}, model, min(at), count(*), count(tokens),
    {", ".join(f"coalesce(sum({count}), 0)" for count in _COUNTS)}
FROM calls WHERE model IS NOT NULL AND error IS NULL
    AND (:since IS NULL OR at >= :since) AND (:until IS NULL OR at <= :until)
GROUP BY {{groups}}, model, substr(at, 1, 13), (input_tokens - 1) / 4000"""


class Totals(NamedTuple):
    header: list[str]
    rows: list[list[Any]]
    unpriced: list[str]
    """The models with no price. A row that has one of them has no cost."""
    uncounted: int
    """How many calls did not say what they used."""


def totals(
    reader: Reader,
    by: Sequence[str],
    prices: Prices,
    since: datetime | None = None,
    until: datetime | None = None,
) -> Totals:
    query = _USE.format(groups=", ".join(GROUPS[name] for name in by))
    sums: dict[tuple[Any, ...], list[Any]] = {}
    unpriced, uncounted = set(), 0
    for row in reader.select(query, {"since": since, "until": until}).rows:
        model, at, calls, counted, *counts = row[len(by) :]
        time = datetime.fromisoformat(at).replace(tzinfo=UTC)
        cost = prices(Usage(model, *counts), counted, time) if counted else 0.0
        if cost is None:
            unpriced.add(model)
        uncounted += calls - counted
        before = sums.get(row[: len(by)], [0] * (len(counts) + 2))
        sums[row[: len(by)]] = [
            None if old is None or new is None else old + new
            for old, new in zip(before, (calls, *counts, cost), strict=True)
        ]
    rows = [
        [*group, *numbers, None if cost is None else round(cost, 6)]
        for group, (*numbers, cost) in sums.items()
    ]
    rows.sort(key=lambda row: [name or "" for name in row[: len(by)]])
    return Totals([*by, "calls", *_COUNTS, "cost"], rows, sorted(unpriced), uncounted)


def list_prices() -> Prices:
    """US dollars, from the data that comes with `genai-prices`. Nothing is fetched."""
    import genai_prices

    def cost(used: Usage, calls: int, time: datetime) -> float | None:
        # The library prices one call, and would take the total for one long prompt.
        mean: Any = {name: getattr(used, name) / calls for name in _COUNTS}
        try:
            found = genai_prices.calc_price(
                genai_prices.Usage(**mean), used.model, genai_request_timestamp=time
            )
        except (LookupError, ValueError):
            return None
        return float(found.total_price) * calls

    return cost


def price_file(path: str) -> Prices:
    """JSON such as `{"gpt-4o": {"input": 2.5, "output": 10}}`, for a million tokens."""
    try:
        table = json.loads(Path(path).read_bytes())
    except (ValueError, RecursionError) as error:
        raise LogError(f"The price file {path} is not JSON: {error}.") from None
    if fault := _fault(table):
        raise LogError(
            f"The price file {path} {fault} For a million tokens of each model, write"
            ' {"gpt-4o": {"input": 2.5, "output": 10}}.'
        )

    def cost(used: Usage, calls: int, time: datetime) -> float | None:
        rates: Mapping[str, float] = table.get(used.model) or table.get(_DATED.sub("", used.model))
        if not rates:
            return None
        given, output, read, written = (count or 0 for count in used[1:])
        counts = given - read - written, output, read, written
        pairs = zip(_RATES, counts, strict=True)
        return sum(rates.get(name, rates["input"]) * count for name, count in pairs) / 1e6

    return cost


def _fault(table: Any) -> str | None:
    if type(table) is not dict:
        return "is not a JSON object."
    for model, rates in table.items():
        if type(rates) is not dict:
            return f"gives {model!r} no object of prices."
        for name, rate in rates.items():
            if name not in _RATES:
                return f"gives {model!r} a price for {name!r}. {did_you_mean(name, _RATES)}"
            if type(rate) not in (int, float) or not 0 <= rate < 1e12:
                return f"gives {model!r} the {name} price {rate!r}, which is no number from 0 up."
        if missing := [name for name in _RATES[:2] if name not in rates]:
            return f"gives {model!r} no {missing[0]} price."
    return None
