"""What a replica is given."""

from stoker.prompts.blocks import Partition, pack
from stoker.registry.records import FORMAT, Record, Version
from stoker.schemas.modes import Kind
from stoker_operator.warming.items import Budget, Prefix, choose_prefixes, declared_in, key_of
from tests.core.scheduling.support import Harness


def test_a_prefix_is_another_item_under_another_salt():
    tokens = pack([1] * 100)
    prefixes = (Prefix("", tokens, None, Partition(salt=salt)) for salt in "ab")
    assert len({prefix.by_ids().digest for prefix in prefixes}) == 2


def test_a_stored_prefix_that_cannot_be_read_is_left_out():
    broken = Record(FORMAT, 1, versions=(Version(1, Kind.PREFIX, "", "not JSON"),))
    assert declared_in([("prefixes/a", broken)], Budget(1, 1)).prefixes == []


def test_a_pod_waits_only_for_the_hottest_learned_prefixes():
    texts = (pack([number] * 6000) for number in range(10))
    learned = [Prefix("", tokens, key_of(tokens, "m", Partition())) for tokens in texts]
    assert choose_prefixes([], learned, "a", ["a"], 10**6) == learned[:3]


def test_a_replica_is_given_the_learned_prefixes_that_the_router_will_send_it():
    names = [f"pool-{number}" for number in range(5)]
    learned = []
    for number in range(40):
        tokens = pack([number] * 200)
        learned.append(Prefix(str(number), tokens, key_of(tokens, "m", Partition())))
    for prefix in learned:
        homes = [n for n in names if prefix in choose_prefixes([], learned, n, names, 10_000)]
        assert homes == [Harness(names).serve(prefix.key)]
