"""A replica's KV memory, which running requests share with the prefix cache."""

from dataclasses import dataclass
from typing import NamedTuple

from stoker.prompts.blocks import TOKEN_BYTES
from stoker_sim.checkpoints import Checkpoint
from stoker_sim.hardware import Hardware
from stoker_sim.radix import Namespace, Node, RadixCache


@dataclass(slots=True)
class Allocation:
    """What one request holds: a locked prefix in the tree, and its own tokens after that."""

    node: Node | None = None
    own: int = 0


class Hit(NamedTuple):
    """What the cache has of a prompt."""

    #: Ends the prefix that can be reused from the GPU.
    node: Node
    #: The tokens that can be reused from any tier.
    tokens: int
    #: Where the prompt leaves the tree. Without a checkpoint there, this is beyond `tokens`.
    branch: int


class Memory:
    """The GPU's pool of tokens, and the host tier that everything cached is written through to."""

    def __init__(self, hardware: Hardware, publishes: bool) -> None:
        def tier(capacity: int, medium: str) -> RadixCache:
            model = hardware.eagle, hardware.image_token
            return RadixCache(capacity, hardware.page_size, publishes, medium, *model)

        #: Its `events` has those of both tiers.
        self.gpu = tier(hardware.cache_tokens, "GPU")
        on_host = hardware.host_cache_tokens
        self.host = tier(on_host, "CPU_PINNED") if on_host else None
        self._eagle = hardware.eagle
        self._own = 0

    @property
    def used(self) -> int:
        """What requests hold; evictable cache is left out."""
        return self.gpu.locked + self._own

    @property
    def available(self) -> int:
        return self.gpu.capacity - self.used

    def find(self, tokens: bytes, namespace: Namespace) -> Hit:
        node, branch = self.gpu.match(tokens, namespace)
        node = node.resumable()
        if self.host is None:
            return Hit(node, node.depth, branch)
        on_host, host_branch = self.host.match(tokens, namespace)
        return Hit(node, max(node.depth, on_host.resumable().depth), max(branch, host_branch))

    def load(self, tokens: bytes, namespace: Namespace, hit: Hit) -> Node:
        """Copy the rest of a hit from the host to the GPU."""
        if self.host is None or hit.tokens == hit.node.depth:
            return hit.node
        prefix = tokens[: (hit.tokens + self._eagle) * TOKEN_BYTES]
        return self.gpu.insert(prefix, namespace, self.host.match(prefix, namespace)[0].resume)

    def store(self, tokens: bytes, namespace: Namespace, checkpoint: Checkpoint) -> Node:
        length, resume = checkpoint
        prefix = tokens[: length * TOKEN_BYTES]
        node = self.gpu.insert(prefix, namespace, resume)
        if self.host:
            self.host.insert(prefix, namespace, resume)
            self.host.shrink_to(self.host.capacity)
            self.gpu.events += self.host.events
            self.host.events.clear()
        return node

    def hold(self, allocation: Allocation, node: Node | None, tokens: int) -> None:
        """A request now holds `tokens` in all, of which those up to `node` are in the tree."""
        if node is not allocation.node:
            if node:
                self.gpu.lock(node)
            if allocation.node:
                self.gpu.lock(allocation.node, -1)
            allocation.node = node
        self.grow(allocation, tokens - (node.depth if node else 0) - allocation.own)

    def grow(self, allocation: Allocation, tokens: int) -> None:
        allocation.own += tokens
        self._own += tokens

    def evict(self) -> None:
        """Make room for what requests hold."""
        self.gpu.shrink_to(self.gpu.capacity - self._own)

    def clear(self) -> None:
        self.gpu.clear()
        if self.host:
            self.host.clear()
            self.host.events.clear()  # the engine sends one event for all tiers
