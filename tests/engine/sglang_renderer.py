"""Run by the engine's Python: what SGLang's own routes hand to its scheduler, without a model.

    python sglang_renderer.py JOBS.json ANSWERS.json

A job is {"flags": server arguments, "requests": [[route, body], ...]}. For each request the answer
is {"ids", "salt", "extra_key", "media"}, or {"refused": why}.
"""

import asyncio
import json
import logging
import sys
from pathlib import Path
from types import SimpleNamespace

from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.entrypoints.anthropic.protocol import AnthropicMessagesRequest
from sglang.srt.entrypoints.anthropic.serving import AnthropicServing
from sglang.srt.entrypoints.openai import protocol
from sglang.srt.entrypoints.openai.serving_chat import OpenAIServingChat
from sglang.srt.entrypoints.openai.serving_completions import OpenAIServingCompletion
from sglang.srt.entrypoints.openai.serving_embedding import OpenAIServingEmbedding
from sglang.srt.entrypoints.openai.serving_responses import OpenAIServingResponses
from sglang.srt.managers import tokenizer_manager
from sglang.srt.parser.template_manager import TemplateManager
from sglang.srt.runtime_context import get_context
from starlette.requests import Request

# 1.0.1 renamed it.
load_tokenizer = (
    getattr(tokenizer_manager, "get_text_tokenizer", None) or tokenizer_manager.get_tokenizer
)


class HandedOver(BaseException):
    """Carries a finished prompt out past the routes' handlers of `Exception`."""


class FrontHalf:
    """Takes the place of the tokenizer manager, and stops each request at the scheduler's door."""

    processor = mm_processor = None
    served_model_name = "default"
    num_reserved_tokens = 0
    request_logger = SimpleNamespace(log_requests=False)

    def __init__(self, server_args, flags):
        self.server_args, self.model_path = server_args, flags["model_path"]
        self.config_value = flags.get
        self.model_config = ModelConfig(
            self.model_path, enable_multimodal=flags.get("enable_multimodal")
        )
        self.context_len = self.model_config.context_len
        self.tokenizer = load_tokenizer(self.model_path)

    def generate_request(self, request, _=None):
        media = (getattr(request, f"{kind}_data", None) for kind in ("image", "video", "audio"))
        raise HandedOver({
            "ids": request.input_ids or self.tokenizer(request.text)["input_ids"],
            "salt": getattr(request, "cache_salt", None),
            "extra_key": getattr(request, "extra_key", None),
            "media": sum(len(items or ()) for items in media),
        })  # fmt: skip


def routes(flags):
    server_args = get_context().override_server_args(**flags).install()
    front, templates = FrontHalf(server_args, flags), TemplateManager()
    templates.initialize_templates(front, flags["model_path"], flags.get("chat_template"))
    chat = OpenAIServingChat(front, templates)
    return {
        "chat": (protocol.ChatCompletionRequest, lambda: chat.handle_request),
        "messages": (AnthropicMessagesRequest, lambda: AnthropicServing(chat).handle_messages),
        "responses": (
            protocol.ResponsesRequest,
            lambda: OpenAIServingResponses(front, templates).create_responses,
        ),
        "completion": (
            protocol.CompletionRequest,
            lambda: OpenAIServingCompletion(front, templates).handle_request,
        ),
        "embedding": (
            protocol.EmbeddingRequest,
            lambda: OpenAIServingEmbedding(front, templates).handle_request,
        ),
    }


async def answer(parse, handle, body):
    try:
        reply = await handle(parse(**body), Request({"type": "http", "headers": []}))
    except HandedOver as prompt:
        return prompt.args[0]
    except Exception as error:
        return {"refused": repr(error)[:300]}
    return {"refused": reply.body.decode()[:300]}


async def run(job):
    known, handlers, answers = routes(job["flags"]), {}, []
    for route, body in job["requests"]:
        parse, make_handler = known[route]
        if route not in handlers:
            handlers[route] = make_handler()
        answers.append(await answer(parse, handlers[route], body))
    return answers


if __name__ == "__main__":
    logging.disable()
    jobs = json.loads(Path(sys.argv[1]).read_text())
    Path(sys.argv[2]).write_text(json.dumps([asyncio.run(run(job)) for job in jobs]))
