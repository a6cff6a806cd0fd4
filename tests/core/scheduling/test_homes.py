import random

import pytest

from stoker.scheduling.homes import PREFERRED, HashGroup, hash_point
from stoker.scheduling.pool import Pool


@pytest.mark.parametrize("size", [1, 8, 49, 1000])
def test_the_first_few_replicas_are_those_of_a_full_ranking(size):
    group = HashGroup({hash_point(f"replica-{n}"): 1 << n for n in range(size)})
    chance = random.Random(size)
    for digest in (0, 2**64 - 1, *(chance.getrandbits(64) for _ in range(100))):
        assert group.preferred(digest) == group.preferred(digest, size + PREFERRED)[:PREFERRED]


def test_a_popular_prefix_prefers_its_own_homes_and_then_the_next_best():
    fleet = HashGroup({hash_point(f"replica-{n}"): 1 << n for n in range(100)})
    order = fleet.preferred(7)
    preferred = fleet.subgroup(7, 2).preferred(12345)
    assert set(preferred[:2]) == set(order[:2]) and preferred[2:] == order[2:]


def test_each_rotation_lists_all_members_of_a_set_from_another_start():
    pool = Pool()
    replicas = [pool.add(f"replica-{n}", 1000) for n in range(6)]
    pool.remove("replica-1")
    wanted = {replicas[0], replicas[2], replicas[5]}
    lists = [list(pool.members(sum(each.bit for each in wanted), n)) for n in range(6)]
    assert all(len(each) == 3 and set(each) == wanted for each in lists)
    assert {each[0] for each in lists} == wanted
