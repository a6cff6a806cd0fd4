"""`stoker bench`: its flags. The work is in `bench_commands`."""

import argparse
from collections.abc import Callable
from pathlib import Path

from stoker_bench.model import CHAT_TEMPLATE, DEFAULT_TOKENIZER
from stoker_cli.flags import Parser, lazy, number
from stoker_sim.profiles import DEFAULT_PROFILE, PROFILES

_POSITIVE = number(float, 0.001)
_COUNT = number(int, 1)


def register(add: Callable[..., Parser]) -> None:
    bench = add("bench", help="measure routers, on simulated replicas or on a deployment")
    commands = bench.add_subparsers(title="benchmarks", metavar="BENCHMARK", required=True)

    def benchmark(name: str, about: str, module: str = "stoker_cli.bench_commands") -> Parser:
        parser: Parser = commands.add_parser(
            name,
            help=about,
            description=f"Measure the {about}.",
            formatter_class=argparse.ArgumentDefaultsHelpFormatter,
        )
        parser.command(lazy(module, name))
        parser.add_argument(
            "--tokenizer-path", metavar="PATH", default=DEFAULT_TOKENIZER, help="folder or Hub id"
        )
        return parser

    _compare_flags(benchmark("compare", "hit rate and first-token time of each router"))
    about = "work that agents get done when they outgrow the cache"
    _agents_flags(benchmark("agents", about, "stoker_cli.bench_agents"))
    about = "time of a reinforcement learning step"
    _training_flags(benchmark("training", about, "stoker_cli.bench_training"))
    about = "effect of an endless batch on interactive requests"
    _spare_flags(benchmark("spare", about, "stoker_cli.bench_spare"))
    overhead = benchmark("overhead", "CPU, latency and memory that each router adds").add_argument
    overhead(
        "--contenders",
        nargs="+",
        action="extend",
        metavar="NAME",
        help="stoker, smg, sglang-router, dynamo, stoker+envoy; all but the last if not given",
    )
    overhead("--rounds", type=_COUNT, default=5, metavar="N", help="turns for each router")
    overhead(
        "--scale",
        type=_POSITIVE,
        default=1.0,
        metavar="X",
        help="multiplies the requests in a round",
    )
    rollout = benchmark("rollout", "conversations lost while every replica is replaced")
    _workload_flags(
        rollout, replicas=8, by_default="with these, warming is measured; live conversations"
    )
    rollout.add_argument(
        "--users",
        type=number(int, 1, 10_000),
        metavar="N",
        help="coding agents at full size in place of chats; recorded ones with --corpus",
    )
    _routers_flag(rollout)
    rollout.add_argument(
        "--contenders",
        nargs="+",
        action="extend",
        metavar="NAME",
        help="stoker, no-handoff, smg, sglang-router; all if not given",
    )
    _hardware_flag(rollout)
    rollout.add_argument(
        "--load", type=_POSITIVE, default=0.5, metavar="X", help="share of the fleet's capacity"
    )
    benchmark("registry", "start-up time and memory of a router with many schemas").add_argument(
        "--schemas",
        nargs="+",
        action="extend",
        type=number(int, 0, 100_000),
        metavar="N",
        help="counts to try; 0, 1000 and 10000 if not given",
    )
    _adapters_flags(benchmark("adapters", "first-token time of many adapters on few slots"))
    scale = benchmark("scale", "what a large fleet costs its routers and Redis").add_argument
    scale(
        "--replicas",
        nargs="+",
        action="extend",
        type=number(int, 1, 2000),
        metavar="N",
        help="fleet sizes to try; 8, 100 and 1000 if not given",
    )
    scale("--requests", type=_COUNT, default=4000, metavar="N", help="for each size")
    _robustness_flags(benchmark)
    _workload_flags(
        benchmark("decision", "time and memory of placement in a large fleet"), replicas=512
    )


