from subprocess import CalledProcessError

import pytest

from scripts import bench
from stoker_bench.tables import Table, print_tables

PAGE = """Before.

<!-- make bench ONLY=agents -->
```sh
stoker bench agents \\
    --virtual
```

| old |
|---|
<!-- end -->

<!-- make bench ONLY=scale -->
```sh
stoker bench scale
```
<!-- end -->
After.
"""
COLUMNS = ["router", "turns a minute", "p99, s", "refused %"]


def printed(capsys, *tables):
    print_tables(tables)
    return capsys.readouterr().out + "A line on the method.\n"


def test_each_block_names_its_commands():
    assert {name: [*map(str.split, lines)] for name, lines in bench.commands_in(PAGE).items()} == {
        "agents": [["stoker", "bench", "agents", "--virtual"]],
        "scale": [["stoker", "bench", "scale"]],
    }


def test_a_block_gets_what_was_printed_and_the_rest_of_the_page_stays(capsys):
    table = Table("A fleet", ["", "p90"], [["stoker", "1,000 ±2"]])
    page = bench.with_tables(PAGE, "scale", printed(capsys, table))
    added = "bench scale\n```\n\n|  | p90 |\n|---|---|\n| stoker | 1,000 ±2 |\n"
    assert page == PAGE.replace("bench scale\n```\n", added)


def test_routers_stand_side_by_side_whatever_their_settings(capsys):
    few = Table("24 users", COLUMNS, [["stoker", "31", "2", "0"], ["paced (8 s)", "30", "3", "0"]])
    many = Table("96 users", COLUMNS, [["paced (60 s)", "66", "9", "1"]])
    page = bench.with_tables(PAGE, "agents", printed(capsys, few, many))
    assert "| old |" not in page and "| turns a minute | stoker | paced |" in page
    assert "| 24 users | 31 | 30 | 2 | 3 |\n| 96 users | - | 66 | - | 9 |\n" in page


def test_rows_that_name_a_case_are_gathered_by_it():
    rows = [["1k: stoker", "6"], ["1k: smg", "4"], ["8k: stoker", "11"]]
    (table,) = bench.side_by_side("CPU")(bench.by_case(Table("", ["", "CPU"], rows)))
    assert table[1:] == (["CPU", "stoker", "smg"], [["1k", "6", "4"], ["8k", "11", "-"]])


def test_stokers_ratio_and_memory_follow_each_routers_cpu():
    columns = ["", "CPU us/request", "x smg", "RSS MiB"]
    rows = [["1k: smg", "400", "1.00", "140"], ["1k: stoker", "600", "1.50", "180"]]
    (table,) = bench.LAYOUTS["overhead"]([Table("", columns, rows)])
    assert table.rows == [["1k", "400", "600", "1.50", "180"]]


def test_only_blocks_that_mostly_sleep_share_the_machine():
    names = ["plan", "overhead", "agents-processes", "flood"]
    assert bench.in_groups(names) == [["overhead"], ["flood"], ["agents-processes", "plan"]]
    assert bench.in_groups(["flood"]) == [["flood"]]


def test_a_failed_block_keeps_no_other_out_of_the_page():
    def measure(name):
        if name == "plan":
            raise CalledProcessError(1, name)
        return f"the table of {name}"

    written = {}
    assert bench.measure_group(["plan", "warming"], measure, written.__setitem__) == ["plan"]
    assert written == {"warming": "the table of warming"}


def test_a_command_that_prints_no_table_erases_none():
    with pytest.raises(ValueError, match="agents printed no table"):
        bench.with_tables(PAGE, "agents", "Nothing.\n")


def test_every_layout_has_a_block_in_the_manual():
    page = (bench.ROOT / "docs/benchmarks.md").read_text()
    assert bench.LAYOUTS.keys() <= bench.commands_in(page).keys()
