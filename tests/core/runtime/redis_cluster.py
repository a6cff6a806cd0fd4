"""Real Redis servers in cluster mode, on loopback."""

from contextlib import ExitStack, contextmanager

from redis import Redis

from stoker_bench.redis_server import RedisServer
from stoker_sim.ports import free_ports

SLOTS = 16384


def call(server, *command):
    with Redis(port=server.port, host="127.0.0.1") as client:
        return client.execute_command(*command)


def cluster_node(folder, *flags):
    (bus,) = free_ports(1)
    node = RedisServer(
        *("--dir", folder, "--cluster-enabled", "yes", "--cluster-port", bus),
        *("--cluster-config-file", f"{bus}.conf", "--repl-diskless-sync-delay", 0, *flags),
    )
    node.bus = bus
    return node


def is_up(node):
    return call(node, "CLUSTER INFO")["cluster_state"] == "ok"


@contextmanager
def redis_cluster(folder, size, *flags):
    """Primaries with equal shares of the slots."""
    with ExitStack() as stack:
        nodes = [stack.enter_context(cluster_node(folder, *flags)) for _ in range(size)]
        for number, node in enumerate(nodes):
            first, end = number * SLOTS // size, (number + 1) * SLOTS // size
            call(node, "CLUSTER ADDSLOTSRANGE", first, end - 1)
            call(node, "CLUSTER MEET", "127.0.0.1", nodes[0].port, nodes[0].bus)
        nodes[0].process.wait_until(lambda: all(map(is_up, nodes)))
        yield nodes


def owner_of(nodes, key):
    return nodes[call(nodes[0], "CLUSTER KEYSLOT", key) * len(nodes) // SLOTS]
