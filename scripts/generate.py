"""Rewrite every generated file.

Helm reads nothing outside a chart, so the CRD, the dashboards and the alert rules are stored
there. manifests/crd.yaml and the files in dashboards/ are links to them.
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path

from scripts import protobuf, reference, schemas
from scripts.figure import first_token_chart, read_results, with_tables
from stoker_dashboards.build import dashboards

ROOT = Path(__file__).parents[1]
INSTALL = "manifests/install/stoker.yaml"
DASHBOARDS = "charts/stoker/files/dashboards"


def from_code() -> dict[str, str]:
    results = read_results(ROOT / "docs/first-token.csv")
    return {
        **protobuf.compiled(ROOT),
        "docs/reference.md": reference.page(),
        "docs/first-token.svg": first_token_chart(results),
        "docs/benchmarks.md": with_tables((ROOT / "docs/benchmarks.md").read_text(), results),
        "charts/stoker/values.yaml": schemas.values_file(),
        "charts/stoker/values.schema.json": schemas.values_schema(),
        "charts/stoker/crds/schemaregistry.yaml": schemas.crd(),
        "charts/stoker/crds/modeladapter.yaml": schemas.adapter_crd(),
    } | {
        f"{DASHBOARDS}/{name}.json": json.dumps(dashboard, indent=1, sort_keys=True) + "\n"
        for name, dashboard in dashboards().items()
    }


def rendered_install(helm: str) -> str:
    flags = "--namespace stoker --skip-tests --values manifests/install/values.yaml"
    command = [helm, "template", "stoker", "charts/stoker", *flags.split()]
    text = subprocess.check_output(command, cwd=ROOT, text=True)
    return schemas.GENERATED + "".join(f"{line}\n" for line in text.splitlines() if line.strip())


def find_tool(name: str) -> str | None:
    """On PATH, or among the test cluster's tools."""
    return shutil.which(name) or shutil.which(Path.home() / ".cache/stoker-bed/conda/bin" / name)


def main() -> None:
    for name, text in from_code().items():
        (ROOT / name).parent.mkdir(exist_ok=True)
        (ROOT / name).write_text(text)
    if not (helm := find_tool("helm")):
        sys.exit(f"{INSTALL} needs helm")
    (ROOT / INSTALL).write_text(rendered_install(helm))


if __name__ == "__main__":
    main()
