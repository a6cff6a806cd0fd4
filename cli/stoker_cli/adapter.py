"""`stoker adapter`"""

import asyncio
import json
from argparse import Namespace
from collections.abc import Callable
from typing import TYPE_CHECKING

from stoker.adapters.records import MOST_REPLICAS, Adapter
from stoker_cli.flags import Parser, number

if TYPE_CHECKING:
    from stoker_operator.adapters.commands import Access


def register(add: Callable[..., Parser]) -> None:
    group = add("adapter", help="load, unload and list LoRA adapters outside Kubernetes")
    commands = group.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(name: str, run: Callable[[Namespace], int], about: str) -> Callable[..., object]:
        parser: Parser = commands.add_parser(
            name, help=about, description=f"{about[0].upper()}{about[1:]}."
        )
        parser.command(run)
        flag = parser.add_argument
        flag(
            "--worker-urls",
            nargs="+",
            action="extend",
            metavar="URL",
            help="all the SGLang servers, as the routers have them",
        )
        flag("--redis-url", metavar="URL", help="the routers' Redis, which keeps declarations")
        flag("--api-key", metavar="KEY", help="sent to the engines")
        flag("--admin-api-key", metavar="KEY", help="the engines' own; by default --api-key")
        return flag

    flag = command("load", _load, "declare an adapter and load it; exits with 1 on a failure")
    flag("name", metavar="NAME", help="what clients call it")
    flag("source", metavar="SOURCE", help="a Hub id, a folder on the engines' hosts, or s3://...")
    flag("--model", metavar="NAME", help="its base model, if the workers serve several")
    replicas = {"type": number(int, 1, MOST_REPLICAS), "metavar": "N"}
    flag("--min-replicas", default=1, help="copies that it keeps without traffic", **replicas)
    flag("--max-replicas", default=MOST_REPLICAS, help="copies that it never exceeds", **replicas)
    flag = command("unload", _unload, "unload an adapter everywhere; exits with 1 on a failure")
    flag("name", metavar="NAME", help="as it is listed")
    flag = command("list", _list, "show each adapter, and the workers that have it")
    flag("--json", action="store_true", help="print JSON")


def _access(arguments: Namespace) -> "Access":
    from stoker_operator.adapters.commands import Access

    keys = arguments.api_key, arguments.admin_api_key
    return Access(arguments.worker_urls or (), arguments.redis_url, *keys)


def _load(arguments: Namespace) -> int:
    from stoker_cli.terminal import visible
    from stoker_operator.adapters.commands import load

    limits = arguments.min_replicas, arguments.max_replicas
    adapter = Adapter(arguments.name, arguments.model or "", arguments.source, *limits)
    workers, problems = asyncio.run(load(_access(arguments), adapter))
    for problem in problems:
        print(visible(problem))
    print(f"{adapter.name} is loaded on {', '.join(workers) or 'no worker, and was not declared'}.")
    if workers and not arguments.redis_url:
        print("Without --redis-url nothing remembers it, and a worker that restarts loses it.")
    return 1 if problems or not workers else 0


def _unload(arguments: Namespace) -> int:
    from stoker_operator.adapters.commands import unload

    if left := asyncio.run(unload(_access(arguments), arguments.name)):
        print(f"It is still loaded on {', '.join(left)}.")
        return 1
    print("It is unloaded.")
    if not arguments.redis_url:
        print("Without --redis-url the routers are not told, and a request can load it again.")
    return 0


def _list(arguments: Namespace) -> int:
    from stoker_cli.terminal import Terminal
    from stoker_operator.adapters.commands import listings

    found = asyncio.run(listings(_access(arguments)))
    if arguments.json:
        print(json.dumps({"data": [each._asdict() for each in found]}, indent=1))
    elif found:
        columns = "adapter", "model", "source", "declared by", "#open requests", "workers"
        rows = ((*e[:4], f"{e.open_requests:.1f}", " ".join(e.workers) or "none") for e in found)
        Terminal().table(columns, rows)
    else:
        print("No adapter is declared or loaded.")
    return 0
