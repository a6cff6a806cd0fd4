"""`stoker tokenize`"""

import argparse
import json
from collections.abc import Callable
from pathlib import Path

from stoker.errors import StokerError, first_line
from stoker.runtime.files import read_jsonl
from stoker_cli.flags import Parser


def register(add: Callable[..., Parser]) -> None:
    parser = add(
        "tokenize",
        help="print the token ids that the engine makes of requests",
        description="Print one JSON array of token ids for each request. A batch gives an array "
        "of arrays.",
    )
    parser.command(_run)
    parser.add_argument("--tokenizer-path", metavar="PATH", help="folder or Hub id (required)")
    parser.add_argument(
        "--chat-template", metavar="FILE", type=Path, help="in place of the model's"
    )
    parser.add_argument(
        "--engine-version",
        metavar="VERSION",
        default="0.5.23",
        help="render as this SGLang release does; they differ in tools and reasoning",
    )
    parser.add_argument("--reasoning-parser", metavar="NAME", help="as given to SGLang")
    parser.add_argument(
        "requests",
        metavar="REQUESTS.jsonl",
        type=Path,
        help="one body a line, bare or under `request` or `body`; - is standard input",
    )


def _run(arguments: argparse.Namespace) -> None:
    if not arguments.tokenizer_path:
        arguments.parser.error("--tokenizer-path is required")
    from stoker.prompts.blocks import unpack
    from stoker.prompts.dialect import Dialect, Release, version_number
    from stoker.prompts.loading import load_model_files
    from stoker.wire.apis import logged_request
    from stoker_cli.progress import counted

    if not version_number(version := arguments.engine_version):
        arguments.parser.error(f"--engine-version must be like 1.0.1, not {version!r}")
    dialect = Dialect(Release.of(version), arguments.reasoning_parser)
    files = load_model_files(arguments.tokenizer_path)
    keyer = files.keyer(arguments.chat_template, dialect=dialect)
    for line, row in counted(read_jsonl(arguments.requests), "requests"):
        try:
            api, body = logged_request(row)
            prompts = keyer.prompts(api.shape, body)
            if api.shape in keyer.approximate:
                raise StokerError("SGLang renders this model's prompts in code; ask /v1/tokenize")
            if not keyer.has_template and not isinstance(prompts[0], str | list):
                raise StokerError("the model has no chat template; give --chat-template")
            ids = [unpack(keyer.tokens(prompt)) for prompt in prompts]
        except Exception as error:
            reason = f"{error} is missing" if isinstance(error, KeyError) else first_line(error)
            raise StokerError(f"{arguments.requests}, line {line}: {reason}") from None
        print(json.dumps(ids if len(ids) > 1 else ids[0]))
