"""What has been declared about models, beside what their workers say: aliases, splits and more."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from fnmatch import translate

#: A longer name matches no alias, so that a huge one costs no time.
LONGEST_NAME = 256
DEFAULT_WAIT_SECONDS = 300.0


@dataclass(frozen=True, slots=True)
class Declaration:
    """One declared model. It is listed, and can be asked for, even while it has no replica."""

    #: The pools that serve it or would.
    pools: tuple[str, ...] = ()
    #: Each pool's share of new conversations. They add up to 1.
    split: Mapping[str, float] = field(default_factory=dict)
    #: The names to try, in order, when it has no replica or sheds load.
    fallback: tuple[str, ...] = ()
    #: How long a request waits for its first replica.
    wait_seconds: float = DEFAULT_WAIT_SECONDS


class Catalog:
    """The declared models, and the other names that clients may call models by."""

    def __init__(
        self,
        models: Mapping[str, Declaration] | None = None,
        aliases: Mapping[str, str] | None = None,
    ) -> None:
        self.models = models or {}
        aliases = aliases or {}
        #: Without the globs.
        self.aliases = {name: model for name, model in aliases.items() if not _is_glob(name)}
        globs = sorted(filter(_is_glob, aliases), key=lambda glob: (-len(glob.strip("*")), glob))
        self._globs = [(re.compile(translate(glob)), aliases[glob]) for glob in globs]

    def unaliased(self, name: str) -> str:
        """`ALIAS:ADAPTER` is that adapter of the alias's model."""
        if name in self.aliases:
            return self.aliases[name]
        alias, _, adapter = name.rpartition(":")
        return f"{self.aliases[alias]}:{adapter}" if alias in self.aliases else name

    def by_glob(self, name: str) -> str | None:
        """The model of the longest glob that matches."""
        if len(name) > LONGEST_NAME:
            return None
        return next((model for glob, model in self._globs if glob.match(name)), None)


def _is_glob(alias: str) -> bool:
    return "*" in alias or "?" in alias