def _agents_flags(parser: Parser) -> None:
    add = parser.add_argument
    add(
        "--workloads",
        nargs="+",
        action="extend",
        metavar="NAME|FILE",
        help="full-size sessions: recorded (with --corpus), coding (generated) or a file of your "
        "own; batches of small agents: generated, shared-prompt, large-prompt, short-lived; if not "
        "given, recorded with --corpus, else coding with --users, else generated",
    )
    add("--corpus", type=Path, metavar="DIR", help="the folder of public traces")
    add(
        "--contenders",
        nargs="+",
        action="extend",
        metavar="NAME",
        help="stoker, stoker+events, no-pacing, round_robin, least_load; with real processes, smg, "
        "sglang-router, dynamo and, for sessions, dynamo+programs; for sessions in virtual time, "
        "sticky, paced and endless; stoker, no-pacing and the peers or yardsticks if not given; "
        "NAME=SETTINGS runs only those of its settings",
    )
    _routers_flag(parser)
    add(
        "--replicas",
        type=number(int, 1, 4096),
        metavar="N",
        help="in the fleet; 8 for sessions and 4 for batches if not given",
    )
    add(
        "--cache-tokens",
        type=number(int, 256),
        metavar="N",
        help="of each replica; the hardware's own for sessions and 70,000 for batches if not given",
    )
    host = parser.add_mutually_exclusive_group().add_argument
    host(
        "--host-cache-tokens",
        type=number(int, 0),
        default=0,
        metavar="N",
        help="of each replica's hierarchical cache",
    )
    host("--host-ratio", type=number(float, 0, 1000), metavar="X", help="the same, in GPU caches")
    _hardware_flag(parser)
    add("--seed", type=number(int, 0), default=0, metavar="N", help="of the agents")
    add("--virtual", action="store_true", help="virtual time: no processes, no peers, any size")
    add("--jobs", type=_COUNT, default=1, metavar="N", help="runs at once")

    add = parser.add_argument_group("full-size sessions").add_argument
    add(
        "--users",
        nargs="+",
        action="extend",
        type=number(int, 1, 1000),
        metavar="N",
        help="counts to try; 3, 6 and 12 for each replica if not given",
    )
    add(
        "--seconds",
        type=number(float, 1, 86_400),
        metavar="N",
        help="of each run; if not given, 2400, of which the first third is not counted, or a day",
    )
    add("--repeats", type=_COUNT, default=1, metavar="N", help="runs of each, with other seeds")
    add(
        "--day",
        action="store_true",
        help="with --virtual: compare ways to autoscale up to --replicas, as --users come and go",
    )
    add("--no-streams", action="store_true", help="with --virtual: clients ask for whole answers")
    add(
        "--output",
        type=Path,
        default="stoker-agents",
        metavar="STEM",
        help="writes STEM.json, and turns a minute against users as STEM.svg",
    )

    add = parser.add_argument_group("batches of small agents").add_argument
    add(
        "--sizes",
        nargs="+",
        action="extend",
        type=number(float, 0.001, 100),
        metavar="X",
        help="of the working set, over the fleet's GPU caches; 0.5, 1, 2 and 4 if not given",
    )
    add("--agents", type=number(int, 1, 100_000), metavar="N", help="in place of --sizes")
    add("--chat", action="store_true", help="add a tenant of people, and also run it alone")


def _training_flags(parser: Parser) -> None:
    add = parser.add_argument
    add(
        "--sizes",
        nargs="+",
        action="extend",
        type=number(float, 0.001, 100),
        metavar="X",
        help="of the finished histories, over the fleet's caches; 0.5, 2 and 4 if not given",
    )
    add(
        "--contenders",
        nargs="+",
        action="extend",
        metavar="NAME[=SETTINGS]",
        help="stoker, no-pacing, smg, sglang-router; all but no-pacing if not given",
    )
    add("--replicas", type=number(int, 1, 64), default=4, metavar="N", help="in the fleet")
    add(
        "--cache-tokens",
        type=number(int, 256),
        metavar="N",
        help="of each replica; the hardware's own if not given",
    )
    _hardware_flag(parser)
    add("--seed", type=number(int, 0), default=0, metavar="N", help="of the samples")
    add("--jobs", type=_COUNT, default=1, metavar="N", help="runs at once")


def _adapters_flags(parser: Parser) -> None:
    add = parser.add_argument
    add("--adapters", type=number(int, 1, 4096), default=50, metavar="N", help="in all")
    add("--replicas", type=number(int, 1, 64), default=8, metavar="N", help="in the fleet")
    add("--slots", type=number(int, 1, 64), default=8, metavar="N", help="of each replica")
    add("--skew", type=number(float, 0, 10), default=1.0, metavar="X", help="Zipf's exponent")
    add(
        "--load",
        type=number(float, 0.001, 2),
        default=0.5,
        metavar="X",
        help="share of the fleet's time that prefill takes",
    )
    add("--seconds", type=number(float, 1, 3600), default=45.0, metavar="N", help="of each run")
    add("--repeats", type=_COUNT, default=2, metavar="N", help="runs of each, with other seeds")
    _hardware_flag(parser)


def _routers_flag(parser: Parser) -> None:
    parser.add_argument(
        "--routers",
        nargs="+",
        action="extend",
        type=number(int, 1, 16),
        metavar="N",
        help="counts to try; 1 if not given",
    )


def _spare_flags(parser: Parser) -> None:
    add = parser.add_argument
    for name, about in (
        ("--chats", "new chats a second; with no load given, 2 and 8"),
        ("--questions", "single questions a second; with no load given, 15 and 45"),
        ("--agents", "users of coding agents"),
    ):
        add(
            name,
            nargs="+",
            action="extend",
            type=number(float, 0.1, 10_000),
            metavar="N",
            help=about,
        )
    add("--replicas", type=number(int, 1, 64), default=8, metavar="N", help="in the fleet")
    add("--routers", type=number(int, 1, 16), default=1, metavar="N", help="that take turns")
    _hardware_flag(parser)
    add("--seconds", type=number(float, 5), default=250.0, metavar="N", help="of each run")
    add("--repeats", type=_COUNT, default=3, metavar="N", help="each with another seed")
    add("--virtual", action="store_true", help="in virtual time, with no processes")
    add("--jobs", type=_COUNT, default=1, metavar="N", help="runs at once")


