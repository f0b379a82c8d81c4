"""Reasoning between tags is thinking, however the stream is split."""

from itertools import combinations, pairwise

import pytest

from perdure.core.turns.model_turn import Turn
from perdure.core.turns.think_tags import ThinkTags
from perdure.models import CallChunk, TextChunk


def blocks_from(chunks):
    tags, turn = ThinkTags(), Turn()
    for piece in [*(piece for chunk in chunks for piece in tags.feed(chunk)), *tags.flush()]:
        turn.add(piece)
    return turn.blocks()


@pytest.mark.parametrize(
    ("written", "thinking", "text"),
    [
        ("<think>Hm.</think>Yes.", "Hm.", "Yes."),
        ("\n<think>a < b </t></think>\n\n{}", "a < b </t>", "{}"),
        ("<thinking>Hm.</thinking> <think>", "Hm.", "<think>"),
        ("<thought></thought>Yes. ", "", "Yes. "),
        ("<think>Cut off </thi", "Cut off </thi", ""),
        ("Write <think>a</think>.", "", "Write <think>a</think>."),
        (" <thin>a", "", " <thin>a"),
        ("<th", "", "<th"),
    ],
)
def test_any_split_gives_the_same_blocks(written, thinking, text):
    for cuts in combinations(range(len(written) + 1), 2):
        blocks = blocks_from(TextChunk(written[a:b]) for a, b in pairwise([0, *cuts, None]))
        assert "".join(b.thinking for b in blocks if b.type == "thinking") == thinking
        assert "".join(b.text for b in blocks if b.type == "text") == text
        assert len(blocks) == bool(thinking) + bool(text)


def test_held_text_keeps_its_place_before_a_call_and_its_extras():
    chunks = [TextChunk("<", 0), TextChunk("", 0, {"id": 1}), CallChunk("pay", "{}")]
    text, call = blocks_from(chunks)
    assert (text.text, text.extras, call.name) == ("<", {"id": 1}, "pay")
