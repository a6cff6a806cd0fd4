import random
from collections import Counter

import pytest

from stoker.prompts.blocks import Key, extend, pack, start_chain
from stoker.scheduling.admission import Gate
from stoker.scheduling.bucket import Bucket
from stoker.scheduling.placer import Placer
from stoker.scheduling.queue import LOOKAHEAD, Party, Waiter
from stoker.wire.apis import Shape, width_of
from stoker.wire.reports import RankLoad

FLOOD, QUIET = Party("flood"), Party("quiet")


def key(seed, tokens=1024):
    ids = random.Random(seed).choices(range(50_000), k=tokens)
    return Key(tokens, extend(start_chain("m"), pack(ids))[1])


class Door:
    """A gate in front of replicas that do only what the test tells them to."""

    def __init__(self, replicas=1, slots=1):
        self.placer, self.now, self.open = Placer(), 0.0, []
        self.gate = Gate(self.placer)
        for number in range(replicas):
            self.placer.add(f"r{number}", 10**7)
            self.placer.take_report(f"r{number}", RankLoad(max_running_requests=slots))

    def arrive(self, party, key, prefills=True):
        if self.gate.lets_through(party, self.now):
            return self._place(party, key, -1, prefills)
        self.gate.queue.add(Waiter(party, key, 1, self.now, None))
        return self.release(prefills)

    def release(self, prefills=True):
        released = self.gate.release(self.now)
        return released and self._place(released[0].party, released[0].key, released[1], prefills)

    def finish(self, at=0):
        party, _, placement = self.open.pop(at)
        self.placer.finish(placement)
        self.gate.leave(party)
        return self.release()

    def _place(self, party, key, among, prefills):
        spare = self.gate.keeps_spare_from(party, self.now)
        placement = self.placer.place(key, self.now, among=among, keeps_spare=spare)
        if prefills:
            self.placer.first_token(placement, self.now)
        self.gate.enter(party)
        self.open.append((party, key, placement))
        return self.open[-1]


def tokens_served(sizes, turns=300):
    door, served = Door(), Counter()
    for number in range(turns):
        for party, tokens in sizes.items():
            door.arrive(party, key(f"{party}{number}", tokens))
    for _ in range(turns):
        party, sent, _ = door.finish()
        served[party] += sent.tokens + 128
    return served


def test_tenants_get_uncached_tokens_by_weight_whatever_their_prompts_length():
    heavy, long = Party("heavy", weight=3), Party("long")
    served = tokens_served({heavy: 512, long: 2048, FLOOD: 128})
    assert served[heavy] / served[FLOOD] == pytest.approx(3, rel=0.1)
    assert served[long] / served[FLOOD] == pytest.approx(1, rel=0.1)


def test_a_higher_class_goes_first():
    urgent = Party("urgent", weight=0.01, priority=1)
    assert list(tokens_served({FLOOD: 64, urgent: 2048}, turns=20)) == [urgent]


def test_cached_tokens_are_not_charged():
    door = Door()
    for number in range(100):
        door.arrive(QUIET, key("the same"))
        door.arrive(FLOOD, key(number))
    served = Counter(door.finish()[0] for _ in range(100))
    assert served[QUIET] > 7 * served[FLOOD] > 0


def test_one_huge_prompt_at_a_time_is_paid_for():
    door = Door()
    for number in range(200):
        door.arrive(FLOOD, key(number))
    door.arrive(QUIET, key("a", 50_000))
    while door.finish()[0] != QUIET:
        pass
    door.arrive(QUIET, key("b", 50_000))
    assert [door.finish()[0] for _ in range(40)] == [FLOOD] * 40


def test_a_warm_prefix_goes_first_but_nobody_starves():
    door = Door(replicas=2)
    (_, first, _), (_, second, there) = (door.arrive(FLOOD, key(seed)) for seed in "ab")
    door.arrive(FLOOD, first)
    for _ in range(100):
        door.arrive(FLOOD, second)
    served = [door.finish(at=1) for _ in range(LOOKAHEAD + 1)]
    assert [sent for _, sent, _ in served] == [second] * LOOKAHEAD + [first]
    assert {placement.replica for *_, placement in served[:-1]} == {there.replica}


def test_a_lone_tenant_gets_every_slot_and_a_flood_in_company_leaves_some():
    alone, shared = Door(slots=64), Door(slots=64)
    shared.arrive(QUIET, key("q"))
    shared.finish()
    for door in (alone, shared):
        for number in range(100):
            door.arrive(FLOOD, key(number, 64))
    assert (len(alone.open), len(shared.open)) == (64, 61)
    assert shared.arrive(QUIET, key("q"))[0] == QUIET
    assert shared.finish() is None


def test_a_flood_in_company_is_sent_just_in_time():
    door = Door(slots=1000)
    door.arrive(QUIET, key("q"))
    for number in range(50):
        door.arrive(FLOOD, key(number, 4000), prefills=False)  # 0.2 s each
    assert len(door.open) == 2
    door.now = 0.1
    assert door.release() is None
    door.now = 0.205
    assert door.release()


