"""Turn declared prefixes into the token ids that one engine makes of them."""

from collections.abc import Sequence
from os.path import commonprefix

from stoker.prompts.blocks import TOKEN_BYTES, Partition
from stoker_operator.warming.engine import Engine, ItemRefusedError
from stoker_operator.warming.items import (
    DeclaredPrefix,
    Prefix,
    WarmingRequest,
    key_of,
    with_other_question,
)


class PrefixTokenizer:
    """Remembers the engine's answers, so that a change to one item costs no call for the rest."""

    def __init__(self, engine: Engine, model: str) -> None:
        self._engine = engine
        self._model = model
        #: By name and digest: the prefix, or why the engine refused it.
        self._known: dict[tuple[str, str], Prefix | str] = {}

    @property
    def failures(self) -> list[str]:
        return [found for found in self._known.values() if isinstance(found, str)]

    async def tokenize(self, declared: Sequence[DeclaredPrefix]) -> list[Prefix]:
        """Those that are for this model. Prefixes that are no longer declared are forgotten."""
        wanted = {(r.name, r.digest): r for r, model in declared if model in (None, self._model)}
        self._known = {name: found for name, found in self._known.items() if name in wanted}
        for name, request in wanted.items():
            if not isinstance(self._known.get(name), Prefix):
                self._known[name] = await self._ask(request)
        return [found for name in wanted if isinstance(found := self._known[name], Prefix)]

    async def _ask(self, request: WarmingRequest) -> Prefix | str:
        try:
            one = await self._engine.tokens(request.body)
            other = await self._engine.tokens(with_other_question(request.body))
        except ItemRefusedError as error:
            return f"{request.name}: {error}"
        # Real requests will share what these two share.
        shared = len(commonprefix([one, other])) // TOKEN_BYTES  # noqa: RUF071
        tokens = one[: shared * TOKEN_BYTES]
        return Prefix(request.name, tokens, key_of(tokens, self._model, Partition()), chat=request)
