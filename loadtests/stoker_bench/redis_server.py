"""A real Redis on loopback, for the length of a block."""

import shutil
from contextlib import ExitStack
from typing import Self

from stoker.errors import StokerError
from stoker_bench.processes import Process
from stoker_sim.ports import free_ports


def redis_command(port: int) -> list[object]:
    if not (program := shutil.which("redis-server")):
        raise StokerError("this needs redis-server on PATH")
    return [program, "--bind", "127.0.0.1", "--port", port, "--save", ""]


class RedisServer(ExitStack):
    """A `redis-server` process on a free port."""

    def __init__(self, *flags: object) -> None:
        super().__init__()
        (self.port,) = free_ports(1)
        self.url = f"redis://127.0.0.1:{self.port}"
        self._flags = flags

    def __enter__(self) -> Self:
        self.start()
        return self

    def start(self) -> None:
        """Also starts it again, on the same port, after `process.kill()`."""
        command = [*redis_command(self.port), *self._flags]
        self.process = self.enter_context(Process("Redis", command))
        self.process.wait_until(lambda: "Ready to accept connections" in self.process.output())
