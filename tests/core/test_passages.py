"""Texts are joined into passages to be shown, and only a web address may become a link."""

import pytest

from perdure import Citation, TextBlock
from perdure.core.passages import joined, web_url, with_marks
from tests.support.provider_turns import ANSWER, FOUND, RESEARCH, TABLE, streamed


def test_a_sentence_that_citations_split_is_whole_again():
    remark, tool, answer, *files = joined(streamed(RESEARCH)[1])
    assert (remark.text, tool.type, len(files)) == ("Let me look.", "provider_tool", 3)
    spans = [answer.text[cited.start : cited.end] for cited in answer.citations]
    assert (answer.text, spans) == (ANSWER, ["noon**", " today.", " today."])
    assert with_marks(answer) == "🌊 High tide is **at noon** [1] today. [1][2]"


def test_commentary_and_a_providers_tool_keep_texts_apart():
    blocks = [TextBlock(text="a", commentary=True), TextBlock(text="b"), FOUND, TextBlock(text="c")]
    assert joined(blocks) == blocks


@pytest.mark.parametrize(
    ("text", "span", "marked"),
    [
        ("One.\n\nTwo.", {"start": 0, "end": 6}, "One. [1]\n\nTwo."),
        ("One.", {"start": 9, "end": 99}, "One. [1]"),
        ("```\nx = 1\n```", {"start": 4, "end": 9}, "```\nx = 1\n```"),
        ("```\nx = 1\n```\n", {}, "```\nx = 1\n```\n"),
    ],
)
def test_a_mark_follows_its_words_and_stays_out_of_code(text, span, marked):
    [passage] = joined([TextBlock(text=text, citations=[Citation(title="A", **span)])])
    assert with_marks(passage) == marked


@pytest.mark.parametrize(
    "url",
    [
        "javascript:alert(1)//https://a.example",
        " https://a.example",
        "data:text/html,a",
        "//a.example",
        "https://",
        "https://[a",
        "https://bank.example@a.example",
        "https://bank.example\\.a.example",
        "https://a.example/\u202e",
        None,
    ],
)
def test_what_is_no_link(url):
    assert (web_url(url), web_url(TABLE.url)) == (None, TABLE.url)
