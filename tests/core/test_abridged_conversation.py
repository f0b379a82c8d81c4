"""The user's words, and the latest of them above all, are the last to go."""

import pytest

from perdure import Msg
from perdure.core.context.abridged_conversation import shorten, without_oldest
from tests.models.support import assistant, call, result

STEPS = [block for n in range(40) for block in (call(f"c{n}"), result(f"c{n}", "x" * 98))]
TASK, PASTED, AND_THEN = "Mend TICKET-77.", "pasted " * 100, "Do not deploy."
TALK = [Msg(content=TASK), Msg(content=PASTED), assistant(*STEPS[:40])]
TALK += [Msg(content=AND_THEN), assistant(*STEPS[40:])]


@pytest.mark.parametrize(
    ("room", "said", "calls"),
    [
        (1000, [TASK, PASTED, AND_THEN], ["c38", "c38", "c39", "c39"]),
        (100, [TASK, AND_THEN], []),
        (20, [AND_THEN], []),
        (5, [], []),
    ],
)
def test_whole_blocks_are_left_out(room, said, calls):
    kept = without_oldest(TALK, room, len)
    assert [message.text for message in kept if message.role == "user"] == said
    assert [b.id for m in kept if m.role == "assistant" for b in m.content] == calls


def test_an_outline_keeps_an_instruction_from_the_middle():
    outline = shorten(TALK, 500, len, results=True)
    assert TASK in outline and AND_THEN in outline and "left out" in outline
