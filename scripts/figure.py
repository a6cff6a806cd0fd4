"""docs/first-token.svg, from the table in docs/benchmarks.md."""

import math
import re
from collections.abc import Iterator

_ROUTERS = (("Stoker", "#2a9d6f"), ("smg", "#e69f22"), ("sglang-router", "#3d8bdb"))
_LEFT, _WIDTH, _TOP, _ROW = 100, 600, 64, 24
_LEAST_MS, _MOST_MS = 40, 50_000
_TICKS = {100: "100 ms", 1000: "1 s", 10_000: "10 s"}


def _rows(page: str) -> Iterator[tuple[str, list[int]]]:
    table = page.partition("| p90 first token, ms |")[2].partition("\n\n")[0]
    for line in table.splitlines()[2:]:
        name, _, stoker, _, smg, sglang, _ = (cell.strip() for cell in line.strip("|").split("|"))
        firsts = (re.split(r"[^\d,]", cell)[0] for cell in (stoker, smg, sglang))
        yield name, [int(first.replace(",", "")) for first in firsts]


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


def first_token_chart(page: str) -> str:
    rows = list(_rows(page))
    bottom = _TOP + _ROW * len(rows)
    size = f'width="{_LEFT + _WIDTH + 20}" height="{bottom + 28}"'
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    )
    ground = '<rect width="100%" height="100%" rx="6" fill="#fff"/>'
    return "\n".join([head, ground, *_shapes(rows, bottom), "</svg>\n"])
