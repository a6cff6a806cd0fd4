"""Short forms of `make chaos` and `make soak`, and of the flood. They assert on no time."""

import pytest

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
def test_the_soak_runs_to_its_end(capsys):
    assert run(["bench", "soak", "--streams=300", "--requests=2000", "--prompt-tokens=200000"]) == 0
    output = capsys.readouterr().out
    assert row(output, "300 ")[0] == "300"
    assert row(output, "200000 ") and row(output, "2000 ")
