"""The routers that benchmarks compare, each as real processes."""

import shlex
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import orjson

from stoker.errors import StokerError
from stoker.scheduling.placement import Policy
from stoker_bench.dynamo.frontends import TWO_TIER_POLICY, install_dynamo, start_frontends
from stoker_bench.environments import install
from stoker_bench.envoy import start_envoy
from stoker_bench.processes import STOKER, Process, fetch
from stoker_bench.redis_server import RedisServer
from stoker_sim.ports import free_ports

#: The peers that take SGLang's URLs: their versions, and the modules that start them.
HTTP_PEERS = {
    "smg": ("1.13.0", "smg.launch_router"),
    "sglang-router": ("0.3.2", "sglang_router.launch_router"),
}
PEERS = (*HTTP_PEERS, "dynamo")


@dataclass(frozen=True, slots=True)
class Contender:
    """A router with one choice of settings."""

    #: A family's settings compete, and the best stands for it.
    family: str
    settings: str = ""
    flags: str = ""
    policy: Policy = Policy.PREFIX
    kv_events: bool = False
    pacing: bool = True
    #: Whether clients reach an Envoy, for which the router is the endpoint picker.
    behind_envoy: bool = False
    #: Of each router.
    processes: int = 1

    @property
    def is_peer(self) -> bool:
        return self.family.partition("+")[0] in PEERS

    @property
    def is_dynamo(self) -> bool:
        return self.family.startswith("dynamo")

    @property
    def needs_processes(self) -> bool:
        return self.is_peer or self.behind_envoy or self.processes > 1


_TIGHT = "--balance-abs-threshold 8 --balance-rel-threshold 1.25"
_STICKY = (
    "--disable-worker-overload-protection --balance-rel-threshold 3 "
    "--prefix-hash-load-factor 3 --prefix-hash-balance-abs-threshold 64"
)
_LONG_MATCH = "--policy cache_aware --cache-threshold 0.8"
# By default smg leaves a replica whose cache is 80% in use, and favours each new one for a minute.
_UNGUARDED = (
    "--disable-worker-overload-protection --worker-warmup-secs 0 --worker-warmup-divert-every 0"
)
_BY_PREFILL = "--router-prefill-load-scale=64 --router-kv-overlap-score-credit=1.5"
_PREDICTING = "--router-predicted-ttl-secs=5"
_TWO_TIER = f"--router-policy-config {shlex.quote(str(TWO_TIER_POLICY))} {_PREDICTING}"
# Of the peers, only Dynamo can follow SGLang's ZMQ events here. smg reads `/v1/loads`, which it is
# told to do as often as it can.
CONTENDERS = (
    Contender("stoker"),
    Contender("stoker+events", kv_events=True),
    Contender("stoker+envoy", behind_envoy=True),
    Contender("stoker+processes", processes=2),
    Contender("smg", "cache_aware", "--policy cache_aware"),
    Contender("smg", "cache_aware, tight", f"--policy cache_aware {_TIGHT} --overlap-decay 1"),
    Contender("smg", "cache_aware, sticky", f"--policy cache_aware {_STICKY}"),
    Contender("smg", "cache_aware, long match", f"{_LONG_MATCH} {_UNGUARDED}"),
    Contender("smg", "prefix_hash", f"--policy prefix_hash {_STICKY}"),
    Contender("smg", "least_load", "--policy least_load"),
    Contender("sglang-router", "cache_aware", "--policy cache_aware"),
    Contender("sglang-router", "cache_aware, tight", f"--policy cache_aware {_TIGHT}"),
    Contender("sglang-router", "cache_aware, long match", _LONG_MATCH),
    Contender("dynamo", "by prefill", _BY_PREFILL, kv_events=True),
    Contender("dynamo", "by prefill, predicting", f"{_BY_PREFILL} {_PREDICTING}", kv_events=True),
    Contender("dynamo", "two-tier", _TWO_TIER, kv_events=True),
    Contender("dynamo", "defaults", kv_events=True),
    Contender("round_robin", policy=Policy.ROUND_ROBIN),
    Contender("least_load", policy=Policy.LEAST_LOAD),
)
#: Dynamo with its ThunderAgent scheduler, which paces conversations whose clients name them.
PROGRAM_SCHEDULER = (
    Contender("dynamo+programs", "defaults", kv_events=True),
    Contender(
        "dynamo+programs", "idle ones count half", "--acting-token-weight 0.5", kv_events=True
    ),
)
_BY_LOAD = "--decode-policy power_of_two"
#: For a fleet of prefill and decode replicas. Stoker takes the same flags as sglang-router.
PAIRED_CONTENDERS = (
    *(each for each in CONTENDERS if each.family in ("stoker", "stoker+events", "round_robin")),
    Contender("sglang-router", "cache_aware", "--policy cache_aware"),
    Contender("sglang-router", "cache_aware, power_of_two", f"--policy cache_aware {_BY_LOAD}"),
    Contender("sglang-router", "tight, power_of_two", f"--policy cache_aware {_TIGHT} {_BY_LOAD}"),
)


