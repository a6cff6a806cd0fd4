"""Few-shot classification on a warmed prefix.

python classify.py --register    # once; the operator, or `stoker warm`, then caches it
python classify.py "My card was charged twice."
"""

import sys
from typing import Literal

from stoker.client import Client

Team = Literal["billing", "shipping", "login"]

SHOTS = {
    "Why is my invoice higher this month?": "billing",
    "The parcel has not arrived yet.": "shipping",
    "I forgot my password.": "login",
    "I was charged for an order that I cancelled.": "billing",
    "Can you deliver to my office instead?": "shipping",
    "The code from my phone is refused.": "login",
}
PREFIX = [{"role": "system", "content": "Name the team that should answer each ticket."}]
for ticket, team in SHOTS.items():
    PREFIX += [{"role": "user", "content": ticket}, {"role": "assistant", "content": f'"{team}"'}]

with Client() as client:
    if sys.argv[1:] == ["--register"]:
        print(client.register_schema("team", Team).reference)
        print(client.register_prefix("tickets", PREFIX).reference)
    else:
        for ticket in sys.argv[1:] or ["My card was charged twice."]:
            print(client.generate(Team, ticket, messages=PREFIX, schema="team", temperature=0))
