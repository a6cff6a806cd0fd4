"""What the scheduler is asked, and how it says no."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from stoker.prompts.blocks import Key


class TenantShare(NamedTuple):
    """A tenant's claim on a saturated fleet. Higher priorities go first, then weights count."""

    id: str = ""
    weight: float = 1.0
    priority: int = 0


class RunsOn(StrEnum):
    """What can answer a request, beside a whole replica."""

    WHOLE = "whole"
    PAIR = "pair"
    #: It does not run the model, so a prefill replica alone will do.
    ANY = "any"


@dataclass(slots=True)
class Demand:
    """Everything that the scheduler needs to know about one request."""

    model: str
    tenant: TenantShare = TenantShare()  # noqa: RUF009
    #: The prompt as most of the model's replicas render it. None if it could not be rendered.
    key: Key | None = None
    #: The prompt as the other replicas render it, by `Capabilities.rendering`.
    other_keys: Mapping[str, Key] | None = None
    answer_limit: int | None = None
    #: How many sequences the engine runs for it: prompts in the batch, times `n`.
    sequences: int = 1
    #: Whether the router will see its first token.
    streams: bool = True
    route: str = ""
    adapter: str = ""
    #: Its longest prompt plus its answer limit.
    context_tokens: int = 0
    #: The only replica that can answer, such as the one that stores a response.
    pinned: str | None = None
    #: The only replicas that it may go to, if a gateway has limited them.
    allowed: Collection[str] | None = None
    #: Replicas that it must not go to, and those that it goes to only if no other is left.
    excluded: Collection[str] = ()
    last_resort: Collection[str] = ()
    #: False for a request that has had its turn already, or that does not run the model.
    may_wait: bool = True
    #: The router's memory that it takes while it waits.
    bytes: int = 0
    #: What the client calls its conversation, if it does.
    session: str = ""
    #: For a model that is split: its own pool, and then the others. The scheduler fills it in.
    pools: tuple[str, ...] = ()
    runs_on: RunsOn = RunsOn.WHOLE

    def key_for(self, rendering: str) -> Key | None:
        return self.other_keys.get(rendering, self.key) if self.other_keys else self.key


class Cause(StrEnum):
    """Why a request was refused. Clients see these as error codes."""

    MODEL_REQUIRED = "model_required"
    MODEL_NOT_FOUND = "model_not_found"
    MODEL_NOT_ALLOWED = "model_not_allowed"
    NO_REPLICA = "no_replica"
    QUEUE_FULL = "queue_full"
    QUEUE_TIMEOUT = "queue_timeout"


@dataclass(frozen=True, slots=True)
class Refusal:
    """The request will not be sent."""

    cause: Cause
    message: str
    #: Seconds after which the client may try again, if the scheduler can tell.
    retry_after: int | None = None
