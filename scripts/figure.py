"""The first-token figure and its table, both from docs/first-token.csv."""

import csv
import math
from collections.abc import Iterator
from pathlib import Path

#: For each workload, the file's rows by contender and number of routers.
Results = dict[str, dict[tuple[str, int], dict[str, str]]]

_ROUTERS = (("Stoker", "#2a9d6f"), ("smg", "#e69f22"), ("sglang-router", "#3d8bdb"))
_LEFT, _WIDTH, _TOP, _ROW = 100, 600, 64, 24
_LEAST_MS, _MOST_MS = 40, 50_000
_TICKS = {100: "100 ms", 1000: "1 s", 10_000: "10 s"}
_COLUMNS = ("Stoker", "With KV events", "smg", "sglang-router")
_TABLE_START = "<!-- make generate writes this table from first-token.csv -->\n"
_TABLE_END = "<!-- end of the table -->"


def read_results(path: Path) -> Results:
    results: Results = {}
    for row in csv.DictReader(path.read_text().splitlines()):
        results.setdefault(row["workload"], {})[row["contender"], int(row["routers"])] = row
    return results


def with_table(page: str, results: Results) -> str:
    """The page, with the table between its two markers written anew."""
    rows = [["p90 first token, ms", "Requests/s", *_COLUMNS, "Stoker over the best peer"]]
    for workload, runs in results.items():
        cells = [
            " / ".join(_cell(runs[name, n]) for n in (1, 3) if (name, n) in runs)
            for name in _COLUMNS
        ]
        times = ([int(runs[name, n]["p90_ms"]) for name, _ in _ROUTERS] for n in (1, 3))
        ratios = " / ".join(f"{stoker / min(peers):.2f}" for stoker, *peers in times)
        rows.append([workload, runs["Stoker", 1]["rate"], *cells, ratios])
    head, *body = (f"| {' | '.join(row)} |\n" for row in rows)
    table = "".join([head, "|---" * len(rows[0]) + "|\n", *body])
    return page[: page.index(_TABLE_START)] + _TABLE_START + table + page[page.index(_TABLE_END) :]


def _cell(run: dict[str, str]) -> str:
    spread = f" ±{int(run['half_range_ms']):,}" if run["half_range_ms"] else ""
    return f"{int(run['p90_ms']):,}{spread}{'†' if run['overloaded'] == 'yes' else ''}"


def _x(ms: float) -> int:
    return round(_LEFT + _WIDTH * math.log(ms / _LEAST_MS) / math.log(_MOST_MS / _LEAST_MS))


def _shapes(rows: list[tuple[str, list[int]]], bottom: int) -> Iterator[str]:
    title = "p90 time to first token: one router, eight simulated replicas. Left is better."
    yield f'<text x="12" y="22" font-weight="bold">{title}</text>'
    for at, (name, colour) in enumerate(_ROUTERS):
        yield f'<circle cx="{_LEFT + 100 * at}" cy="42" r="5" fill="{colour}"/>'
        yield f'<text x="{_LEFT + 100 * at + 10}" y="46">{name}</text>'
    for ms, label in _TICKS.items():
        yield f'<path d="M{_x(ms)} {_TOP - 6}V{bottom}" stroke="#c9ced6"/>'
        yield f'<text x="{_x(ms)}" y="{bottom + 16}" text-anchor="middle">{label}</text>'
    for at, (name, times) in enumerate(rows):
        y = _TOP + _ROW * at + 10
        yield f'<text x="{_LEFT - 12}" y="{y + 4}" text-anchor="end">{name}</text>'
        yield f'<path d="M{_LEFT} {y}h{_WIDTH}" stroke="#eceef1"/>'
        # Different sizes, so that equal figures do not hide each other.
        for ms, (_, colour), radius in zip(
            times[1:] + times[:1], _ROUTERS[1:] + _ROUTERS[:1], (7, 5, 5), strict=True
        ):
            yield f'<circle cx="{_x(ms)}" cy="{y}" r="{radius}" fill="{colour}"/>'


def first_token_chart(results: Results) -> str:
    rows = [
        (workload, [int(runs[name, 1]["p90_ms"]) for name, _ in _ROUTERS])
        for workload, runs in results.items()
    ]
    bottom = _TOP + _ROW * len(rows)
    size = f'width="{_LEFT + _WIDTH + 20}" height="{bottom + 28}"'
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    )
    ground = '<rect width="100%" height="100%" rx="6" fill="#fff"/>'
    return "\n".join([head, ground, *_shapes(rows, bottom), "</svg>\n"])
