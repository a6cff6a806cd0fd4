"""Questions over shared documents, with the OpenAI client.

A cache matches from the first token on. So the documents go before the question, and in a fixed
order, not by their score.
"""

import os
import re

from openai import OpenAI

DOCUMENTS = {
    "leave": "Staff get 28 days of paid leave a year. Up to five days may be carried over into "
    "the next year. Leave is booked with your manager, at least two weeks ahead.",
    "travel": "Trains are booked in second class. A flight needs a director's approval. "
    "Hotels may cost up to 120 euros a night, and receipts are due within a month.",
    "holidays": "The office closes between Christmas and New Year. Those days are paid, and do "
    "not count as leave. Staff who are on call then get the days back in January.",
}
QUESTIONS = ("How many days of paid leave do staff get?", "Are the Christmas days paid leave?")


def words(text):
    return set(re.findall(r"\w+", text.lower()))


def retrieve(question, count=2):
    best = sorted(DOCUMENTS, key=lambda name: -len(words(DOCUMENTS[name]) & words(question)))
    return [DOCUMENTS[name] for name in sorted(best[:count])]


url = os.environ.get("STOKER_BASE_URL", "http://127.0.0.1:30000")
with OpenAI(base_url=f"{url}/v1", api_key=os.environ.get("STOKER_CLIENT_KEY", "none")) as client:
    model = client.models.list().data[0].id
    for question in QUESTIONS:
        prompt = "\n\n".join([*retrieve(question), question])
        reply = client.chat.completions.create(
            model=model,
            messages=[{"role": "user", "content": prompt}],
            temperature=0,
            max_tokens=24,
        )
        details = reply.usage.prompt_tokens_details
        cached = details.cached_tokens if details else 0
        print(f"{reply.choices[0].message.content} ({cached} tokens cached)")
