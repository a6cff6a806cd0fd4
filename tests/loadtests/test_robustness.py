"""Short forms of `make chaos` and `make soak`, and of the flood. They assert on no time."""

import pytest

from stoker_bench.soak import memory_violations
from stoker_cli.main import run
from tests.loadtests.test_rollout_and_registry import row

pytestmark = [pytest.mark.process, pytest.mark.usefixtures("tokenizer_dir")]


def test_a_quiet_client_loses_no_request_to_a_flood(capsys):
    assert run(["bench", "fairness", "--cases=slots", "--seconds=6"]) == 0
    failed, _, sent, *_ = row(capsys.readouterr().out, "slots: stoker")
    assert (failed, int(sent) > 0) == ("0", True)


@pytest.mark.redis
@pytest.mark.timeout(400)
def test_every_request_ends_well_through_each_fault_of_each_part(redis, capsys):
    status, output = run(["bench", "chaos", "--faults=14"]), capsys.readouterr().out
    assert status == 0, output
    assert int(*row(output, "whole")) > 100


@pytest.mark.filterwarnings("ignore:Sending a large body")
def test_a_soak_stays_within_its_bounds_on_memory(capsys):
    status = run(["bench", "soak", "--streams=300", "--requests=2000", "--prompt-tokens=200000"])
    output = capsys.readouterr().out
    assert status == 0, output
    assert row(output, "300 ")[0] == "300"
    assert row(output, "200000 ") and row(output, "2000 ")


def test_a_leak_or_heavy_streams_fail_the_soak():
    steady, leaking = [100, 128, *[133] * 8], range(100, 120, 2)
    assert memory_violations(5000, 257, 10**6, steady) == []
    assert "5,000 streams took 320 MiB" in memory_violations(5000, 320, 10**6, steady)[0]
    assert "grew by 14 MiB" in memory_violations(5000, 257, 10**6, leaking)[0]
