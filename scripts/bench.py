"""`make bench`: run the commands of docs/benchmarks.md, and write their tables into it."""

import argparse
import os
import re
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import partial
from itertools import groupby
from pathlib import Path

import psutil

from scripts.figure import write_results
from stoker_bench.tables import Table, as_markdown, read_tables

ROOT = Path(__file__).parents[1]
_PAGE, _OUTPUT = ROOT / "docs/benchmarks.md", ROOT / "build/bench"
_BLOCK = re.compile(
    r"(?P<head><!-- make bench ONLY=(?P<name>[\w-]+) -->\n```sh\n(?P<commands>.*?)```\n)"
    r".*?(?=<!-- end -->)",
    re.DOTALL,
)
_QUIET_PERCENT, _LOOKS = 10, 20
#: These mostly sleep, and no figure of theirs turns on a millisecond, so they share the machine.
_SLEEPY, _AT_ONCE = ("agents-processes", "rollout-agents", "plan", "warming"), 3

Layout = Callable[[Sequence[Table]], list[Table]]


def keeping(*columns: str) -> Layout:
    """One table with the rows of all, and only their first column and these."""

    def lay_out(tables: Sequence[Table]) -> list[Table]:
        rows = [
            [row[0], *(row[table.columns.index(name)] for name in columns)]
            for table in tables
            for row in table.rows
        ]
        return [Table("", [tables[0].columns[0], *columns], rows)]

    return lay_out


def side_by_side(*figures: str) -> Layout:
    """For each figure, a table with a row for each of the tables and a column for each router."""

    def pivot(tables: Sequence[Table], figure: str) -> Table:
        cells = [
            {row[0].partition(" (")[0]: row[table.columns.index(figure)] for row in table.rows}
            for table in tables
        ]
        routers = list(dict.fromkeys(router for each in cells for router in each))
        rows = [
            [table.title, *(each.get(router, "-") for router in routers)]
            for table, each in zip(tables, cells, strict=True)
        ]
        return Table("", [figure, *routers], rows)

    return lambda tables: [*map(partial(pivot, tables), figures)]


def by_case(table: Table) -> list[Table]:
    """Split rows named `CASE: ROUTER` into a table for each case."""
    named = [[*row[0].rsplit(": ", 1), *row[1:]] for row in table.rows]
    cases = groupby(named, lambda row: row[0])
    return [Table(case, table.columns, [row[1:] for row in rows]) for case, rows in cases]


def with_column(table: Table, other: Table, router: str) -> Table:
    """Add one router's figure from another table of the same rows."""
    at = other.columns.index(router)
    rows = [[*row, more[at]] for row, more in zip(table.rows, other.rows, strict=True)]
    return Table("", [*table.columns, f"{router}: {other.columns[0]}"], rows)


def _agents(tables: Sequence[Table]) -> list[Table]:
    turns, p99 = side_by_side("turns a minute", "p99, s")(tables)
    return [with_column(with_column(turns, p99, "stoker"), p99, "paced")]


def _overhead(tables: Sequence[Table]) -> list[Table]:
    cases = [case for table in tables for case in by_case(table)]
    cpu, ratio, rss = side_by_side("CPU us/request", "x smg", "RSS MiB")(cases)
    return [with_column(with_column(cpu, ratio, "stoker"), rss, "stoker")]


def _spare(tables: Sequence[Table]) -> list[Table]:
    (table,) = keeping("x alone", "answer x alone", "% of idle")(tables)
    columns = ["load: batch", "first token, x alone", *table.columns[2:]]
    return [Table("", columns, [row for row in table.rows if row[1] != "-"])]


def _warming(tables: Sequence[Table]) -> list[Table]:
    (table,) = keeping("cold hit %", "warmed hit %")(tables)
    return [table._replace(rows=[row for row in table.rows if not row[0].startswith("replica")])]


