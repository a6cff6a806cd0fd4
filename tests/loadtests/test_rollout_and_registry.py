import pytest

from stoker_cli.main import run

pytestmark = [
    pytest.mark.process,
    pytest.mark.redis,
    pytest.mark.usefixtures("redis", "tokenizer_dir"),
]


def row(output, name):
    (line,) = [line.strip() for line in output.splitlines() if line.strip().startswith(name)]
    return line.removeprefix(name).split()


def test_a_short_rollout_loses_no_request_cold_or_warmed(monkeypatch, capsys):
    for name, seconds in {"FILL": 2, "STEADY": 1, "TURN": 3, "LOAD": 0}.items():
        monkeypatch.setattr(f"stoker_bench.warming._{name}_SECONDS", seconds)
    assert run(["bench", "rollout", "--replicas=3", "--workloads=chats", "--load=0.3"]) == 0
    figures = row(capsys.readouterr().out, "the whole rollout")
    assert [(float(hits) > 50, failed) for hits, _, _, failed in (figures[:4], figures[4:])] == [
        (True, "0")
    ] * 2


def test_the_registry_benchmark_prints_a_row_for_each_count(capsys):
    assert run(["bench", "registry", "--schemas", "200"]) == 0
    assert len(row(capsys.readouterr().out, "200")) == 5


def test_a_rollout_keeps_the_histories_that_are_lost_without_handoff(monkeypatch, capsys):
    quick = {"FILL_SECONDS": 1, "STEADY_SECONDS": 1, "LOAD_SECONDS": 0.5, "PAUSES": (0.5, 1)}
    for name, value in (quick | {"CONVERSATIONS_EACH": 3, "LONGEST": 8000}).items():
        monkeypatch.setattr(f"stoker_bench.rollout._{name}", value)
    assert run(["bench", "rollout", "--replicas=2", "--contenders", "stoker", "no-handoff"]) == 0
    output = capsys.readouterr().out
    (_, kept, _, _, failed, _), (_, lost, *_) = row(output, "stoker"), row(output, "no-handoff")
    assert failed == "0" and float(lost) > max(0.5, 3 * float(kept))
