"""Read a model's tokenizer and chat template from a folder or from the Hugging Face Hub."""

import ctypes
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from tokenizers import CompiledTokenizer, Tokenizer

from stoker.errors import StokerError, first_line
from stoker.prompts.encoder import Encoder
from stoker.prompts.keyer import Keyer
from stoker.prompts.template import ChatTemplate
from stoker.runtime.files import read_text

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_OPTIONAL_FILES = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
)


@dataclass(frozen=True, slots=True)
class ModelFiles:
    """With the defaults, nothing is known of the model, and its keyer hashes text."""

    name: str = ""
    encoder: Encoder = field(default_factory=lambda: Encoder(None))
    special_tokens: Mapping[str, str] = field(default_factory=dict)
    templates: Mapping[str, str] = field(default_factory=dict)

    def keyer(
        self, template_file: Path | None = None, arguments: Mapping[str, Any] | None = None
    ) -> Keyer:
        sources = self.templates
        if template_file is not None:
            # The engine makes the same two changes to a template that it is given by flag.
            sources = {"default": read_text(template_file).strip("\n").replace("\\n", "\n")}
        try:
            default, for_tools = (
                ChatTemplate(sources[name], self.special_tokens) if name in sources else None
                for name in ("default", "tool_use")
            )
        except StokerError as error:
            raise StokerError(f"{template_file or self.name}: {error}") from None
        return Keyer(self.encoder, default, arguments, for_tools)


def load_model_files(name: str, revision: str | None = None) -> ModelFiles:
    """This blocks, and may download."""
    folder = find_tokenizer(name, revision)
    encoder = Encoder(read_tokenizer(folder))
    # Parsing a tokenizer frees more memory than it keeps, and glibc would hold on to it.
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
    config = _object(folder / "special_tokens_map.json") | _object(folder / "tokenizer_config.json")
    special_tokens = {
        role: token["content"] if isinstance(token, dict) else token
        for role, token in config.items()
        if role.endswith("_token") and isinstance(token, str | dict)
    }
    return ModelFiles(name, encoder, special_tokens, _template_sources(folder, config))


def find_tokenizer(name: str, revision: str | None = None) -> Path:
    """The folder that holds `tokenizer.json`."""
    path = Path(name).expanduser()
    if path.exists():
        return path.parent if path.name == "tokenizer.json" else path
    if not _HUB_ID.fullmatch(name):
        raise StokerError(f"cannot read the tokenizer {name}: no such folder")
    try:
        return _download(name, revision)
    except Exception as error:
        raise StokerError(
            f"cannot read the tokenizer {name}: no such folder, and from the Hub: "
            f"{first_line(error)}"
        ) from None


def _download(name: str, revision: str | None) -> Path:
    """By name, because a Hub mirror may serve a repository's files and not its listing."""
    # Imported here because it adds 15 MiB, which a local tokenizer does not need.
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import LocalEntryNotFoundError, RemoteEntryNotFoundError
    from huggingface_hub.utils.tqdm import disable_progress_bars

    disable_progress_bars()
    fetch = partial(hf_hub_download, name, revision=revision)
    try:
        for file in _OPTIONAL_FILES:
            with suppress(RemoteEntryNotFoundError):
                fetch(file)
    except LocalEntryNotFoundError:
        # The Hub is out of reach. The tokenizer is fetched last, so a cache with it has the rest.
        with suppress(LocalEntryNotFoundError):
            return Path(fetch("tokenizer.json", local_files_only=True)).parent
        raise
    return Path(fetch("tokenizer.json")).parent


def read_tokenizer(folder: Path) -> CompiledTokenizer:
    source = read_text(folder / "tokenizer.json")
    try:
        tokenizer = Tokenizer.from_str(source)
        tokenizer.padding = tokenizer.truncation = None
        return tokenizer.compile()
    except Exception as error:
        raise StokerError(f"{folder}/tokenizer.json is not valid: {first_line(error)}") from None


def _template_sources(folder: Path, config: dict[str, Any]) -> dict[str, str]:
    if (file := folder / "chat_template.jinja").exists():
        return {"default": read_text(file)}
    found = config.get("chat_template") or _object(folder / "chat_template.json").get(
        "chat_template"
    )
    if isinstance(found, list):
        return {entry["name"]: entry["template"] for entry in found}
    return {"default": found} if found else {}


def _object(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(read_text(path))) if path.exists() else {}
    except (ValueError, TypeError) as error:
        raise StokerError(f"{path} is not a JSON object: {first_line(error)}") from None
