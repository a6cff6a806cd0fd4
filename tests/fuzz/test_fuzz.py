import asyncio
import subprocess
import sys
from importlib.util import find_spec

import pytest

from scripts.generate import ROOT
from stoker_bench.environments import install
from tests.conftest import unavailable

pytestmark = pytest.mark.process
LONG = pytest.param(20, id="long", marks=[pytest.mark.long, pytest.mark.timeout(1800)])
RUNS = {"upstream": 6000, "events": 8000, "splice": 20_000, "body": 30_000, "schemas": 3000}


@pytest.mark.parametrize("scale", [pytest.param(1, id="short"), LONG])
@pytest.mark.parametrize("target", [*RUNS, "keys"])
def test_no_input_breaks_a_parser(target, scale, tmp_path):
    if not find_spec("atheris"):
        unavailable("atheris has no build for this platform")
    flags = tmp_path, "-seed=1", f"-runs={RUNS.get(target, 10_000) * scale}"
    command = sys.executable, "-m", "tests.fuzz.targets", target, *flags
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-1500:]


@pytest.fixture(scope="session")
def schemathesis():
    """It pins another version of jsonschema-rs, so it has an environment of its own."""
    return install("schemathesis", "4.32.5").with_name("schemathesis")


@pytest.mark.timeout(900)
@pytest.mark.parametrize("scale", [pytest.param(1, id="short"), LONG])
async def test_no_request_gets_a_500_or_an_answer_that_is_not_described(
    bed, schemathesis, scale, tmp_path
):
    served, _ = await bed.fleet(client_key=("key",))
    await served.admin.post({"type": "string"}, "/v1/schemas/a")
    checks = "not_a_server_error,content_type_conformance,response_schema_conformance"
    flags = f"--checks {checks} --max-examples {15 * scale} --seed 1 --exclude-path /health/stream"
    child = await asyncio.create_subprocess_exec(
        *(schemathesis, "run", f"{served.url}/openapi.json", "-H", "x-api-key: key"),
        *flags.split(),
        cwd=tmp_path,
        stdout=subprocess.PIPE,
    )
    output, _ = await child.communicate()
    assert child.returncode == 0, output.decode()[-6000:]
    assert served.metric("rejected_total", code="invalid_request") > 10
    assert served.metric("requests_total") > 10
