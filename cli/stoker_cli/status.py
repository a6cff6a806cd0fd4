"""`stoker status`"""

import json
from argparse import Namespace
from typing import Any

from stoker.errors import StokerError
from stoker_cli.admin_port import call_admin
from stoker_cli.terminal import Terminal

_TENANT_FIELDS = (
    "name", "waiting", "requests", "shed", "limited", "uncached_tokens", "answer_tokens"
)  # fmt: skip


def run(arguments: Namespace) -> None:
    url = arguments.url.rstrip("/")
    body = call_admin(url, arguments.admin_token, "GET", "status.json", "give --url")
    try:
        status = json.loads(body)
        models, registry = status["models"], status["registry"]
    except (ValueError, KeyError, TypeError):
        raise StokerError(f"{url} sent no status; is it a router's admin port?") from None
    if arguments.json:
        print(json.dumps(status, indent=2))
        return
    terminal = Terminal()
    if status["routers"] > 1:
        _show_routers(terminal, status["routers"], status.get("each_router", ()))
    for model in models:
        _show_model(terminal, model)
    for worker in status["starting"]:
        terminal.say(f"{worker['name']} {worker['state']}.", "yellow")
    if not status.get("keys_file_ok", True):
        terminal.say("! The keys file cannot be used; the router's log says why.", "yellow")
    terminal.table(
        ["tenant", "#waiting", "#requests", "#shed", "#limited", "#uncached", "#answer tokens"],
        ([tenant[field] for field in _TENANT_FIELDS] for tenant in status.get("tenants", ())),
    )
    terminal.say(f"Schemas: {registry['count']:,} registered", "bold")
    if registry["problem"]:
        terminal.say(f"! {registry['problem']}", "yellow")
    for held in registry["quarantined"]:
        terminal.say(f"! In quarantine: {' '.join([held['digest'], *held['schemas']])}", "yellow")
    terminal.table(
        ["schema", "#latest", "#requests", "#unusable answers"],
        (
            [s["name"], s["version"] or "", s["requests"], s["failures"]]
            for s in registry["schemas"]
        ),
    )


def _show_routers(terminal: Terminal, count: int, routers: Any) -> None:
    terminal.say(f"{count} routers", "bold")
    if silent := count - max(len(routers), 1):
        terminal.say(f"! {silent} of them did not answer, and are not counted below.", "yellow")
    terminal.table(
        ["router", "#requests", "#waiting", "#hits", "#replicas serving"],
        (
            [r["name"], r["requests"], r["waiting"], _percent(r["hit_rate"]), r["replicas_serving"]]
            for r in routers
        ),
    )


def _show_model(terminal: Terminal, model: Any) -> None:
    terminal.say(f"{model['name']}: {model['requests']:,} requests in {model['seconds']} s", "bold")
    rates = (_percent(model[f"{kind}hit_rate"]) for kind in ("", "pooled_", "doubled_"))
    terminal.say("Hit rate {}; with one pooled cache {}; with twice the cache {}".format(*rates))
    if held := model.get("held"):
        terminal.say(
            f"{held:,} agents' turns are held, for up to {model['longest_hold']} s so far."
        )
    for finding in model["findings"]:
        terminal.say(f"! {finding['message']} {finding['remedy']}", "yellow")
    terminal.table(
        ["prompt tokens", "#count", "#share"],
        ([c["meaning"], c["tokens"], _percent(c["share"])] for c in model["causes"] if c["tokens"]),
    )
    terminal.table(
        ["prefix breaker", "tenant", "where", "#at token", "#share", "#tokens a minute", "remedy"],
        (
            [
                *(b["cause"], b.get("tenant") or "", b["where"], b["offset"]),
                *(_percent(b.get("share")), b["tokens_per_minute"], b["remedy"]),
            ]
            for b in model["breakers"]
        ),
    )
    for breaker in model["breakers"]:
        for excerpt in breaker["excerpts"] or ():
            terminal.say(f"{breaker['cause']}: {excerpt}")
    terminal.table(
        [
            *("replica", "state", "#requests", "#queued", "#hits", "#full", "#agents"),
            *("#grammars", "#prefixes"),
        ],
        (
            [
                *(r["name"], r["state"].removeprefix("is "), r["requests"], r["queued_tokens"]),
                *(
                    _percent(r["hit_rate"]),
                    _percent(r["cache_fill"]),
                    _percent(r.get("working_set")),
                ),
                *(r["grammars"], r["warmed_prefixes"]),
            ]
            for r in model["replicas"]
        ),
    )


def _percent(ratio: float | None) -> str:
    return "unknown" if ratio is None else f"{ratio:.1%}"
