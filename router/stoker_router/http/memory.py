"""One cap on the memory that request bodies and held answers take together."""

import re

from stoker_router.http.errors import RouterError

#: A body is held as it came, as parsed fields, and as it goes to the engine.
BODY_COPIES = 3
#: What Python takes for each number or string in parsed JSON, and for each object or array.
_VALUE_BYTES, _CONTAINER_BYTES = 48, 160
LARGE_BODY_BYTES = 2**20
# Shares of the cap that requests may fill. Large ones leave room for ordinary traffic, and all
# leave room for answers, which have been paid for in GPU time. Higher shares refuse less often.
_LARGE_SHARE, _SMALL_SHARE = 0.75, 0.9
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"')
_MOST_QUOTES = 200_000
_ALL_BUT_MARKS = bytes(set(range(256)) - set(b',[{"\\\xf0'))
_ESCAPED_EMOJI = re.compile(rb"\\u[dD]8")


class MemoryBudget:
    """The cap, and how much of it is in use."""

    __slots__ = ("limit", "used")

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.used = 0


class Allowance:
    """What one connection's request and its answer hold of the budget. Nothing waits for room."""

    __slots__ = ("_answer", "_budget", "request")

    def __init__(self, budget: MemoryBudget) -> None:
        self._budget = budget
        self.request = self._answer = 0

    def check_request(self, size: int) -> None:
        """Raises `RouterError` unless the request could grow to this size now."""
        budget = self._budget
        is_large = size > BODY_COPIES * LARGE_BODY_BYTES
        room = budget.limit * (_LARGE_SHARE if is_large else _SMALL_SHARE)
        if size <= self.request or budget.used - self.request + size <= room:
            return
        if size > room:
            problem = f"the request would take {size} bytes of memory, and may take {room:.0f}"
            raise RouterError(413, "body_too_large", f"{problem} (see --max-in-flight-size)")
        raise RouterError(503, "router_overloaded", "the router has no memory for the request")

    def hold_request(self, size: int) -> None:
        """Set the request's whole size. Raises `RouterError` if there is no room."""
        self.check_request(size)
        self._budget.used += size - self.request
        self.request = size

    def keep_if_spare(self, size: int) -> bool:
        """Let the request shrink to this size, or to nothing if memory is short."""
        self._budget.used -= self.request
        is_kept = self._budget.used + size <= self._budget.limit // 2
        self.request = size if is_kept else 0
        self._budget.used += self.request
        return is_kept

    @property
    def largest_answer(self) -> int:
        """What would fit if the router held nothing else."""
        return self._budget.limit - self.request

    def hold_answer(self, size: int) -> bool:
        """Set the answer's whole size. False if there is no room."""
        budget = self._budget
        if (used := budget.used - self._answer + size) > budget.limit:
            return False
        budget.used, self._answer = used, size
        return True

    def release(self) -> None:
        self._budget.used -= self.request + self._answer
        self.request = self._answer = 0


def memory_of_body(size: int, values: int, containers: int) -> int:
    return BODY_COPIES * size + _VALUE_BYTES * values + _CONTAINER_BYTES * containers


def memory_to_parse(body: bytes) -> int:
    """An estimate that needs no parsing. A list of token ids takes ten times its text."""
    marks = body.translate(None, _ALL_BUT_MARKS)
    # Punctuation inside strings costs nothing. It is slow to leave out, so that is done only where
    # it would double the estimate, and not among very many strings.
    if _memory_of_marks(marks) > BODY_COPIES * len(body) and marks.count(b'"') < _MOST_QUOTES:
        structure = _memory_of_marks(_STRING.sub(b"", body))
    else:
        structure = _memory_of_marks(marks)
    # One emoji makes Python store a whole string in four bytes a character.
    is_wide = b"\xf0" in marks or (b"\\" in marks and _ESCAPED_EMOJI.search(body))
    return BODY_COPIES * len(body) + structure + (3 * len(body) if is_wide else 0)


def _memory_of_marks(text: bytes) -> int:
    return memory_of_body(0, text.count(b","), text.count(b"[") + text.count(b"{"))
