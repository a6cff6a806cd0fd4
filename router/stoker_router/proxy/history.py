"""What outlives one try of a call."""

from dataclasses import dataclass, field

from stoker.wire.usage import Usage
from stoker_router.fleet.endpoint import Endpoint


@dataclass(slots=True)
class CallHistory:
    """A call's failed tries so far, and what its tenant has been charged in advance."""

    charged_tokens: int = 0
    #: The tokens of a stream's answer that its continuation has as prompt.
    answer_in_prompt: int = 0
    #: The router's own count, if it wrote a stream's last events for a replica that died.
    ended_with: Usage | None = None
    #: Replicas that could not have served it: unreachable, without the route, or too small.
    unfit: list[str] = field(default_factory=list)
    #: Replicas that answered with an error.
    refused_by: list[str] = field(default_factory=list)
    #: Both replicas of each transfer that failed. Either may have been the cause, or neither.
    failed_pairs: list[tuple[str, str]] = field(default_factory=list)
    #: Replicas that its connection was lost to.
    lost_on: list[Endpoint] = field(default_factory=list)
    has_waited_for_adapter: bool = False
