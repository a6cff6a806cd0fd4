import json
import subprocess
import sys
from dataclasses import replace

import pytest

from stoker.errors import StokerError
from stoker_bench.compare import in_batches
from stoker_bench.fleet import simulated_fleet
from stoker_bench.model import CHAT_TEMPLATE, MODEL
from stoker_bench.processes import STOKER
from stoker_bench.routers import CONTENDERS, start_routers
from stoker_bench.scenario import Setup, build
from stoker_bench.tables import read_tables
from stoker_bench.trial import Trial, run_trial
from stoker_bench.workloads.base import Size
from stoker_bench.workloads.catalog import FROM_CORPUS
from stoker_bench.workloads.generated import GENERATED
from stoker_sim.scheduler import Hardware
from stoker_sim.server import ReplicaConfig
from tests.support import chat, text

FAMILIES = {contender.family: contender for contender in CONTENDERS}


def trial(workload, family="stoker", routers=1, requests=400, pace=None, **options):
    setup = Setup(str(workload), Size(requests, 4), **options)
    return run_trial(Trial(setup, FAMILIES[family], routers, 0.5 * build(setup).saturation, pace))


@pytest.fixture(autouse=True)
def needs_the_tokenizer(tokenizer_dir):
    pass


@pytest.mark.slow
@pytest.mark.parametrize("workload", [*GENERATED, *FROM_CORPUS])
def test_the_hit_rate_is_near_that_of_one_pooled_cache(workload, request):
    corpus = request.getfixturevalue("corpus") if workload in FROM_CORPUS else None
    result = trial(workload, requests=800, corpus=corpus)
    assert result.failures == 0
    assert result.hit_rate >= 0.95 * result.pooled_hit_rate - 0.002


@pytest.mark.slow
def test_three_routers_and_kv_events_do_as_well_and_round_robin_does_not():
    one = trial("agents").hit_rate
    assert trial("agents", routers=3).hit_rate > 0.97 * one
    assert trial("agents", "stoker+events").hit_rate > 0.99 * one
    assert trial("agents", "round_robin").hit_rate < 0.7 * one


@pytest.mark.process
@pytest.mark.redis
def test_virtual_time_agrees_with_real_processes(redis):
    real, virtual = (trial("chats", routers=2, pace=pace) for pace in (40, None))
    assert real.failures == 0
    assert real.hit_rate == pytest.approx(virtual.hit_rate, abs=0.02)


@pytest.mark.process
def test_a_fleet_of_pairs_has_nearly_the_hit_rate_of_its_prefill_caches_pooled():
    result = trial("chats", requests=80, pace=12, prefill_replicas=2)
    assert result.failures == 0
    assert result.hit_rate > 0.9 * result.pooled_hit_rate > 0.3


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("kind", ["requests", "mooncake"])
def test_a_users_log_is_replayed_however_it_was_saved(tmp_path, encoding, kind):
    rows = [
        chat(str(n), system=text(n % 2, 1024))
        if kind == "requests"
        else {
            "timestamp": n,
            "input_length": 1040,
            "output_length": 5,
            "hash_ids": [n % 2, 2 + n % 2, 9 + n],
        }
        for n in range(20)
    ]
    (log := tmp_path / "log.jsonl").write_text("\r\n\r\n".join(map(json.dumps, rows)), encoding)
    result = trial(log)
    assert (result.requests, result.pooled_hit_rate) == (14, pytest.approx(0.98, abs=0.02))
    assert result.hit_rate > 0.7


def test_a_row_at_fault_is_named(tmp_path):
    (log := tmp_path / "log.jsonl").write_text('{"prompt": "a"}\n{"hash_ids": [1]}\n')
    with pytest.raises(StokerError, match="line 2: 'input_length' is missing"):
        trial(log)


def bench(*words):
    return subprocess.check_output([*STOKER, "bench", *map(str, words)], text=True)


@pytest.mark.process
def test_the_report_has_each_router_and_needs_no_other_file(tmp_path):
    (log := tmp_path / "<b>.jsonl").write_text(
        "\n".join(json.dumps(chat(str(n), system=text(n % 9, 900))) for n in range(200))
    )
    printed = bench(
        "compare",
        "--virtual",
        "--workloads",
        log,
        "--cache-tokens",
        2500,
        "--output",
        tmp_path / "r",
    )
    entries = json.loads((tmp_path / "r.json").read_text())["entries"]
    hits = {entry["family"]: entry["runs"][0]["hit_rate"] for entry in entries}
    assert hits["stoker"] > hits["round_robin"] and "its times scaled" in printed
    page = (tmp_path / "r.html").read_text()
    assert "&lt;b&gt;" in page and "<b>" not in page and "src=" not in page and "href=" not in page


@pytest.mark.process
def test_overhead_and_decision_print_their_tables():
    assert (
        bench("overhead", "--contenders", "stoker", "--rounds", 1, "--scale", 0.01).count("stoker")
        == 5
    )
    assert "512 replicas" in bench("decision", "--workloads", "unique", "--requests", 50)


@pytest.mark.process
@pytest.mark.redis
def test_scale_shows_what_routers_publish_for_a_request():
    ((_, _, (row,)),) = read_tables(bench("scale", "--replicas", 3, "--requests", 64))
    assert row[0] == "3" and float(row[-2]) > 0.4  # at least the hashes of its blocks


@pytest.fixture
def deployment(tokenizer_dir):
    config = ReplicaConfig(MODEL, str(tokenizer_dir), str(CHAT_TEMPLATE), stream_interval=1000)
    config = replace(config, hardware=Hardware().faster(100))
    with simulated_fleet([config] * 2) as workers, start_routers(FAMILIES["stoker"], workers) as up:
        yield up[0].url


@pytest.mark.process
def test_a_replay_can_aim_at_a_deployment(deployment, tmp_path):
    bench(
        "compare",
        "--url",
        f"{deployment}/v1",
        "--workloads",
        "chats",
        "--requests",
        40,
        "--rate",
        50,
        "--output",
        tmp_path / "r",
    )
    (run,) = json.loads((tmp_path / "r.json").read_text())["entries"][0]["runs"]
    assert run["failures"] == 0 and run["hit_rate"] > 0.8


@pytest.mark.process
def test_locust_reports_first_token_time_and_hit_rate(deployment, pytestconfig):
    command = [
        sys.executable,
        "-m",
        "locust",
        "-f",
        pytestconfig.rootpath / "loadtests/locustfile.py",
    ]
    command += [
        "--headless",
        "-u",
        "2",
        "-t",
        "6",
        "--only-summary",
        "--host",
        deployment,
        "--workload",
        "chats",
    ]
    output = subprocess.check_output(command, stderr=subprocess.STDOUT, text=True)
    assert "first token" in output
    assert float(output.partition("hit rate: ")[2].partition("%")[0]) > 50


def test_dynamo_shares_the_machine_with_no_other_run():
    names = "stoker", "smg", "dynamo", "dynamo", "sglang-router", "round_robin"
    trials = [Trial(Setup("chats", Size(400, 4)), FAMILIES[name], 1, 10, 50) for name in names]
    assert [[each.contender.family for each in batch] for batch in in_batches(trials)] == [
        ["stoker", "smg"],
        ["dynamo"],
        ["dynamo"],
        ["sglang-router", "round_robin"],
    ]