_ROLLOUT = "histories lost for each conversation", "p95 ms before", "p95 ms during", "rollout s"
_AGENTS = "turns a minute", "hit %", "first token p50, s"
_PLAN = "replicas", "turns a minute", "hit %", "first token p90"
#: A block that is not here gets its tables as they were printed.
LAYOUTS: dict[str, Layout] = {
    "compare": lambda _: [],  # `make generate` writes it, from the reports
    "agents": _agents,
    "agents-routers": keeping(*_AGENTS, "p99, s", "refused %", "held %"),
    "agents-processes": keeping(*_AGENTS, "p90, s", "p99, s", "refused %"),
    "small-agents": side_by_side("batch"),
    "training": side_by_side("step in s"),
    "rollout": keeping(*_ROLLOUT),
    "rollout-agents": keeping(*_ROLLOUT),
    "warming": _warming,
    "overhead": _overhead,
    "flood": keeping("quiet failed", "p90 ms alone", "p90 ms flooded", "both %"),
    "plan": keeping(*_PLAN),
    "plan-engine": keeping(*_PLAN),
    "spare": _spare,
    "spare-processes": _spare,
}


def commands_in(page: str) -> dict[str, list[str]]:
    blocks = _BLOCK.finditer(page)
    return {each["name"]: each["commands"].replace("\\\n", "").splitlines() for each in blocks}


def with_tables(page: str, name: str, printed: str) -> str:
    """The page, with the tables of one block replaced by those in what its commands printed."""
    if not (tables := read_tables(printed)):
        raise ValueError(f"the commands of {name} printed no table")
    text = "".join(f"\n{as_markdown(table)}" for table in LAYOUTS.get(name, list)(tables))
    return _BLOCK.sub(lambda each: each["head"] + text if each["name"] == name else each[0], page)


def in_groups(names: Sequence[str]) -> list[list[str]]:
    """The blocks of a group run side by side."""
    sleepy = [name for name in _SLEEPY if name in names]
    return [[name] for name in names if name not in sleepy] + [sleepy] * bool(sleepy)


def measure_group(
    group: Sequence[str], measure: Callable[[str], str], write: Callable[[str, str], None]
) -> list[str]:
    """Write each block as it ends, and return those whose commands failed."""
    failed = []
    with ThreadPoolExecutor(_AT_ONCE) as threads:
        names = {threads.submit(measure, name): name for name in group}
        for done in as_completed(names):
            try:
                write(names[done], done.result())
            except subprocess.CalledProcessError:
                failed.append(names[done])
    return failed


def _wait_for_quiet() -> None:
    if not any(psutil.cpu_percent(3) < _QUIET_PERCENT for _ in range(_LOOKS)):
        sys.exit("Other work keeps this machine busy, and would spoil the figures.")


def _run(command: str, corpus: Path) -> str:
    print(time.strftime("%H:%M"), command, file=sys.stderr)
    program, *words = (str(corpus) if word == "DIR" else word for word in shlex.split(command))
    return subprocess.check_output(
        [Path(sys.executable).with_name(program), *words],
        cwd=_OUTPUT,
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        text=True,
    )


def _write(name: str, printed: str) -> None:
    _PAGE.write_text(with_tables(_PAGE.read_text(), name, printed))
    if name == "compare":
        write_results(ROOT / "docs/first-token.csv", sorted(_OUTPUT.glob("compare*.json")))
    elif name == "agents":
        shutil.copy(_OUTPUT / "agents.svg", ROOT / "docs")


def main() -> None:
    commands = commands_in(_PAGE.read_text())
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help=f"of {', '.join(commands)}; all if not given")
    names = parser.parse_args().only or list(commands)
    if unknown := set(names) - commands.keys():
        parser.error(f"the page has no block named {', '.join(sorted(unknown))}")
    if not (corpus := os.environ.get("STOKER_CORPUS")):
        parser.error("STOKER_CORPUS must name the folder of public traces")
    _OUTPUT.mkdir(parents=True, exist_ok=True)

    def measure(name: str) -> str:
        printed = "".join(_run(command, Path(corpus).resolve()) for command in commands[name])
        (_OUTPUT / f"{name}.txt").write_text(printed)
        return printed

    failed = []
    for group in in_groups(names):
        if any("--virtual" not in command for name in group for command in commands[name]):
            _wait_for_quiet()
        failed += measure_group(group, measure, _write)
    if failed:
        sys.exit(f"These failed, and keep their old tables: {', '.join(failed)}")


if __name__ == "__main__":
    main()