@pytest.mark.parametrize(("tokens", "stays"), [(256, False), (4096, True)])
def test_a_light_tenant_waits_for_its_prefix_only_if_that_is_worth_it(tokens, stays):
    door = Door(replicas=2, slots=1000)
    holder = door.arrive(QUIET, key("q", tokens))[2].replica
    door.finish()
    for replica in door.placer.serving:
        size = 4000 if replica is holder else 400  # 200 ms and 20 ms
        door.placer.place(key(replica.name, size), 0, among=replica.bit)
        door.gate.enter(FLOOD)
    door.arrive(FLOOD, key(1))
    door.gate.queue.add(Waiter(QUIET, key("q", tokens), 1, 0, None))
    waiter, among = door.gate.release(0)
    assert (waiter.party, bool(among & holder.bit)) == (QUIET, stays)


def test_a_slow_pass_does_not_count_as_work_on_what_waits_behind_it():
    door = Door(slots=1000)
    door.arrive(FLOOD, key(0, 4000), prefills=False)
    door.now = 0.1
    door.arrive(FLOOD, key(1, 2000), prefills=False)
    assert door.placer.backlog(door.placer.replicas["r0"], 0.4) == pytest.approx(0.1)


@pytest.mark.parametrize(("elsewhere", "batch"), [(500, 2), (2000, 3), (20_000, 3)])
def test_batches_are_sized_so_that_replicas_come_free_in_turn(elsewhere, batch):
    door = Door(replicas=2, slots=1000)
    for party in (QUIET, FLOOD):
        door.gate.lets_through(party, 0)
    door.placer.place(key("other", elsewhere), 0, among=door.placer.replicas["r0"].bit)
    for number in range(9):
        door.gate.queue.add(Waiter(FLOOD, key(number, 1100), 1, 0, None))  # 55 ms each
    while door.release(prefills=False):
        pass
    assert door.placer.replicas["r1"].active == batch


def test_a_request_that_waits_for_something_else_holds_nobody_back():
    door = Door(slots=1000)
    door.arrive(FLOOD, key("compiling", 40_000), prefills=False)
    door.now = 5
    assert all(door.arrive(FLOOD, key(number)) for number in range(20))


@pytest.mark.parametrize(
    ("used", "waiting", "slots"), [(100, 0, 256), (980, 0, 40), (600, 3, 50)], ids=str
)
def test_memory_limits_the_slots(used, waiting, slots):
    placer = Door().placer
    placer.is_contested = True
    for _ in range(2):
        placer.take_report("r0", RankLoad(0, 40, waiting, 0, used, 1000, 256))
    assert placer.replicas["r0"].slots == slots


def test_a_router_keeps_its_share_when_others_fill_the_replica():
    door = Door(slots=8)
    door.gate.routers = 2
    door.placer.set_peer_load("r0", 8, 100_000, 0)
    assert sum(bool(door.arrive(FLOOD, key(number))) for number in range(10)) == 4


def test_a_bucket_holds_a_minutes_allowance_and_remembers_debt():
    bucket = Bucket(per_minute=60)
    bucket.spend(59, now=1000)
    assert bucket.wait(1000) == 0
    bucket.spend(31, now=1000)
    assert [bucket.wait(now) for now in (1000, 1030, 1031)] == [31, 1, 0]
    bucket.spend(-1000, now=1031)
    bucket.spend(60, now=1031)
    assert bucket.wait(1031) == 1


@pytest.mark.parametrize(
    ("shape", "body", "width"),
    [
        (Shape.CHAT, {"n": "3", "prompt": ["ignored"] * 9}, 3),
        (Shape.MESSAGES, {"n": 3}, 1),
        (Shape.COMPLETION, {"n": 2.0, "prompt": [[1], [2]]}, 4),
        (Shape.COMPLETION, {"n": [], "prompt": [1, 2]}, 1),
        (Shape.GENERATE, {"sampling_params": [{"n": 3}] * 2, "text": ["a", "b"]}, 6),
    ],
)
def test_a_request_is_as_wide_as_the_engine_makes_it(shape, body, width):
    assert width_of(shape, body) == width


def test_a_batch_is_counted_once_and_placement_sees_it():
    placer = Door(replicas=2, slots=32).placer
    wide = placer.place(None, 0, width=20).replica
    placer.take_report(wide.name, RankLoad(num_running_reqs=20, max_running_requests=32))
    assert wide.unseen_active == 0
    assert wide not in [placer.place(each, 0).replica for each in (None, None, key(1), key(2))]


def test_waiters_for_one_replica_do_not_hide_those_behind_them():
    door = Door(replicas=2)
    full = door.arrive(FLOOD, key(0))[2].replica
    for _ in range(3 * LOOKAHEAD):
        door.gate.queue.add(Waiter(FLOOD, None, 1, 0, None, only=full.bit))
    assert door.arrive(FLOOD, key(1))[2].replica is not full
    assert door.release() is None


@pytest.mark.parametrize("name", ["r0", "r1"])
def test_a_light_tenants_follow_up_gets_a_spare_slot_on_its_own_replica(name):
    door = Door(replicas=2, slots=32)
    door.gate.lets_through(QUIET, 0)
    for number in range(80):
        door.arrive(FLOOD, key(number, 64))
    pinned = Waiter(QUIET, None, 1, 0, None, only=door.placer.replicas[name].bit)
    door.gate.queue.add(pinned)
    assert door.gate.release(0)[0] is pinned
