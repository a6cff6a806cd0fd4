"""The ledger's rows, and sums of them."""

from collections.abc import Collection, Iterable
from datetime import UTC, date, datetime, timedelta
from operator import add
from typing import NamedTuple

import msgspec

from stoker.errors import StokerError

FORMAT = 1
MOST_DAYS = 400


class Account(NamedTuple):
    """Who used what. The adapter is empty for the model itself."""

    tenant: str
    model: str
    adapter: str


class Counts(NamedTuple):
    """These names are stored."""

    requests: int = 0
    #: Cached tokens included.
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    #: Those of `requests` whose tokens the engine did not report.
    estimated_requests: int = 0
    #: They are not among `requests`, and cost no tokens.
    failed_requests: int = 0

    def plus(self, other: "Counts") -> "Counts":
        return Counts(*map(add, self, other))


NAMES = ("day", *Account._fields)
#: A value for each of `Counts`, and for some or all of `NAMES`.
Row = dict[str, str | int]


class Report(msgspec.Struct):
    """The rows of the days from `since` to `until`, both included."""

    format: int
    since: date
    until: date
    rows: list[Row]


def days_between(since: str | None, until: str | None) -> list[date]:
    """By default, the days of this month so far, in UTC."""
    last = _day(until) if until else datetime.now(UTC).date()
    first = _day(since) if since else last.replace(day=1)
    if first > last:
        raise StokerError(f"the first day, {first}, is after the last, {last}")
    if (count := (last - first).days + 1) > MOST_DAYS:
        raise StokerError(f"that is {count:,} days, and a report has at most {MOST_DAYS}")
    return [first + timedelta(days) for days in range(count)]


def summed(rows: Iterable[Row], by: Collection[str]) -> list[Row]:
    """One row for each combination of the names in `by`, in their order."""
    names = [name for name in NAMES if name in by]
    sums: dict[tuple[str | int, ...], Counts] = {}
    for row in rows:
        group = tuple(row[name] for name in names)
        counts = Counts(*(int(row[name]) for name in Counts._fields))
        sums[group] = counts.plus(sums.get(group, Counts()))
    return [dict(zip(names, group, strict=True)) | sums[group]._asdict() for group in sorted(sums)]


def _day(text: str) -> date:
    try:
        return date.fromisoformat(text.strip())
    except ValueError:
        raise StokerError(f"a day has the form YYYY-MM-DD, which {text[:40]!r} has not") from None
