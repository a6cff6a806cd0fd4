"""Tell a client that has only finished sending from one that has gone.

Both send the same FIN. They differ once something is written: a socket that is gone answers with a
reset. Nothing reads from the connection any more, so the reset has to be looked for.
"""

import asyncio
import socket

# The reset takes one round trip. The pause between looks doubles up to the longest, which is how
# long an engine may work for a client that leaves later.
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.002, 1.0


def abort_when_reset(transport: asyncio.Transport, pause: float = _FIRST_PAUSE_SECONDS) -> None:
    """Call after writing to a client that has sent its FIN."""
    if transport.is_closing():
        return
    if transport.get_extra_info("socket").getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
        transport.abort()
    else:
        longer = min(2 * pause, _LONGEST_PAUSE_SECONDS)
        asyncio.get_running_loop().call_later(pause, abort_when_reset, transport, longer)
