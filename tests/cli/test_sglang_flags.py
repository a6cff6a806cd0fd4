"""A launch line that was written for sglang-router."""

import json
import shlex
import subprocess

import pytest

from stoker_bench.routers import install_peer
from stoker_cli.main import run

LIST_FLAGS = """
import argparse, json
from sglang_router.router_args import RouterArgs
RouterArgs.add_cli_args(parser := argparse.ArgumentParser(add_help=False))
print(json.dumps([
    [group.title, each.option_strings[0], each.nargs, each.choices, each.default, each.type in (int, float)]
    for group in parser._action_groups for each in group._group_actions
]))
"""  # noqa: E501
PREFILL, DECODE = "--prefill http://127.0.0.1:1 9000", "--decode http://127.0.0.1:2"
#: Values for the flags that have no default or choice to take.
LINES = {
    "--worker-urls": "--worker-urls http://127.0.0.1:1",
    "--selector": "--service-discovery --selector 'app=sglang tier=gpu'",
    "--service-discovery": "--service-discovery --selector app=sglang",
    "--cors-allowed-origins": "--cors-allowed-origins http://localhost:3000",
    **dict.fromkeys(
        ["--pd-disaggregation", "--prefill", "--decode"], f"--pd-disaggregation {PREFILL} {DECODE}"
    ),
    **dict.fromkeys(
        ["--prefill-selector", "--decode-selector"],
        "--pd-disaggregation --service-discovery --prefill-selector a=p --decode-selector a=d",
    ),
}


@pytest.fixture
def launch(monkeypatch, capsys):
    """Gives the settings, or None if the line is refused, and what the user is told."""

    def launch(line):
        monkeypatch.setattr("stoker_router.serve.serve", (served := []).append)
        status = run(["router", *shlex.split(line)])
        assert status == (0 if served else 2)
        return served[0] if served else None, capsys.readouterr().err

    return launch


def lines_for(flag, nargs, choices, default, is_number):
    if flag in LINES or nargs == 0:
        return [LINES.get(flag, flag)]
    values = choices or [default or (7 if is_number else "hunter2")]
    return [f"{flag} {value}" for value in values]


@pytest.mark.process
@pytest.mark.timeout(400)
def test_every_flag_of_the_real_package_works_or_says_what_to_do(launch):
    listed = subprocess.check_output([install_peer("sglang-router"), "-c", LIST_FLAGS])
    flags, (defaults, _) = json.loads(listed), launch("")
    assert len(flags) > 90
    for group, flag, *about in flags:
        for line in lines_for(flag, *about):
            settings, said = launch(line)
            assert "hunter2" not in said
            is_security = "Security" in group or "Authentication" in group
            if settings is None or (is_security and flag != "--api-key"):
                assert settings is None and f"cannot honour: {flag} (" in said, line
            elif settings == defaults and not hasattr(settings, flag[2:].replace("-", "_")):
                assert f"not needed: {flag} (" in said, line


def test_a_usual_line_starts_and_says_what_it_dropped(launch):
    settings, said = launch(
        "--worker-urls http://a:1 http://b:2 --policy cache_aware --cache-threshold 0.5 "
        "--balance-abs-threshold=32 --dp-aware --host 0.0.0.0 --prometheus-host 127.0.0.1 "
        "--max-concurrent-requests -1 --model-path org/model --disable-retries "
        "--retry-max-retries 5 --port 8000 --health-check-interval-secs 60"
    )
    assert (settings.worker_urls, settings.port) == (("http://a:1", "http://b:2"), 8000)
    assert (settings.host, settings.admin_host) == ("0.0.0.0", "127.0.0.1")
    assert (settings.tokenizer_path, settings.retry_max_retries) == (("org/model",), 0)
    assert "not needed: --cache-threshold, --balance-abs-threshold (" in said
    assert "--dp-aware" in said and "how often load is read" in said


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [("random", "round_robin"), ("power_of_two", "least_load"), ("manual", "prefix")],
)
def test_a_policy_becomes_the_nearest_one_and_says_so(launch, theirs, ours):
    settings, said = launch(f"--policy={theirs}")
    assert settings.policy == ours and f"{theirs} becomes {ours}" in said


def test_all_refusals_come_in_one_line_with_what_to_do(launch):
    settings, said = launch(
        "--tls-cert-path a --tls-key-path b --control-plane-api-keys 1:a:admin:hunter2 "
        "--rate-limit-tokens-per-second 5 --worker-urls grpc://a:1"
    )
    (line,) = said.splitlines()
    assert settings is None and "hunter2" not in line
    assert all(each in line for each in ("ingress", "--admin-token", "--keys-file", "http://"))


def test_stokers_own_flags_pass_in_silence(launch):
    settings, said = launch("--model-path a --tokenizer-path m=b --api-key=--k --worker-urls")
    assert (settings.tokenizer_path, settings.api_key, said) == (("m=b",), "--k", "")
