import random
from dataclasses import replace

import pytest

from stoker.prompts.blocks import pack
from stoker.wire.kv_events import BlockRemoved, BlockStored
from stoker_sim.profiles import PROFILES
from stoker_sim.scheduler import Hardware, Job, Scheduler

H100 = PROFILES["llama-8b-h100"]


def job(*runs, answer=1, **options):
    """A prompt made of runs of (token, length)."""
    prompt = b"".join(pack([token]) * length for token, length in runs)
    return Job(prompt, pack([99]) * answer, lambda _: None, **options)


def run(scheduler, *jobs, most_steps=2**31):
    """Serve them together, and return the seconds that it took."""
    scheduler.waiting.extend(jobs)
    total = 0
    while (seconds := scheduler.begin(most_steps)) is not None:
        total += seconds
        scheduler.end()
        assert scheduler.memory.used <= scheduler.cache.capacity >= scheduler.cache.size
    assert all(each.written == each.answer_tokens for each in jobs)
    assert scheduler.memory.used == 0
    return total


def hits(hardware, *jobs):
    scheduler = Scheduler(hardware)
    for each in jobs:
        run(scheduler, each)
    return [each.cached for each in jobs]


def test_new_tokens_cost_more_after_a_long_context():
    scheduler = Scheduler(H100)
    alone = run(scheduler, job((1, 1024)))
    run(scheduler, job((2, 65_536)))
    after = run(scheduler, job((2, 65_536), (3, 1024)))
    assert (alone, after) == pytest.approx((0.02394, 0.08219), rel=0.001)


def test_the_constant_profile_charges_nothing_for_context():
    assert run(Scheduler(PROFILES["constant"]), job((1, 8000), answer=11)) == pytest.approx(
        0.008 + 0.4 + 10 * 0.00815
    )


@pytest.mark.parametrize("profile", PROFILES)
def test_steps_taken_as_one_cost_the_same_and_speed_scales_every_term(profile):
    def seconds(hardware, most_steps):
        jobs = [job((n, 9000), answer=40 + n) for n in range(4)]
        return run(Scheduler(hardware), *jobs, most_steps=most_steps)

    hardware = PROFILES[profile]
    assert seconds(hardware, 1) == pytest.approx(3 * seconds(hardware.faster(3), 1000))


def test_decode_is_cut_short_at_the_end_of_the_step_under_way():
    scheduler = Scheduler(Hardware(step_base=1, step_per_request=0))
    scheduler.waiting.append(running := job((1, 10), answer=100))
    scheduler.begin(), scheduler.end()
    assert (scheduler.begin(1000), scheduler.cut_short(2.5)) == (99, 3)
    scheduler.end()
    assert running.written == 4


def test_a_growing_answer_evicts_cached_prompts():
    old, again = job((1, 400)), job((1, 400))
    assert hits(Hardware(1000), old, job((2, 400), answer=150), again)[-1] == 384
    old, again = job((1, 400)), job((1, 400))
    assert hits(Hardware(1000), old, job((2, 400), answer=250), again)[-1] == 0


@pytest.mark.parametrize(("ignore_eos", "retractions"), [(False, 1), (True, 0)])
def test_the_request_that_has_written_least_is_retracted_when_memory_runs_out(
    ignore_eos, retractions
):
    scheduler = Scheduler(Hardware(1100))
    first, second = (job((n, 100), answer=500, ignore_eos=ignore_eos) for n in (1, 2))
    scheduler.waiting.append(first)
    for _ in range(2):
        scheduler.begin(), scheduler.end()
    run(scheduler, second)
    assert (first.retractions, second.retractions, second.cached) == (0, retractions, 0)


def test_what_the_gpu_evicts_is_loaded_from_the_host_faster_than_it_is_computed():
    scheduler = Scheduler(replace(H100, cache_tokens=9000, host_cache_tokens=18_000), True)
    cold = run(scheduler, job((1, 8001)))
    run(scheduler, job((2, 8001)))
    loaded = run(scheduler, again := job((1, 8001)))
    assert (again.cached, again.from_host) == (8000, 8000)
    assert loaded == pytest.approx(8000 / H100.host_load_rate) and loaded < cold / 5
    first, *others = scheduler.cache.events
    assert [(type(e), e.medium) for e in others if e.block_hashes == first.block_hashes] == [
        (BlockStored, "CPU_PINNED"),
        (BlockRemoved, "GPU"),
        (BlockStored, "GPU"),
    ]


def test_a_hybrid_model_reuses_only_checkpoints_on_its_grid():
    hybrid = Hardware(page_size=1, state_grid=64)
    assert hits(hybrid, job((1, 300)), job((1, 300), (2, 100))) == [0, 256]
    assert hits(hybrid, *(job((1, 300), (n, 200)) for n in (2, 3, 4))) == [0, 0, 256]


def test_a_sliding_window_model_cannot_branch_off_the_middle_of_a_long_prompt():
    windowed = Hardware(page_size=1, sliding_window=128)
    assert hits(windowed, job((1, 300)), job((1, 300)), job((1, 300), (2, 9))) == [0, 299, 300]
    assert hits(windowed, *(job((1, 300), (n, 200)) for n in (2, 3, 4))) == [0, 0, 300]
    assert hits(windowed, *(job((1, 50), (n, 50)) for n in (2, 3))) == [0, 50]


def test_eagle_shortens_each_hit_by_a_token_and_publishes_pairs():
    eagle = Hardware(page_size=1, eagle=True)
    assert hits(eagle, job((1, 100)), job((1, 100)), job((1, 50), (2, 50))) == [0, 98, 49]
    run(scheduler := Scheduler(eagle, publishes=True), job((1, 1), (2, 1), (3, 1)))
    assert scheduler.cache.events[0].token_ids == [(1, 2), (2, 3)]


def test_an_image_shows_in_events_as_a_pad_id_wider_than_a_token():
    scheduler = Scheduler(Hardware(page_size=1, image_token=7), publishes=True)
    run(scheduler, job((1, 1), (7, 1)))
    assert [each.bit_length() for each in scheduler.cache.events[0].token_ids] == [1, 62]


def test_a_pipeline_reports_one_stage_of_its_running_requests():
    scheduler = Scheduler(Hardware(pipeline_stages=4))
    scheduler.waiting.extend(job((n, 10), answer=9) for n in range(8))
    scheduler.begin(), scheduler.end()
    assert (len(scheduler.running), scheduler.load().num_running_reqs) == (8, 2)


@pytest.mark.parametrize(
    "model", [{}, {"state_grid": 64}, {"sliding_window": 128}, {"eagle": True}]
)
def test_every_request_ends_and_frees_its_memory_under_pressure(model):
    chance = random.Random(0)
    scheduler = Scheduler(Hardware(2000, chunk_tokens=256, host_cache_tokens=4000, **model))
    jobs = [
        job(
            (chance.randrange(6), chance.randint(300, 500)),
            (10 + n, chance.randint(1, 100)),
            answer=chance.randint(0, 900),
            ignore_eos=False,
        )
        for n in range(60)
    ]
    run(scheduler, *jobs)
    assert any(each.retractions for each in jobs) and any(each.from_host for each in jobs)
