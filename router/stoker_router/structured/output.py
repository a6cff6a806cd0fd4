"""Turns what the engine sent into a value, or into an error that says why there is none."""

import json
from dataclasses import dataclass, field
from typing import Any

import msgspec

from stoker.schemas.text import SchemaError, check_document
from stoker_router.http.errors import RouterError


@dataclass(slots=True)
class Output:
    """Collects a chat completion, whole or in chunks, and parses its content."""

    parts: dict[str, list[str]] = field(
        default_factory=lambda: {"content": [], "reasoning_content": [], "refusal": []}
    )
    finish: str | None = None
    usage: dict[str, Any] | None = None

    def take(self, completion: Any) -> str:
        """Returns the new content."""
        self.usage = completion.get("usage") or self.usage
        for choice in completion.get("choices", ())[:1]:
            self.finish = choice.get("finish_reason") or self.finish
            message = choice.get("message") or choice.get("delta") or {}
            for name, parts in self.parts.items():
                parts.append(message.get(name) or "")
            return self.parts["content"][-1]
        return ""

    @property
    def text(self) -> str:
        # A reasoning parser can take a constrained answer for thought, as it has no closing tag.
        return "".join(self.parts["content"]) or "".join(self.parts["reasoning_content"])

    def value(self, is_json: bool) -> Any:
        if (refusal := "".join(self.parts["refusal"])) or self.finish == "content_filter":
            raise self.fault("output_refused", f"the model refused: {refusal or self.finish}")
        if self.finish == "length":
            raise self.fault("output_truncated", "the answer reached max_tokens before its end")
        if self.finish in (None, "abort"):
            raise RouterError(502, "replica_failed", "the replica gave the request up")
        if not is_json:
            return self.text
        try:
            # Grammars have let raw tabs and line ends into strings. Their meaning is plain.
            value = json.loads(self.text, strict=False)
            check_document(value)
        except (ValueError, RecursionError, SchemaError) as error:
            raise self.fault("output_not_json", f"the answer is not usable JSON: {error}") from None
        return value

    def exact_value(self) -> Any:
        """The JSON value for msgspec to write, with each number's digits as the model gave them."""
        return json.loads(self.text, strict=False, parse_float=msgspec.Raw)

    def fault(self, code: str, message: str, **details: Any) -> RouterError:
        return RouterError(422, code, message, output=self.text, usage=self.usage, **details)
