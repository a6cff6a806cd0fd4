"""A comparison as JSON, and as one HTML file that needs nothing else."""

from collections.abc import Sequence
from importlib.resources import files

import jinja2
import msgspec

from stoker_bench.compare import Entry
from stoker_bench.tables import by_workload, label, summary_table, workload_table

FORMAT_VERSION = 1


def as_json(method: str, entries: Sequence[Entry]) -> bytes:
    document = {"format": FORMAT_VERSION, "method": method, "entries": entries}
    return msgspec.json.format(msgspec.json.encode(document)) + b"\n"


def as_html(method: str, entries: Sequence[Entry]) -> bytes:
    source = files("stoker_bench").joinpath("report.html").read_text("utf-8")
    template = jinja2.Template(source, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    sections = [(workload_table(group), group) for group in by_workload(entries)]
    summary = summary_table(entries)
    page: str = template.render(method=method, summary=summary, sections=sections, label=label)
    return page.encode()
