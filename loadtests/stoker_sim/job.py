"""One sequence to generate."""

from collections.abc import Callable
from dataclasses import dataclass, field

from stoker.prompts.blocks import TOKEN_BYTES
from stoker_sim.memory import Allocation
from stoker_sim.radix import Namespace


@dataclass(slots=True, eq=False)
class Job:
    """A prompt and the answer that it will get, as packed token ids, with its progress."""

    prompt: bytes
    answer: bytes
    #: Called after each batch that gave it tokens, and when it is aborted.
    on_progress: Callable[["Job"], None]
    namespace: Namespace = ("", "")
    #: Without this the engine expects an early end, admits more, and may have to retract.
    ignore_eos: bool = True
    #: Prompt tokens that were found in any tier, and those of them that came from the host.
    cached: int = 0
    from_host: int = 0
    written: int = 0
    retractions: int = 0
    done: bool = False
    aborted: bool = False
    allocation: Allocation = field(default_factory=Allocation, repr=False)
    prompt_tokens: int = field(init=False)
    answer_tokens: int = field(init=False)

    def __post_init__(self) -> None:
        self.prompt_tokens = len(self.prompt) // TOKEN_BYTES
        self.answer_tokens = len(self.answer) // TOKEN_BYTES

    @property
    def context(self) -> bytes:
        """The prompt and the answer so far."""
        return self.prompt + self.answer[: self.written * TOKEN_BYTES]
