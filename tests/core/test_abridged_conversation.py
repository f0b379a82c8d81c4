"""The user's words, and the latest of them above all, are the last to go."""

import pytest

from perdure import Msg
from perdure.core.context.abridged_conversation import fitted, shorten
from perdure.core.context.context_window import count_blocks
from tests.models.support import assistant, call, result

STEPS = [block for n in range(40) for block in (call(f"c{n}"), result(f"c{n}", "x" * 98))]
TASK, PASTED, AND_THEN = "Mend TICKET-77.", "pasted " * 100, "Do not deploy."
TALK = [Msg(content=TASK), Msg(content=PASTED), assistant(*STEPS[:40])]
TALK += [Msg(content=AND_THEN), assistant(*STEPS[40:])]


def size(messages):
    return sum(count_blocks(message.content, len) for message in messages)


def said(messages):
    return [message.text for message in messages if message.role == "user"]


def calls(messages):
    return [block.id for m in messages for block in m.content if block.type == "tool_call"]


def test_results_go_first():
    kept = fitted(TALK, 4000, len)
    assert (said(kept), calls(kept)) == (said(TALK), calls(TALK)) and size(kept) <= 4000


def test_then_the_models_oldest_steps():
    kept = fitted(TALK, 1200, len)
    assert said(kept) == said(TALK) and size(kept) <= 1200
    assert calls(kept) == calls(TALK)[-len(calls(kept)) :] != calls(TALK)


@pytest.mark.parametrize("after", [[], [Msg(name="perdure", content="A notice.")]])
def test_a_pasted_file_crowds_out_neither_the_steps_nor_the_latest_message(after):
    task, latest = Msg(content=TASK + PASTED * 100), Msg(content="x" * 1000)
    kept = fitted([task, assistant(*STEPS[:4]), latest, *after], 4000, len)
    assert said(kept)[0].startswith(TASK) and said(kept)[1] == latest.text
    assert calls(kept) == ["c0", "c1"] and size(kept) <= 4000


def test_an_outline_keeps_an_instruction_from_the_middle():
    outline = shorten(TALK, 500, len, results=True)
    assert TASK in outline and AND_THEN in outline and "left out" in outline
