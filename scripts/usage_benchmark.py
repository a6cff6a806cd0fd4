"""Measure the memory and the CPU of `stoker usage --csv`, and of the router that serves it.

python -m scripts.usage_benchmark --days 1 2 4
"""

import argparse
import asyncio
import subprocess
import urllib.request
from datetime import date, timedelta
from pathlib import Path

import psutil

from stoker.ledger.rows import Account, Counts
from stoker.ledger.store import LedgerStore
from stoker.ledger.writer import LedgerWriter
from stoker.runtime.redis import connect, disconnect
from stoker_bench.processes import STOKER, Process
from stoker_bench.redis_server import RedisServer
from stoker_sim.ports import free_ports

FIRST = date(2028, 1, 1)


async def fill(url: str, days: int, rows: int) -> int:
    """Returns the bytes that Redis then uses."""
    redis = connect(url)
    writer = LedgerWriter(LedgerStore(redis), retention_days=1)
    for day in range(days):
        for row in range(rows):
            account = Account(f"team-{row // 10}", "Qwen/Qwen3-8B", f"adapter-{row % 10}")
            counts = Counts(row + 1, 9000 + row, 6000, 800, 0, 0, 2_040_000 + row, 1_620_000)
            writer.add(FIRST + timedelta(day), account, counts)
        await writer.save()
    memory = await redis.info("memory")
    await disconnect(redis)
    return int(memory["used_memory"])


def peak_mib(pid: int) -> int:
    """0 once the process has ended."""
    _, _, rest = Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")
    return int(rest.split()[0]) // 1024 if rest else 0


def cpu_seconds(pid: int) -> float:
    return sum(psutil.Process(pid).cpu_times()[:2])


def read_csv(*flags: str) -> tuple[int, int, float]:
    """The rows that the command prints, its peak memory and its CPU time."""
    lines = peak = 0
    with subprocess.Popen([*STOKER, "usage", "--csv", *flags], stdout=subprocess.PIPE) as command:
        assert command.stdout
        while piece := command.stdout.read(2**16):
            lines, peak = lines + piece.count(b"\n"), max(peak, peak_mib(command.pid))
        seconds = cpu_seconds(command.pid)
    assert command.returncode == 0
    return lines - 1, peak, seconds


def measure(redis_url: str, days: int) -> None:
    """Each length gets a new router, so that its peak is its own."""
    port, admin_port = free_ports(2)
    url, last = f"http://127.0.0.1:{admin_port}", FIRST + timedelta(days - 1)
    flags = ["--port", port, "--prometheus-port", admin_port, "--redis-url", redis_url]
    with Process("router", [*STOKER, "router", *flags]) as router:
        router.wait_for(f"{url}/readyz")
        at_rest, to_start = peak_mib(pid := router.child.pid), cpu_seconds(pid)
        rows, command, seconds = read_csv("--url", url, f"--since={FIRST}", f"--until={last}")
        seconds += cpu_seconds(pid) - to_start
        with urllib.request.urlopen(f"{url}/usage.json?since={FIRST}&until={last}") as whole:
            while whole.read(2**20):
                pass
        more = peak_mib(pid) - at_rest
    print(f"| {days} | {rows:,} | {seconds:.0f} s | {command} MiB | {more} MiB |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--days", type=int, nargs="+", default=[1, 2, 4])
    parser.add_argument("--rows", type=int, default=100_000, help="in each day")
    flags = parser.parse_args()
    with RedisServer() as redis:
        used = asyncio.run(fill(redis.url, longest := max(flags.days), flags.rows))
        print(f"A day takes {used / longest / 2**20:.0f} MiB in Redis.\n")
        print("| Days | Rows | CPU of both | The command's memory | The router's, above rest |")
        print("|---|---|---|---|---|")
        for days in flags.days:
            measure(redis.url, days)


if __name__ == "__main__":
    main()
