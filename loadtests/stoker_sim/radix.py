"""A radix cache that evicts whole leaves, least recently used first, as the engine's does."""

import heapq
from array import array
from bisect import bisect_left
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import count

from xxhash import xxh3_64_intdigest

from stoker.prompts.blocks import TOKEN_BYTES, unpack
from stoker.wire.kv_events import AllBlocksCleared, BlockRemoved, BlockStored, KvEvent

#: A request's cache salt and extra key. Prompts in different namespaces share nothing.
Namespace = tuple[str, str]
_PAD_ID = 2**61 + 1_000_000


class Resume(Enum):
    """Where in a node a prompt can go on from. Only full attention allows every position."""

    ANYWHERE = auto()
    AT_END = auto()
    NOWHERE = auto()


@dataclass(slots=True, eq=False)
class Node:
    """A run of whole pages that every prompt below it shares."""

    parent: "Node | None"
    tokens: bytes
    #: One for each page; kept only when events are published.
    hashes: list[int]
    #: The tokens from the root to this node's end.
    depth: int = 0
    resume: Resume = Resume.ANYWHERE
    children: dict[bytes, "Node"] = field(default_factory=dict)
    used: int = 0
    locks: int = 0

    def resumable(self) -> "Node":
        """The deepest node, up to this one, that a prompt can go on from."""
        node = self
        while node.parent and node.resume is Resume.NOWHERE:
            node = node.parent
        return node


class RadixCache:
    """One tier of a replica's prefix cache. Prompts are packed token ids; sizes are in tokens."""

    def __init__(
        self,
        capacity: int,
        page_size: int = 1,
        publishes: bool = False,
        medium: str = "GPU",
        bigrams: bool = False,
        image_token: int | None = None,
    ) -> None:
        self.capacity = capacity
        self.size = 0
        self.locked = 0
        self.events: list[KvEvent] = []
        self._page_size = page_size
        self._width = TOKEN_BYTES * (2 if bigrams else 1)
        self._page = page_size * self._width
        self._publishes = publishes
        self._medium = medium
        self._bigrams = bigrams
        self._image_token = image_token
        self._roots: dict[Namespace, Node] = {}
        self._clock = count(1)
        self._leaves: list[tuple[int, int, Node]] = []

    def match(self, tokens: bytes, namespace: Namespace = ("", "")) -> tuple[Node, int]:
        """The deepest cached node and the tokens up to its end."""
        node = self._descend(self._key(tokens), namespace)
        return node, node.depth

    def insert(
        self, tokens: bytes, namespace: Namespace = ("", ""), resume: Resume = Resume.ANYWHERE
    ) -> Node:
        key = self._key(tokens)
        parent = self._descend(key, namespace)
        new = key[parent.depth * self._width : len(key) - len(key) % self._page]
        if not new:
            if parent.resume is Resume.NOWHERE:
                parent.resume = Resume.AT_END
            return parent
        added = len(new) // self._width
        leaf = Node(parent, new, [], parent.depth + added, resume, used=next(self._clock))
        parent.children[new[: self._page]] = leaf
        self.size += added
        self._offer(leaf)
        if self._publishes:
            self._announce(parent, leaf, namespace[0])
        return leaf

    def lock(self, node: Node, change: int = 1) -> None:
        """A locked node and its ancestors cannot be evicted."""
        leaf = node
        while parent := node.parent:
            was_locked = node.locks > 0
            node.locks += change
            self.locked += ((node.locks > 0) - was_locked) * (node.depth - parent.depth)
            node = parent
        self._offer(leaf)

    def shrink_to(self, size: int) -> None:
        while self.size > size and self._leaves:
            used, _, leaf = heapq.heappop(self._leaves)
            parent = leaf.parent
            if parent is None or leaf.children or leaf.locks or leaf.used != used:
                continue
            del parent.children[leaf.tokens[: self._page]]
            leaf.parent = None
            self.size -= leaf.depth - parent.depth
            self._offer(parent)
            if self._publishes:
                self.events.append(BlockRemoved(leaf.hashes, self._medium))
            leaf.tokens = b""

    def clear(self) -> None:
        self._roots.clear()
        self._leaves.clear()
        self.size = self.locked = 0
        if self._publishes:
            self.events.append(AllBlocksCleared())

    def _key(self, tokens: bytes) -> bytes:
        """With bigrams, each token but the last is paired with the next."""
        if not self._bigrams:
            return tokens
        ids = array("I", tokens)
        pairs = ids[1:] * 2
        pairs[0::2], pairs[1::2] = ids[:-1], ids[1:]
        return pairs.tobytes()

    def _descend(self, key: bytes, namespace: Namespace) -> Node:
        node = self._roots.get(namespace) or self._roots.setdefault(namespace, Node(None, b"", []))
        now, at = next(self._clock), 0
        while child := node.children.get(key[at : at + self._page]):
            if not key.startswith(child.tokens, at):
                child = self._split(child, self._common_bytes(child.tokens, key, at))
            child.used = now
            at += len(child.tokens)
            node = child
        self._offer(node)
        return node

    def _offer(self, node: Node) -> None:
        """Make a node a candidate for eviction. Stale entries stay in the heap for a while."""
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
        head = Node(
            node.parent,
            node.tokens[:at],
            node.hashes[:pages],
            node.parent.depth + at // self._width,
            Resume.ANYWHERE if node.resume is Resume.ANYWHERE else Resume.NOWHERE,
            locks=node.locks,
        )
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
        ids = unpack(leaf.tokens)
        if self._image_token is not None:
            ids = [_PAD_ID if token == self._image_token else token for token in ids]
        self.events.append(
            BlockStored(
                leaf.hashes.copy(),
                parent_hash,
                [*zip(ids[0::2], ids[1::2], strict=True)] if self._bigrams else [*ids],
                self._page_size,
                self._medium,
                cache_salt=salt or None,
            )
        )