def _robustness_flags(benchmark: Callable[[str, str], Parser]) -> None:
    add = benchmark("fairness", "effect of a flood on a quiet client").add_argument
    for name, choices in (
        ("--cases", "of prefill, memory and slots: what runs out first; all if not given"),
        ("--contenders", "of stoker, no-queue, smg and sglang-router; stoker if not given"),
    ):
        add(name, nargs="+", action="extend", metavar="NAME", help=choices)
    add("--seconds", type=number(float, 5), default=45.0, metavar="N", help="of each run")

    add = benchmark("chaos", "fate of each request while parts fail").add_argument
    add("--faults", type=_COUNT, default=56, metavar="N", help="14 has each once")
    add("--seed", type=number(int), default=0, metavar="N", help="of their order")

    add = benchmark("soak", "memory and time of a router under heavy and long use").add_argument
    add("--streams", type=_COUNT, default=5000, metavar="N", help="open at once")
    add("--requests", type=number(int, 10), default=1_000_000, metavar="N", help="in a row")
    add(
        "--prompt-tokens",
        type=number(int, 1000, 1_900_000),
        default=1_000_000,
        metavar="N",
        help="of the longest prompt",
    )


def _workload_flags(parser: Parser, replicas: int, by_default: str = "all") -> None:
    add = parser.add_argument
    add(
        "--workloads",
        nargs="+",
        action="extend",
        metavar="NAME|FILE",
        help="tenants, agents, chats, unique, few-shot, forks, retrieval, moving; with --corpus, "
        "mooncake, coding, tool-calls; or your own JSONL log or Mooncake trace; "
        f"{by_default} if not given",
    )
    add("--corpus", type=Path, metavar="DIR", help="the folder of public traces")
    add("--chat-template", type=Path, default=CHAT_TEMPLATE, metavar="FILE", help="Jinja file")
    add("--replicas", type=number(int, 1, 4096), default=replicas, metavar="N", help="in the fleet")
    add(
        "--requests",
        type=number(int, 4),
        metavar="N",
        help="in each run; else enough to fill the caches",
    )
    add("--seed", type=number(int), default=0, metavar="N", help="of the first repeat")
    add(
        "--cache-tokens",
        type=number(int, 256),
        metavar="N",
        help="of each replica; else the workload's own",
    )


def _hardware_flag(parser: Parser) -> None:
    parser.add_argument(
        "--hardware",
        choices=PROFILES,
        default=DEFAULT_PROFILE,
        metavar="NAME",
        help=f"what a replica's steps cost: {', '.join(PROFILES)}",
    )


def _compare_flags(parser: Parser) -> None:
    _workload_flags(parser, replicas=8)
    _hardware_flag(parser)
    add = parser.add_argument
    add(
        "--contenders",
        nargs="+",
        action="extend",
        metavar="NAME",
        help="stoker, stoker+events, smg, sglang-router, dynamo, round_robin, least_load, "
        "stoker+envoy, stoker+processes; all but the last three if not given, and the peers only "
        "with real processes; NAME=SETTINGS runs only those of its settings",
    )
    _routers_flag(parser)
    add("--repeats", type=_COUNT, default=2, metavar="N", help="runs of each, with other seeds")
    add("--load", type=_POSITIVE, default=0.7, metavar="X", help="share of the fleet's capacity")
    add("--rate", type=_POSITIVE, metavar="N", help="requests a second, in place of --load")
    add(
        "--prefill-rate",
        type=number(float, 1),
        metavar="N",
        help="tokens a second on each replica, apart from attention; else the profile's own",
    )
    add(
        "--speed", type=_POSITIVE, default=1.0, metavar="X", help="of the replicas and the arrivals"
    )
    add(
        "--slow-share",
        type=number(float, 0, 1),
        default=0.0,
        metavar="X",
        help="of replicas at half speed",
    )
    add(
        "--prefill-replicas",
        type=number(int, 0),
        default=0,
        metavar="N",
        help="this many of the replicas only prefill, and the rest only decode",
    )
    add("--virtual", action="store_true", help="virtual time: no processes, no peers, any size")
    add("--pace", type=_POSITIVE, default=150.0, metavar="N", help="requests a second of wall time")
    add("--jobs", type=_COUNT, default=1, metavar="N", help="runs at once; Dynamo's run alone")
    add("--url", help="replay on this deployment instead, at --rate")
    add("--model", help="with --url; else its first model")
    add("--api-key", metavar="KEY", help="with --url")
    add(
        "--output",
        type=Path,
        default="stoker-report",
        metavar="STEM",
        help="writes STEM.json and STEM.html",
    )
