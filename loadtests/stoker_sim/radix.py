"""A radix cache that evicts whole leaves, least recently used first, as the engine's does."""

import heapq
from bisect import bisect_left
from dataclasses import dataclass, field
from itertools import count

from xxhash import xxh3_64_intdigest

from stoker.prompts.blocks import TOKEN_BYTES, unpack
from stoker.wire.kv_events import AllBlocksCleared, BlockRemoved, BlockStored, KvEvent


@dataclass(slots=True, eq=False)
class Node:
    parent: "Node | None"
    tokens: bytes
    #: One for each page; kept only when events are published.
    hashes: list[int]
    children: dict[bytes, "Node"] = field(default_factory=dict)
    used: int = 0
    locks: int = 0


class RadixCache:
    """Prompts are packed token ids; sizes are in tokens."""

    def __init__(self, capacity: int, page_size: int = 1, publishes: bool = False) -> None:
        self.capacity = capacity
        self.size = 0
        self.locked = 0
        self.events: list[KvEvent] = []
        self._page_size = page_size
        self._page = page_size * TOKEN_BYTES
        self._publishes = publishes
        self._roots: dict[tuple[str, str], Node] = {}
        self._clock = count(1)
        self._leaves: list[tuple[int, int, Node]] = []

    def match(self, tokens: bytes, namespace: tuple[str, str] = ("", "")) -> tuple[Node, int]:
        """The deepest cached node and the tokens up to its end. `namespace` is salt, extra key."""
        node = self._roots.get(namespace) or self._roots.setdefault(namespace, Node(None, b"", []))
        now, at = next(self._clock), 0
        while child := node.children.get(tokens[at : at + self._page]):
            if not tokens.startswith(child.tokens, at):
                child = self._split(child, self._common_bytes(child.tokens, tokens, at))
            child.used = now
            at += len(child.tokens)
            node = child
        self._offer(node)
        return node, at // TOKEN_BYTES

    def insert(self, tokens: bytes, namespace: tuple[str, str] = ("", "")) -> Node:
        parent, known = self.match(tokens, namespace)
        new = tokens[known * TOKEN_BYTES : len(tokens) - len(tokens) % self._page]
        if not new:
            return parent
        leaf = parent.children[new[: self._page]] = Node(parent, new, [], used=next(self._clock))
        self.size += len(new) // TOKEN_BYTES
        self._offer(leaf)
        if self._publishes:
            self._announce(parent, leaf, namespace[0])
        return leaf

    def lock(self, node: Node, change: int = 1) -> None:
        """A locked node and its ancestors cannot be evicted."""
        leaf = node
        while node.parent:
            was_locked = node.locks > 0
            node.locks += change
            self.locked += ((node.locks > 0) - was_locked) * len(node.tokens) // TOKEN_BYTES
            node = node.parent
        self._offer(leaf)

    def shrink_to(self, size: int) -> None:
        while self.size > size and self._leaves:
            used, _, leaf = heapq.heappop(self._leaves)
            parent = leaf.parent
            if parent is None or leaf.children or leaf.locks or leaf.used != used:
                continue
            del parent.children[leaf.tokens[: self._page]]
            leaf.parent = None
            self.size -= len(leaf.tokens) // TOKEN_BYTES
            self._offer(parent)
            if self._publishes:
                self.events.append(BlockRemoved(leaf.hashes))
            leaf.tokens = b""

    def clear(self) -> None:
        self._roots.clear()
        self._leaves.clear()
        self.size = self.locked = 0
        if self._publishes:
            self.events.append(AllBlocksCleared())

    def _offer(self, node: Node) -> None:
        if node.parent and not node.children and not node.locks:
            heapq.heappush(self._leaves, (node.used, next(self._clock), node))
            if len(self._leaves) > 4096 + 2 * self.size // self._page_size:
                current = {entry[2]: entry for entry in self._leaves if entry[0] == entry[2].used}
                self._leaves = sorted(entry for entry in current.values() if entry[2].parent)

    def _common_bytes(self, edge: bytes, tokens: bytes, at: int) -> int:
        def differs(pages: int) -> bool:
            return not tokens.startswith(edge[: (pages + 1) * self._page], at)

        return bisect_left(range(len(edge) // self._page), True, key=differs) * self._page

    def _split(self, node: Node, at: int) -> Node:
        assert node.parent
        pages = at // self._page
        head = Node(node.parent, node.tokens[:at], node.hashes[:pages], locks=node.locks)
        node.parent.children[head.tokens[: self._page]] = head
        node.parent, node.tokens, node.hashes = head, node.tokens[at:], node.hashes[pages:]
        head.children[node.tokens[: self._page]] = node
        return head

    def _announce(self, parent: Node, leaf: Node, salt: str) -> None:
        # Readers treat page hashes as opaque, so a faster hash stands in for the engine's SHA-256.
        parent_hash = parent.hashes[-1] if parent.hashes else None
        digest = xxh3_64_intdigest(salt.encode()) if parent_hash is None else parent_hash
        for at in range(0, len(leaf.tokens), self._page):
            digest = xxh3_64_intdigest(leaf.tokens[at : at + self._page], digest) >> 1
            leaf.hashes.append(digest)
        self.events.append(
            BlockStored(
                leaf.hashes.copy(),
                parent_hash,
                [*unpack(leaf.tokens)],
                self._page_size,
                cache_salt=salt or None,
            )
        )