def contenders_named(names: Sequence[str], possible: Sequence[Contender]) -> list[Contender]:
    """A family's name stands for all its settings, and `FAMILY=SETTINGS` for one of them."""
    found = []
    for name in names:
        family, _, settings = name.partition("=")
        if not (of_family := [each for each in possible if each.family == family]):
            known = ", ".join(dict.fromkeys(each.family for each in possible))
            raise StokerError(f"{family!r} is not one of the contenders here: {known}")
        if not (chosen := [each for each in of_family if settings in ("", each.settings)]):
            known = "; ".join(each.settings for each in of_family) or "it has none"
            raise StokerError(f"{settings!r} is not among the settings of {family}: {known}")
        found += chosen
    families = [each.family for each in found]
    return sorted(dict.fromkeys(found), key=lambda each: families.index(each.family))


def install_peer(family: str) -> Path:
    return install(family, HTTP_PEERS[family][0]) if family in HTTP_PEERS else install_dynamo()


@dataclass(frozen=True, slots=True)
class RunningRouter:
    """A router's process and its two ports."""

    url: str
    admin_url: str
    process: Process


@contextmanager
def start_routers(
    contender: Contender,
    workers: Sequence[str],
    count: int = 1,
    prefills: int = 0,
    redis_url: str = "",
) -> Iterator[list[RunningRouter]]:
    """If any workers only prefill, they come first, and the rest only decode."""
    if contender.is_dynamo:
        flags, schedules_programs = shlex.split(contender.flags), contender in PROGRAM_SCHEDULER
        with start_frontends(flags, workers, count, schedules_programs) as frontends:
            yield [RunningRouter(url, url, process) for url, process in frontends]
        return
    with ExitStack() as stack:
        command = [*_command(contender), "--host", "127.0.0.1", *_worker_flags(workers, prefills)]
        shares = count > 1 and not contender.is_peer and contender.policy is Policy.PREFIX
        if shares:
            command += ["--redis-url", redis_url or stack.enter_context(RedisServer()).url]
        ports = free_ports(3 * count)
        routers, pickers = [], ports[2::3]
        for port, admin, picker in zip(ports[::3], ports[1::3], pickers, strict=True):
            own = ["--port", port, "--prometheus-port", admin]
            own += ["--picker-port", picker] if contender.behind_envoy else []
            process = Process(contender.family, [*command, *own])
            urls = (f"http://127.0.0.1:{number}" for number in (port, admin))
            routers.append(RunningRouter(next(urls), next(urls), stack.enter_context(process)))
        for router in routers:
            peers = (count if shares else 1) * contender.processes - 1
            _wait_for(router, contender, len(workers), peers)
        if contender.behind_envoy:
            gateways = (stack.enter_context(start_envoy(picker, workers)) for picker in pickers)
            routers = [replace(router, url=next(gateways)) for router in routers]
        yield routers


def _worker_flags(workers: Sequence[str], prefills: int) -> list[str]:
    if not prefills:
        return ["--worker-urls", *workers]
    flags = ["--pd-disaggregation"]
    for url in workers[:prefills]:
        port = orjson.loads(fetch(f"{url}/server_info") or b"")["disaggregation_bootstrap_port"]
        flags += ["--prefill", url, str(port)]
    return flags + [word for url in workers[prefills:] for word in ("--decode", url)]


def _command(contender: Contender) -> list[str]:
    if not contender.is_peer:
        # The other policies stand for an ordinary load balancer, which has no queue.
        plain = [] if contender.policy is Policy.PREFIX else ["--disable-queue"]
        plain += [] if contender.pacing else ["--disable-pacing"]
        plain += [f"--processes={contender.processes}"]
        return [*STOKER, "router", "--policy", contender.policy, *plain, *contender.flags.split()]
    _, module = HTTP_PEERS[contender.family]
    common = "--log-level warn --prometheus-host 127.0.0.1 --worker-startup-check-interval 1"
    if contender.family == "smg":
        common += " --load-monitor-interval 1"
    return [
        str(install_peer(contender.family)),
        "-m",
        module,
        *f"{common} {contender.flags}".split(),
    ]


def _wait_for(router: RunningRouter, contender: Contender, workers: int, peers: int) -> None:
    def has_every_worker() -> bool:
        if contender.is_peer:
            listed = orjson.loads(fetch(f"{router.url}/workers") or "{}").get("workers")
            return sum(worker["is_healthy"] for worker in listed or ()) >= workers
        heard = b"stoker_peer_routers %d.0" % peers
        ready = fetch(f"{router.admin_url}/readyz") is not None
        return ready and heard in (fetch(f"{router.admin_url}/metrics") or b"")

    router.process.wait_until(has_every_worker)
