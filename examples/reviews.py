"""Analyse reviews in SGLang's own language: fork, select and join. It needs the package sglang.

The branches of a fork share their prefix, so they go to the replica that has it.
"""

import os

import sglang as sgl

ASPECTS = ("food", "service", "price")
REVIEWS = (
    "The soup was wonderful and the bread was fresh, but we waited an hour for a rude waiter.",
    "Cold fries and a dry burger. The staff were kind, and it was very cheap.",
)


@sgl.function
def analyse(s, review):
    s += sgl.user(f"Here is a review of a restaurant: {review}")
    branches = s.fork(len(ASPECTS))
    for branch, aspect in zip(branches, ASPECTS, strict=True):
        branch += sgl.user(f"Was the {aspect} good or bad?")
        branch += sgl.assistant(f"The {aspect} was" + sgl.select("verdict", [" good", " bad"]))
    branches.join()
    verdicts = ", ".join(f"{a}:{v}" for a, v in zip(ASPECTS, s["verdict"], strict=True))
    s += sgl.user(f"Given that ({verdicts}), rate it from 1 to 5.")
    s += sgl.assistant(sgl.gen("stars", regex="[1-5]", max_tokens=2))


router = sgl.RuntimeEndpoint(
    os.environ.get("STOKER_BASE_URL", "http://127.0.0.1:30000"),
    api_key=os.environ.get("STOKER_CLIENT_KEY"),
    chat_template_name="chatml",  # SGLang guesses it from the model's path, and not for SmolLM2
)
for state in analyse.run_batch([{"review": r} for r in REVIEWS], backend=router, temperature=0):
    print(
        f"{state['stars']} stars;", *(a + v for a, v in zip(ASPECTS, state["verdict"], strict=True))
    )
