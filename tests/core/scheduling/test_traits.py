import msgspec
import pytest

from stoker.scheduling.traits import Traits, traits_of
from stoker.wire.reports import ServerInfo
from tests.core.scheduling.support import Harness, key

TIERED = {"enable_hierarchical_cache": True, "hicache_ratio": 2.0}


def state(**fields):
    return {"internal_states": [fields]}


@pytest.mark.parametrize(
    ("said", "traits"),
    [
        ({"hicache_ratio": 2.0} | state(memory_usage={"token_capacity_swa": None}), Traits()),
        (TIERED, Traits(host_tokens=800_000)),
        (TIERED | state(hicache_ratio=1.5), Traits(host_tokens=600_000)),
        (TIERED | {"hicache_size": 200} | state(memory_usage={"kvcache": 50}), Traits(1_490_116)),
        (TIERED | {"hicache_host_memory_mode": "buffer_only"}, Traits()),
        ({"uses_mamba_radix_cache": True}, Traits(needs_checkpoints=True)),
        (state(memory_usage={"token_capacity_swa": 9000}), Traits(needs_checkpoints=True)),
        ({"pp_size": 4}, Traits(pipeline_stages=4)),
    ],
)
def test_traits_are_read_from_what_a_worker_says_of_itself(said, traits):
    said = said | {"served_model_name": "m", "max_total_num_tokens": 400_000}
    assert traits_of(msgspec.convert(said, ServerInfo)) == traits


def fleet_of(traits, names="a"):
    fleet = Harness("")
    for name in names:
        fleet.pool.add(name, 4096, traits=traits)
    return fleet


def test_a_host_tier_counts_in_the_capacity_and_keeps_what_the_gpu_evicts():
    fleet = fleet_of(Traits(host_tokens=8192))
    for prompt in (prompts := [key((n, 2048)) for n in range(5)]):
        fleet.serve(prompt)
    index, bit = fleet.pool.index, fleet.pool.replicas["a"].bit
    assert index.fill(bit) == (8192, 8192)
    assert [fleet.held(prompt, "a") for prompt in prompts] == [0, 2048, 2048, 2048, 2048]
    assert [index.off_gpu(bit, prompt) for prompt in prompts] == [0, 2048, 2048, 0, 0]


@pytest.mark.parametrize(("on_host", "on_gpu"), ["ab", "ba"])
def test_a_prefix_on_a_gpu_is_preferred_to_its_copy_on_a_host(on_host, on_gpu):
    fleet = fleet_of(Traits(host_tokens=100_000), "ab")
    for name in "ab":
        fleet.serve(key((1, 2048)), on=name)
    fleet.serve(key((2, 4096)), on=on_host)
    assert fleet.serve(key((1, 2048), (3, 10))) == on_gpu


def predictions(*prompts):
    fleet = fleet_of(Traits(needs_checkpoints=True))
    return [fleet.start(prompt).choice.cached for prompt in prompts]


def test_a_model_that_needs_checkpoints_reuses_a_shared_prefix_from_its_third_use():
    assert predictions(*(key((1, 512), (n, 300)) for n in (2, 3, 4))) == [0, 0, 512]


def test_it_reuses_a_conversation_from_its_second_turn():
    assert predictions(*(key((1, tokens)) for tokens in (300, 600, 900))) == [0, 256, 576]
