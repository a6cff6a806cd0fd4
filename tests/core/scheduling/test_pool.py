import pytest

from stoker.wire.reports import RankLoad
from tests.core.scheduling.support import Harness


def test_the_external_share_is_the_reported_load_that_no_router_accounts_for():
    fleet = Harness("ab")
    for _ in range(20):
        fleet.send(None)

    def share_after(running, waiting, rounds):
        for _ in range(rounds):
            for name in "ab":
                fleet.pool.take_report(name, RankLoad(0, running, waiting))
            fleet.pool.update_estimates()
        return fleet.pool.estimates.external_share

    assert share_after(12, 0, rounds=1) == 0  # reports lag
    assert share_after(40, 10, rounds=1) == pytest.approx(1 - 1.25 * 34 / 116.8)
    assert share_after(40, 10, rounds=30) == pytest.approx(0.75, abs=0.001)
