"""A worker on its way out."""

from dataclasses import dataclass, field
from time import monotonic


@dataclass(slots=True)
class Drain:
    """While it is open, the worker serves only its own conversations. Once closed, nothing."""

    deadline: float
    began: float = field(default_factory=monotonic)
    is_closed: bool = False
    #: The conversations that this router has moved, and their tokens.
    moved: int = 0
    moved_tokens: int = 0
