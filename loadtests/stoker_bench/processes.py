"""Child processes that end with the block that started them."""

import os
import signal
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Self

import psutil

from stoker.errors import StokerError

STOKER = (sys.executable, "-m", "stoker_cli")
#: `urlopen` without the shell's proxy settings, which do not apply to loopback.
open_local = urllib.request.build_opener(urllib.request.ProxyHandler({})).open


def fetch(url: str) -> bytes | None:
    """The body, or None for any failure."""
    try:
        with open_local(url, timeout=5) as answer:
            return bytes(answer.read())
    except urllib.error.HTTPError as error:
        error.close()
    except OSError:
        pass
    return None


class Process:
    """Runs in a process group of its own, so that its children end with it."""

    def __init__(self, name: str, command: Sequence[object], env: Mapping[str, str] = {}) -> None:
        self.name = name
        self._killed = False
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        # Settings meant for the user's own router must not reach the ones started here.
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("STOKER_")}
        try:
            self.child = subprocess.Popen(
                [str(word) for word in command],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=subprocess.STDOUT,
                env=inherited | dict(env),
                process_group=0,
            )
        except OSError as error:
            self._log.close()
            raise StokerError(f"cannot start {name} ({command[0]}): {error.strerror}") from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
        self._log.close()

    def kill(self) -> None:
        if not self._killed:  # by a second time, the id could be another's
            self._killed = True
            with suppress(ProcessLookupError):
                os.killpg(self.child.pid, signal.SIGKILL)
        self.child.wait()

    def output(self) -> str:
        # The child shares the file's offset, and would move it between a seek and a read.
        log = self._log.fileno()
        return os.pread(log, os.fstat(log).st_size, 0).decode(errors="replace")

    def wait_until(self, condition: Callable[[], object], seconds: float = 60) -> None:
        deadline = time.monotonic() + seconds
        while not condition():
            ended = self.child.poll() is not None
            if ended or time.monotonic() > deadline:
                what = "ended" if ended else f"was not ready after {seconds:.0f} s"
                tail = "\n".join(self.output().strip().splitlines()[-8:])
                raise StokerError(f"{self.name} {what}:\n{tail}")
            time.sleep(0.05)

    def wait_for(self, url: str, seconds: float = 60) -> None:
        self.wait_until(lambda: fetch(url) is not None, seconds)

    def cpu_seconds(self) -> float:
        """User and system time of all its threads."""
        times = psutil.Process(self.child.pid).cpu_times()
        return times.user + times.system

    def rss_mib(self) -> float:
        return float(psutil.Process(self.child.pid).memory_info().rss / 2**20)
