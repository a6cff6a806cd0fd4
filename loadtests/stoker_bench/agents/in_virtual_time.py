"""Play scripts on a virtual fleet."""

from collections.abc import Iterable, Sequence
from functools import partial
from itertools import count

from stoker_bench.agents.figures import Log
from stoker_bench.agents.scripts import Script
from stoker_bench.agents.tokens import encode
from stoker_bench.results import Outcome
from stoker_bench.scenario import filler_answer
from stoker_bench.virtual import VirtualFleet


def play(
    fleet: VirtualFleet,
    scripts: Sequence[Script],
    chats: Iterable[Script] = (),
    at_least: float = 0,
) -> Log:
    log, numbers, coming = Log(scripts, at_least), count(), iter(chats)

    def plan(script: Script, at: int) -> None:
        if at < len(script.turns):
            fleet.at(fleet.now + script.turns[at].pause, partial(send, script, at))

    def send(script: Script, at: int) -> None:
        def on_done(outcome: Outcome) -> None:
            log.add(script.kind, outcome, fleet.now)
            plan(script, at + 1)

        if not log.is_over(fleet.now):
            turn = script.turns[at]
            answer = filler_answer(next(numbers), turn.answer)
            fleet.send(*encode(turn), answer, on_done, script.tenant)

    def plan_a_chat() -> None:
        if not log.is_over(fleet.now) and (chat := next(coming, None)):
            fleet.at(chat.turns[0].pause, partial(send, chat, 0))
            fleet.at(chat.turns[0].pause, plan_a_chat)

    for script in scripts:
        plan(script, 0)
    plan_a_chat()
    fleet.run()
    return log
