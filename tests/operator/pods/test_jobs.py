"""A warming job follows its pod."""

from types import SimpleNamespace

from stoker_operator.pods.assignments import assign
from stoker_operator.pods.jobs import PodJobs
from stoker_operator.registry.reconciler import ReconcileResult
from stoker_operator.warming.job import Job
from tests.core.kube.pods import pod


def test_a_job_lasts_as_long_as_its_engine_and_only_a_restart_can_be_blamed_on_an_item():
    running = {}

    def add(target, declared):
        return running.setdefault(target.name, Job(target, None, declared, None))

    jobs = PodJobs(SimpleNamespace(jobs=running, add=add, remove=running.pop))

    def job_after(*pods):
        jobs.update(assign(pods, []), ReconcileResult())
        return running.get("a")

    first = job_after(pod(uid="1"))
    assert first.target.is_gated
    first.progress.is_finished = True
    assert job_after(pod(uid="1", gate="restart 0: warm")) is first
    assert not first.target.is_gated

    restarted = pod(uid="1", gate="restart 0: warm", restarts=(1, 0))
    assert not jobs.progress_of(assign([restarted], [])["a"]).is_finished
    second = job_after(restarted)
    assert (second.target.is_gated, first.target.is_leaving) == (True, False)

    third = job_after(pod(uid="2"))
    assert second.target.is_leaving
    assert job_after() is None
    assert third.target.is_leaving
