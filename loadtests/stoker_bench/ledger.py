"""Read a router's ledger."""

from collections import Counter
from datetime import UTC, datetime, timedelta

import orjson

from stoker_bench.processes import fetch


def counted(admin_url: str, column: str) -> Counter[str]:
    """By tenant, since yesterday, for a run that goes over midnight."""
    since = datetime.now(UTC).date() - timedelta(days=1)
    sums: Counter[str] = Counter()
    for row in orjson.loads(fetch(f"{admin_url}/usage.json?since={since}") or "{}").get("rows", ()):
        sums[row["tenant"]] += row[column]
    return sums
