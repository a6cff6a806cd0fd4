"""The benchmark's workloads for Locust.

    locust -f loadtests/locustfile.py --host http://127.0.0.1:30000 --workload chats

Beside each route's own row, the statistics have a `first token` row, and the hit rate is printed
at the end. Users take the workload's requests in order, and start it again when it runs out.
"""

import os
from collections import Counter
from itertools import cycle
from pathlib import Path
from time import perf_counter

from locust import HttpUser, events, task

from stoker.wire.stream import StreamScanner
from stoker_bench.model import DEFAULT_TOKENIZER
from stoker_bench.scenario import Setup, workload_of
from stoker_bench.workloads.base import Size


@events.init_command_line_parser.add_listener
def add_flags(parser):
    parser.add_argument("--workload", default="chats", help="as for `stoker bench compare`")
    parser.add_argument("--replicas", type=int, default=8, help="the fleet that it is sized for")
    parser.add_argument("--corpus", default=os.environ.get("STOKER_CORPUS", ""))
    parser.add_argument("--tokenizer-path", default=DEFAULT_TOKENIZER)
    parser.add_argument("--model", default="default")
    parser.add_argument("--api-key", default="", is_secret=True, env_var="STOKER_API_KEY")


@events.test_start.add_listener
def load_workload(environment, **_):
    options = environment.parsed_options
    # Each Locust worker gets other conversations.
    size = Size(20_000, options.replicas, seed=getattr(environment.runner, "worker_index", 0))
    corpus = Path(options.corpus) if options.corpus else None
    workload = workload_of(Setup(options.workload, size, options.tokenizer_path, corpus=corpus))
    environment.requests = cycle(workload.requests)
    environment.tokens = Counter()


@events.test_stop.add_listener
def print_hit_rate(environment, **_):
    if (tokens := environment.tokens)["prompt"]:
        print(f"hit rate: {tokens['cached'] / tokens['prompt']:.1%} of {tokens['prompt']} tokens")


class Client(HttpUser):
    """Sends the workload's requests one after another, and reports their first-token times."""

    @task
    def send_next_request(self):
        environment = self.environment
        options, request = environment.parsed_options, next(environment.requests)
        headers = {"authorization": f"Bearer {options.api_key}"} if options.api_key else {}
        body = request.body(options.model)
        scanner = StreamScanner(request.api.shape)
        began, first_token = perf_counter(), None
        with self.client.post(
            request.api.path, json=body, headers=headers, stream=True, catch_response=True
        ) as response:
            for data in response.iter_content(None) if response.status_code == 200 else ():
                scanner.feed(data)
                if scanner.has_output and first_token is None:
                    first_token = perf_counter() - began
            response.request_meta["response_time"] = (perf_counter() - began) * 1000
            if scanner.error or not scanner.finished:
                response.failure(f"status {scanner.error or response.status_code}, or cut short")
                return
        if first_token is not None:
            environment.events.request.fire(
                request_type="SSE",
                name="first token",
                response_time=first_token * 1000,
                response_length=0,
            )
        if scanner.usage and scanner.usage.cached is not None:
            environment.tokens.update(prompt=scanner.usage.prompt, cached=scanner.usage.cached)
