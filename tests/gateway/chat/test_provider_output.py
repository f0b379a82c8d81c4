"""A provider's tools, citations and files in both protocols, with no server."""

import json

import pytest

from perdure import DataBlock, Draft
from perdure.gateway.chat.ag_ui import messages
from perdure.gateway.chat.ag_ui import output as ag_ui
from perdure.gateway.chat.ai_sdk import output as ai_sdk
from perdure.gateway.chat.ai_sdk.history import history
from perdure.gateway.chat.contents import harmless_type
from perdure.models import TextChunk, ThinkingChunk
from tests.gateway.chat.test_translation import (
    AG_UI_EVENT,
    HELLO,
    HI,
    run_input,
    thread,
    translated,
)
from tests.support.provider_turns import (
    ANSWER,
    CHART,
    FOUND,
    RESEARCH,
    SEARCH,
    TABLE,
    TRAP,
    streamed,
)

SIGNED = ThinkingChunk("", "signed", extras={"test": "signature"})
TURNS = {
    "research": RESEARCH,
    "a tool that ends late": [SEARCH, CHART, TextChunk("So.", citations=[TABLE]), FOUND],
    "a tool that is cut short": [TextChunk("One.", "a"), SEARCH, TextChunk("Two.", "b")],
    "a signature in a passage": [TextChunk("One, ", "a"), SIGNED, TextChunk("two.", "b")],
    "a file that is replaced": [CHART, CHART.but(name="better.png")],
}


def stored(chunks):
    return thread(HELLO, HI.but(content=streamed(chunks)[1]))


def in_ag_ui(whole):
    groups = messages.messages_of(whole)
    return [one.model_dump(by_alias=True, exclude_none=True) for group in groups for one in group]


@pytest.mark.parametrize("name", TURNS)
def test_whenever_a_client_joins_it_ends_with_what_is_stored(name):
    events, blocks = streamed(TURNS[name])
    whole = thread(HELLO, HI.but(content=blocks))
    for joined in range(1, len(events)):
        draft = Draft()
        for event in events[:joined]:
            draft.add(event)
        late = thread(HELLO, draft=draft)
        sent = translated(late, ag_ui.AgUiTranslator(run_input(), late), *events[joined:])
        assert (history(late), in_ag_ui(late)) == (history(whole), in_ag_ui(whole)), joined
        for event in sent:
            AG_UI_EVENT.validate_python(event)
        assert "null" not in json.dumps(sent)
        assert (TABLE.url in json.dumps(sent)) == (TABLE.url in json.dumps(in_ag_ui(whole)))


def test_the_ai_sdk_gets_its_own_kinds_of_part():
    _, remark, tool, answer, *rest = history(stored(RESEARCH))[1]["parts"]
    assert remark["providerMetadata"] == {"perdure": {"commentary": True}}
    assert tool == {
        "type": "dynamic-tool",
        "toolName": "web_search",
        "toolCallId": tool["toolCallId"],
        "providerExecuted": True,
        "state": "output-available",
        "input": {"query": "tides"},
        "output": FOUND.output,
        "toolMetadata": {"fee": 0.01},
    }
    assert [(one["type"], one.get("mediaType"), one.get("url", "")[:21]) for one in rest] == [
        ("file", "image/png", "data:image/png;base64"),
        ("file", "text/plain", "data:text/plain;base6"),
        ("source-url", None, "https://files.example"),
        ("source-url", None, "https://tides.example"),
        ("source-document", "text/plain", ""),
    ]
    cited, units = answer["citations"][0], answer["text"].encode("utf-16-le")
    assert units[2 * cited["startIndex"] : 2 * cited["endIndex"]].decode("utf-16-le") == "noon**"
    assert (answer["text"], cited["citedText"]) == (ANSWER, TABLE.quote)
    assert cited["source"]["id"] == rest[3]["sourceId"]


def test_neither_protocol_has_extras_or_an_address_that_could_run():
    for shown in (history(stored(RESEARCH)), in_ag_ui(stored(RESEARCH))):
        text = json.dumps(shown)
        assert TRAP.title in text and TRAP.url not in text and "container-7" not in text


def test_a_fee_that_is_not_known_is_said_to_be_so():
    whole = stored([FOUND.but(fee=None)])
    assert history(whole)[1]["parts"][1]["toolMetadata"] == {"unpriced": True}
    [call] = in_ag_ui(whole)[1]["toolCalls"]
    assert call["metadata"] == {"providerExecuted": True, "unpriced": True}


def test_ag_ui_never_has_a_providers_call_without_its_result():
    events = streamed(RESEARCH)[0]
    running = thread(HELLO, draft=Draft())
    translator = ag_ui.AgUiTranslator(run_input(), running)
    for event in events:
        sent = [one["type"] for change in running.take(event) for one in translator.take(change)]
        assert sent.count("TOOL_CALL_START") == sent.count("TOOL_CALL_RESULT")
        held = in_ag_ui(running)
        assert sum("toolCalls" in one for one in held) == sum("toolCallId" in one for one in held)
    assert any("toolCalls" in one for one in held)


def test_a_passage_that_grew_in_its_middle_is_written_anew():
    events, _ = streamed([TextChunk("One", "a"), TextChunk(" three.", "b"), TextChunk(" two", "a")])
    running = thread(HELLO, draft=Draft())
    sent = translated(
        running, ai_sdk.AiSdkTranslator(running, ai_sdk.last_answer(running)), *events
    )
    kinds = [chunk["type"] for chunk in sent[-4:]]
    assert kinds == ["reset-step", "text-start", "text-delta", "text-end"]
    assert sent[-2]["delta"] == "One two three."


def test_a_file_that_is_too_large_for_an_ag_ui_event_leaves_the_rest_of_the_thread():
    whole = stored([DataBlock.from_bytes(bytes(8_000_000), "image/png"), TextChunk("There.")])
    _, file, text = list(ag_ui.AgUiTranslator(run_input(), whole).begin())[-1]["messages"]
    assert (file["content"], text["content"]) == ({"mediaType": "image/png"}, "There.")


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ("IMAGE/PNG; a=b", "image/png"),
        ("audio/wav", "audio/wav"),
        ("image/svg+xml", "text/plain"),
        ("text/html", "text/plain"),
        ("application/pdf", "application/octet-stream"),
        ("image/png,<script>", "application/octet-stream"),
    ],
)
def test_a_file_gets_a_type_that_runs_nothing(given, shown):
    assert harmless_type(DataBlock.from_bytes(b"", given)) == shown
