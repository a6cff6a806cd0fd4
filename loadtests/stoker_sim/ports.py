"""Find free ports on loopback."""

import random
import socket
from contextlib import ExitStack, suppress


def free_ports(count: int, adjacent: bool = False) -> list[int]:
    """Ports below the range that outgoing connections take theirs from."""
    choose = random.SystemRandom()
    while True:
        first = choose.randrange(12_000, 30_000)
        ports = (
            range(first, first + count) if adjacent else choose.sample(range(12_000, 30_000), count)
        )
        with ExitStack() as stack, suppress(OSError):
            for port in ports:
                stack.enter_context(socket.socket()).bind(("127.0.0.1", port))
            return list(ports)
