"""`stoker usage`"""

import asyncio
import csv
import json
import re
import sys
from argparse import Namespace
from datetime import date

import msgspec

from stoker.errors import StokerError
from stoker.ledger.rows import NAMES, Counts, Report, Row, days_between, summed
from stoker.ledger.store import LedgerStore
from stoker.runtime.redis import connect, disconnect
from stoker_cli.admin_port import call_admin
from stoker_cli.terminal import Terminal, visible

#: What a spreadsheet would take for a formula, a number, a date or a truth value.
_NOT_TEXT = re.compile(
    r"(?!\([a-z ]+\)$)[^a-z].*|true|false"
    r"|(jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|sep(t|tember)?"
    r"|oct(ober)?|(nov|dec)(ember)?)[-/. ]*\d[-/., \d]*",
    re.IGNORECASE,
)


def run(arguments: Namespace) -> None:
    by = _grouping(arguments.by)
    report = _read(arguments, days_between(arguments.since, arguments.until))
    wanted = {name: values for name in ("tenant", "model") if (values := getattr(arguments, name))}
    rows = (row for row in report.rows if all(row[name] in wanted[name] for name in wanted))
    report.rows = summed(rows, by)
    if arguments.json:
        print(json.dumps(msgspec.to_builtins(report), indent=2))
    elif arguments.csv:
        _write_csv([*by, *Counts._fields], report.rows)
    else:
        _show(by, report)


def _grouping(words: list[str] | None) -> list[str]:
    given = set(" ".join(words or NAMES).lower().replace(",", " ").split())
    if unknown := given - set(NAMES):
        raise StokerError(f"--by takes {', '.join(NAMES)}, not {min(unknown)!r}")
    return [name for name in NAMES if name in given]


def _read(arguments: Namespace, days: list[date]) -> Report:
    if arguments.redis_url and not arguments.url:
        return asyncio.run(_read_redis(arguments.redis_url, days))
    url = (arguments.url or "http://127.0.0.1:29000").rstrip("/")
    target = f"usage.json?since={days[0]}&until={days[-1]}"
    body = call_admin(url, arguments.admin_token, "GET", target, "give --url or --redis-url")
    try:
        return msgspec.json.decode(body, type=Report)
    except msgspec.DecodeError:
        raise StokerError(f"{url} sent no usage; is it a router's admin port?") from None


async def _read_redis(url: str, days: list[date]) -> Report:
    redis = connect(url)
    try:
        return await LedgerStore(redis).report(days)
    finally:
        await disconnect(redis)


def _write_csv(columns: list[str], rows: list[Row]) -> None:
    writer = csv.writer(sys.stdout, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerow(columns)
    for row in rows:
        writer.writerow(row[name] if name == "day" else _as_text(row[name]) for name in columns)


def _as_text(cell: str | int) -> str | int:
    if isinstance(cell, int):
        return cell
    return f"'{cell}" if _NOT_TEXT.fullmatch(cell := visible(cell)) else cell


def _show(by: list[str], report: Report) -> None:
    terminal, period = Terminal(), f"from {report.since} to {report.until}, in UTC"
    if not report.rows:
        terminal.say(f"No usage {period}.")
        return
    terminal.say(f"Usage {period}", "bold")
    rows = [list(row.values()) for row in report.rows]
    if by and len(rows) > 1:
        (total,) = summed(report.rows, ())
        rows.append(["total", *[""] * (len(by) - 1), *total.values()])
    terminal.table([*by, *(f"#{name.partition('_')[0]}" for name in Counts._fields)], rows)
