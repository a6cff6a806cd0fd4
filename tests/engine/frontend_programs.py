"""SGLang's frontend language against a URL. It runs in the engine's environment."""

import json
import sys

import sglang as sgl
import tiktoken
import tiktoken.registry

URL, KEY = sys.argv[1:]
STORY = "Paris is the capital of France, Rome of Italy, and Madrid of Spain. " * 6


@sgl.function
def quiz(s, country):
    s += STORY + f"The capital of {country} is" + sgl.gen("city", max_tokens=2)
    s += "\nIt is in" + sgl.select("continent", [" Europe", " Asia"])
    s += ". Year: " + sgl.gen("year", regex=r"[12]\d{3}", max_tokens=6)


@sgl.function
def forked(s):
    s += "Forks. " + STORY + sgl.gen("lead", max_tokens=1)
    branches = s.fork(3)
    for branch, country in zip(branches, ("France", "Italy", "Spain"), strict=True):
        branch += f"\nThe capital of {country} is" + sgl.gen("city", max_tokens=2)
    branches.join()
    s.set_var("cached", [each.get_meta_info("city")["cached_tokens"] for each in branches])


@sgl.function(num_api_spec_tokens=16)
def speculative(s):
    s += "A: one\nB: two\nA: one\nB: two\nA:" + sgl.gen("a", max_tokens=4, stop="\n")
    s += "\nB:" + sgl.gen("b", max_tokens=4, stop="\n")


@sgl.function
def chatting(s):
    s += sgl.user("What is the capital of France?") + sgl.assistant(sgl.gen("a", max_tokens=8))


sgl.set_default_backend(sgl.RuntimeEndpoint(URL, api_key=KEY, chat_template_name="chatml"))
results = {}
batch = quiz.run_batch([{"country": "France"}, {"country": "Italy"}], temperature=0)
results["batch"] = [[state[name] for name in ("city", "continent", "year")] for state in batch]
streamed = quiz.run(country="France", temperature=0, stream=True)
results["streamed"] = "".join(streamed.text_iter("city"))
streamed.sync()
state = forked.run(temperature=0)
results["fork"] = state["city"], state["cached"]

# The backend loads one of OpenAI's vocabularies from the network, and uses it only for `dtype=int`.
tiktoken.registry.ENCODINGS["cl100k_base"] = tiktoken.Encoding(
    "bytes",
    pat_str=".",
    mergeable_ranks={bytes([byte]): byte for byte in range(256)},
    special_tokens={"<|endoftext|>": 256},
)
options = {"base_url": f"{URL}/v1", "api_key": KEY}
backend = sgl.OpenAI("smol", is_chat_model=False, **options)
state = speculative.run(backend=backend, temperature=0)
results["speculative"] = state["a"], state["b"], backend.token_usage.completion_tokens
results["chat"] = chatting.run(backend=sgl.OpenAI("smol", **options), temperature=0)["a"]
print(json.dumps(results))
