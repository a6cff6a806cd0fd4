import asyncio
import subprocess
import sys

import pytest

from scripts.generate import ROOT
from stoker_bench.processes import STOKER, Process, fetch
from stoker_sim.ports import free_ports

pytestmark = pytest.mark.process


def check(folder, worker):
    pip = sys.executable, "-m", "pip", "install", "-qq", "--no-deps", "--target", folder
    subprocess.run([*pip, ROOT], check=True)
    env = {"PYTHONPATH": str(folder)}
    where = "import stoker_router, stoker_bench as b; print(stoker_router.__file__, b.__file__)"
    found = subprocess.check_output([sys.executable, "-c", where], env=env, cwd=folder, text=True)
    assert found.count(str(folder)) == 2
    port, admin = free_ports(2)
    flags = "--port", port, "--prometheus-port", admin, "--worker-urls", worker
    with Process("the router", [*STOKER, "router", *flags], env) as router:
        router.wait_for(f"http://127.0.0.1:{port}/health")
        assert b"<title>Stoker" in fetch(f"http://127.0.0.1:{admin}/")
        assert b"/v1/structured" in fetch(f"http://127.0.0.1:{port}/docs")
    flags = "--virtual --workloads chats --requests 40 --repeats 1 --output"
    command = *STOKER, "bench", "compare", *flags.split(), folder / "report"
    with Process("the benchmark", command, env) as bench:
        assert bench.child.wait() == 0, bench.output()
    assert "chats" in (folder / "report.html").read_text()


async def test_the_wheel_holds_its_pages_and_templates(bed, tmp_path):
    (replica,) = await bed.replicas()
    await asyncio.to_thread(check, tmp_path, replica.url)
