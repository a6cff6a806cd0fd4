import asyncio
import shutil
import signal
import subprocess
import sys

import psutil
import pytest

from stoker_bench.processes import STOKER, Process, fetch
from stoker_sim.ports import free_ports
from tests.support import CHAT, chat, until

pytestmark = pytest.mark.process


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


async def start_router(bed, command, replica):
    port, admin = free_ports(2)
    flags = ["--port", port, "--prometheus-port", admin, "--shutdown-delay-secs", 0]
    process = bed.enter_context(
        Process("router", [*command, "router", *flags, "--worker-urls", replica.url])
    )
    await asyncio.to_thread(process.wait_for, f"http://127.0.0.1:{admin}/readyz")
    return process, bed.direct(f"http://127.0.0.1:{port}"), bed.direct(f"http://127.0.0.1:{admin}")


async def test_sigterm_lets_a_stream_finish_and_then_exits_cleanly(bed):
    (replica,) = await bed.replicas()
    process, client, admin = await start_router(bed, STOKER, replica)
    replica.faults.pause_after = 1
    async with client.open(CHAT, chat(stream=True, max_tokens=50)) as response:
        process.child.send_signal(signal.SIGTERM)
        await until(lambda: "draining" in process.output())
        assert (await admin.get("/readyz")).status == 503
        replica.resume()
        assert (await response.read()).endswith(b"data: [DONE]\n\n")
    assert await asyncio.to_thread(process.child.wait) == 0
    assert "Traceback" not in process.output()


@pytest.mark.parametrize("flag", ["--tokenizer-path", "--chat-template"])
def test_an_unreadable_file_given_by_flag_is_one_line(flag, tmp_path):
    (tmp_path / "tokenizer.json").write_text("{")
    command = [*STOKER, "router", "--worker-urls", "http://127.0.0.1:1", flag, tmp_path]
    result = subprocess.run(command, capture_output=True, text=True)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 2 and str(tmp_path) in line


@pytest.fixture
def installed(pytestconfig, tmp_path):
    """The command from a wheel, in an environment with nothing else."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    pip = [sys.executable, "-m", "pip", "-q"]
    subprocess.run([*pip, "wheel", "--no-deps", "-w", tmp_path, pytestconfig.rootpath], check=True)
    (wheel,) = tmp_path.glob("*.whl")
    python = tmp_path / "env/bin/python"
    subprocess.run([*pip, "--python", python, "install", "--no-compile", wheel], check=True)
    yield tmp_path / "env/bin/stoker"
    shutil.rmtree(tmp_path / "env")


@pytest.mark.timeout(600)
async def test_the_wheel_serves_outside_the_checkout(bed, installed, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    _, client, _ = await start_router(bed, [installed], *await bed.replicas())
    assert (await client.post(chat())).json["choices"][0]["message"]["content"]
    bench = [
        installed,
        "bench",
        "compare",
        "--virtual",
        "--workloads",
        "unique",
        "--requests",
        "20",
    ]
    await asyncio.to_thread(subprocess.run, bench, check=True)
    assert "unique" in (tmp_path / "stoker-report.html").read_text()


async def test_the_demo_falls_back_to_simulated_replicas_and_leaves_nothing_behind():
    port, admin = free_ports(2)
    env = {"PORT": str(port), "ADMIN_PORT": str(admin), "STOKER_ENGINE_DIR": "/dev/null/engine"}
    with Process("the demo", [sys.executable, "-m", "scripts.demo"], env) as demo:
        demo.wait_until(lambda: "Ctrl-C" in demo.output())
        assert "simulated replicas" in demo.output() and demo.output().count("tokens cached") == 3
        assert fetch(f"http://127.0.0.1:{port}/v1/models")
        children = psutil.Process(demo.child.pid).children(recursive=True)
        demo.child.send_signal(signal.SIGINT)
        assert demo.child.wait() == 0
        assert len(children) == 3  # the replicas, the router, and its child that checks schemas
        await until(lambda: all(map(has_ended, children)))


async def test_a_router_that_runs_out_of_files_says_so_and_keeps_its_replicas(bed):
    (replica,) = await bed.replicas()
    process, client, _admin = await start_router(bed, STOKER, replica)
    psutil.Process(process.child.pid).rlimit(psutil.RLIMIT_NOFILE, (200, 200))
    replica.faults.pause_after = 0
    sends = [asyncio.create_task(client.post(chat(f"number {n}"))) for n in range(150)]
    await until(lambda: len(replica.generations) + sum(send.done() for send in sends) == 150)
    replica.resume()
    replies = [
        r for r in await asyncio.gather(*sends, return_exceptions=True) if hasattr(r, "status")
    ]
    assert {r.json["error"]["code"] for r in replies if r.status != 200} <= {"router_overloaded"}
    assert 0 < sum(reply.status == 200 for reply in replies) < 150
    assert "unreachable" not in process.output()
