"""Histories as people export them: each is read faithfully, or refused by position."""

import copy
import json
from datetime import UTC, datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic_core import to_jsonable_python

from perdure import InputRefused, LimitExceeded, Limits, Msg
from perdure.importing import read_history
from tests.importing.exports import EXPORTS, PDF, PNG, assistant, call, result, user


def read(messages, format="openai", **limits):
    return read_history(messages, format, Limits(**limits))


def gist(block):
    match block.type:
        case "tool_call":
            return f"{block.name}({block.input})"
        case "tool_result":
            return f"{block.name}: {block.state} {block.text}"
        case "data":
            return (block.source.media_type, block.source.data or block.source.url, block.name)
        case "provider_tool":
            return f"{block.name}({block.input}): {block.state} {block.output}"
        case "thinking":
            return f"thinks {block.thinking}"
    return block.text


def outline(messages):
    return [[message.role, *map(gist, message.content)] for message in messages]


def check_shape(messages):
    blocks = [block for message in messages for block in message.content]
    calls = [block.id for block in blocks if block.type == "tool_call"]
    assert len(set(calls)) == len(calls) and all(calls)
    assert len({message.id for message in messages}) == len(messages)
    for message in messages:
        assert message.id and message.content
        waiting, is_answering = set(), False
        for block in message.content:
            if block.type == "tool_result":
                waiting.remove(block.id)
                is_answering = bool(waiting)
                continue
            assert not is_answering
            if block.type == "tool_call":
                assert (block.state, message.role) == ("finished", "assistant")
                waiting.add(block.id)
        assert not waiting
    assert read(json.loads(json.dumps([m.dump() for m in messages])), "perdure") == messages


@pytest.mark.parametrize("format", EXPORTS)
def test_both_providers_give_the_same_transcript(format):
    before = copy.deepcopy(EXPORTS[format])
    messages = read(EXPORTS[format], format)
    assert outline(messages) == [
        ["user", "Pay these.", ("image/png", PNG, None), ("application/pdf", PDF, "bill.pdf")],
        [
            *("assistant", "thinks Hm.", "On it.", 'pay({"x": "1"})', 'pay({"x": "2"})'),
            *("pay: success paid 2", "pay: success paid 1", "Both are paid."),
        ],
    ]
    check_shape(messages)
    assert read(messages, "perdure") == messages
    assert EXPORTS[format] == before


def image(url):
    return user([{"type": "image_url", "image_url": url}])


def document(**source):
    return user([{"type": "document", "source": source}])


def use(id="a"):
    return {"role": "assistant", "content": [{"type": "tool_use", "id": id, "name": "pay"}]}


PAID = ["pay({})", "pay: success paid"]
READ = {
    "nothing": ("openai", [], []),
    "empty messages": (
        "openai",
        [user(""), assistant("A"), user([]), assistant(), user(None), assistant("B")],
        [["assistant", "A", "\n\nB"]],
    ),
    "refusals": (
        "openai",
        [assistant(refusal="No."), user(), assistant([{"type": "refusal", "refusal": "Never."}])],
        [["assistant", "No."], ["user", "Hello"], ["assistant", "Never."]],
    ),
    "function_call": (
        "openai",
        [
            assistant(function_call={"name": "pay", "arguments": "{}"}),
            {"role": "function", "name": "pay", "content": "paid"},
        ]
        * 2,
        [["assistant", *PAID, *PAID]],
    ),
    "an id in two turns": (
        "openai",
        [assistant(None, call()), result()] * 2,
        [["assistant", *PAID * 2]],
    ),
    "an id twice in a turn": (
        "openai",
        [assistant(None, call(), call(name="ship")), result(), result(content="sent")],
        [["assistant", "pay({})", "ship({})", "pay: success paid", "ship: success sent"]],
    ),
    "an unusable id": (
        "openai",
        [assistant("", call("é" * 99)), result("é" * 99)],
        [["assistant", *PAID]],
    ),
    "a result after the user has spoken": (
        "openai",
        [assistant(None, call()), user("Hurry"), result(), assistant("Done.")],
        [["assistant", *PAID], ["user", "Hurry"], ["assistant", "Done."]],
    ),
    "values that were never made text": (
        "openai",
        [assistant(None, call(arguments={"é": 1})), result(content=[{"type": "refund"}])],
        [["assistant", 'pay({"é": 1})', 'pay: success [{"type": "refund"}]']],
    ),
    "broken arguments, and a null result": (
        "openai",
        [assistant(None, call(arguments='{"x')), result(content=None)],
        [["assistant", 'pay({"x)', "pay: success "]],
    ),
    "a custom tool": (
        "openai",
        [
            assistant(None, {"id": "a", "type": "custom", "custom": {"name": "sh", "input": "ls"}}),
            result(),
        ],
        [["assistant", 'sh({"input": "ls"})', "sh: success paid"]],
    ),
    "URLs": (
        "openai",
        [image({"url": "https://example.com/a.PNG?b=c.d"}), image("data:image/svg+xml,<svg/>")],
        [
            ["user", ("image/png", "https://example.com/a.PNG?b=c.d", None)],
            ["user", ("image/svg+xml", "data:image/svg+xml,<svg/>", None)],
        ],
    ),
    "audio": (
        "openai",
        [user([{"type": "input_audio", "input_audio": {"data": "AA\nAA", "format": "wav"}}])],
        [["user", ("audio/wav", "AAAA", None)]],
    ),
    "an error, with words after it": (
        "anthropic",
        [use(), user([{"type": "tool_result", "tool_use_id": "a", "is_error": True}, "Why?"])],
        [["assistant", "pay({})", "pay: error "], ["user", "Why?"]],
    ),
    "documents": (
        "anthropic",
        [
            document(type="text", media_type="text/plain", data="abc"),
            document(type="url", url="https://example.com/a"),
            document(type="content", content="abc"),
        ],
        [
            ["user", ("text/plain", "YWJj", None)],
            ["user", ("application/pdf", "https://example.com/a", None)],
            ["user", "abc"],
        ],
    ),
    "two replies in a row, and a repeated id": (
        "perdure",
        [
            Msg(id="m", role="assistant", content="A"),
            {"id": "m", "role": "assistant", "content": "B"},
        ],
        [["assistant", "A"], ["assistant", "B"]],
    ),
}


@pytest.mark.parametrize("case", READ)
def test_what_is_read(case):
    format, messages, expected = READ[case]
    assert outline(read(messages, format)) == expected
    check_shape(read(messages, format))


def test_anthropics_own_tools_and_citations_are_read():
    def search(id):
        return {"type": "server_tool_use", "id": id, "name": "web_search", "input": {"query": id}}

    def found(id, content):
        return {"type": "web_search_tool_result", "tool_use_id": id, "content": content}

    page = {"title": "Tides", "url": "https://tides.example"}
    parts = [search("a"), search("b"), search("c"), found("b", {"error_code": "unavailable"})]
    parts += [found("a", [page | {"encrypted_content": "sealed"}]), found("earlier", "late")]
    parts += [{"type": "text", "text": "Noon.", "citations": [page | {"cited_text": "12:04"}]}]
    [answer] = read([assistant(parts)], "anthropic")
    assert list(map(gist, answer.content)) == [
        f'web_search({{"query": "a"}}): success {json.dumps([page])}',
        'web_search({"query": "b"}): error {"error_code": "unavailable"}',
        'web_search({"query": "c"}): interrupted ',
        "web_search({}): success late",
        "Noon.",
    ]
    assert [cited.dump() for cited in answer.content[-1].citations] == [page | {"quote": "12:04"}]


def test_what_has_no_place_in_a_message_is_kept_as_metadata():
    thinking = [{"type": "redacted_thinking", "data": "sealed"}, "Hi"]
    first, second = read(
        [
            user("", pinned=True),
            user(id="m1", name="ann", sent=datetime(2026, 1, 2, tzinfo=UTC), nothing=None),
            {"role": "assistant", "content": thinking, "id": 7},
            {"role": "assistant", "content": "Again", "id": "m3", "name": "bot"},
        ],
        "anthropic",
    )
    assert (first.id, first.name, second.name) == ("m1", "ann", "assistant")
    assert first.metadata["imported"] == {
        "messages[0].pinned": True,
        "messages[1].sent": "2026-01-02T00:00:00Z",
    }
    assert second.metadata["imported"] == {
        "messages[2].id": 7,
        "messages[2].content[0].data": "sealed",
        "messages[3].id": "m3",
        "messages[3].name": "bot",
    }


OPEN = {"type": "tool_call", "id": "a", "name": "pay", "input": "{}", "state": "asking"}
REFUSED = [
    ("openai", [{"role": "model", "parts": ["x"]}], "[1] has the role 'model'", "format="),
    ("openai", [{"role": "user", "text": "x"}], "[1] has no content", "Give it some"),
    ("openai", ["Hello"], "[1] is of type str", "Give a dict"),
    ("openai", [user(7)], "[1].content is of type int", "Give a list"),
    ("openai", [user([{"type": "text"}])], "[1].content[0].text is missing", "Give a string"),
    ("openai", [assistant(None, call()), user()], "[1] has the call 'pay a'", "Add one"),
    ("openai", [*[assistant(None, call()), user()] * 2, result()], "[1] has the call", "Add one"),
    ("openai", [result(), assistant(None, call())], "[1] has a result for 'a'", "after it"),
    ("openai", [assistant(None, call()), result(), result()], "[3] has a result", "one result"),
    ("openai", [assistant(None, {"id": "a"})], "[1].tool_calls[0].function is missing", "Give"),
    ("openai", [image("file:///a.png")], "[1].content[0] has a URL", "data URL"),
    ("openai", [image("data:image/png;base64,iVB...")], "[1].content[0] has data", "all of it"),
    ("openai", [user([{"type": "file", "file": {"file_id": "f"}}])], "[1].content[0].file", "data"),
    ("openai", [user(images=[PNG])], "[1] holds images", "Convert"),
    ("openai", [assistant("x", toolCalls=[call()])], "[1] holds toolCalls", "Convert"),
    ("openai", [user(row=object())], "[1].row is of type object", "JSON"),
    ("openai", [use()], "[1].content[0] has the type 'tool_use'", "format="),
    ("anthropic", [assistant(None, call())], "[1] holds tool_calls", "format="),
    ("anthropic", [use() | {"role": "user"}], "[1] is a user's", "role assistant"),
    ("anthropic", [document(type="file", file_id="f")], "[1].content[0].source names", "data"),
    ("anthropic", [assistant([{"type": "container_upload"}])], "[1].content[0] has the", "text"),
    ("perdure", [assistant(None, call())], "[1] holds tool_calls", "format="),
    ("perdure", [image("https://example.com")], "[1].content[0] is malformed", "format="),
    ("perdure", [user(created_at="noon")], "[1] is malformed: created_at", "format="),
    ("perdure", [assistant([OPEN])], "[1] has the call 'pay a'", "Add one"),
]


@pytest.mark.parametrize(("format", "messages", "cause", "remedy"), REFUSED)
def test_what_is_refused(format, messages, cause, remedy):
    with pytest.raises(InputRefused) as caught:
        read([user(), *messages], format)
    assert str(caught.value).startswith(f"messages{cause}")
    assert remedy in str(caught.value)
    assert caught.value.code == "invalid_history"


def test_what_is_not_a_history():
    for messages in ('[{"role": "user"}]', {"messages": []}, None):
        with pytest.raises(InputRefused, match="list of messages"):
            read(messages)
    with pytest.raises(InputRefused, match="Use perdure, openai, anthropic"):
        read([], "gemini")


@pytest.mark.parametrize(
    ("limit", "most", "messages"),
    [
        ("message_bytes", 100, lambda n: [user(["x" * 50, "x" * (n - 50)])]),
        ("turn_bytes", 100, lambda n: [assistant("x" * n)]),
        ("call_input_bytes", 9, lambda n: [assistant(None, call("a", "x" * n)), result()]),
        ("tool_output_bytes", 9, lambda n: [assistant(None, call()), result("a", "x" * n)]),
        ("calls_per_turn", 3, lambda n: [assistant(None, *[call()] * n), *[result()] * n]),
        ("message_parts", 3, lambda n: [user()] * n),
        ("json_depth", 5, lambda n: [user(a=json.loads("[" * (n - 1) + "1" + "]" * (n - 1)))]),
    ],
)
def test_limits(limit, most, messages):
    check_shape(read(messages(most), **{limit: most}))
    with pytest.raises(LimitExceeded, match=rf"(messages\[\d\]|the history).* {limit}={most}"):
        read(messages(most + 1), **{limit: most})


def places(value):
    for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
        yield value, key
        yield from places(inner) if isinstance(inner, dict | list) else ()


ODD = st.sampled_from([None, "", "a", "\0\ud800", "text", "user", 1, True, [], [[1]], {}, {"a": 1}])


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.sampled_from([*EXPORTS, "perdure"]), st.randoms(), st.lists(ODD, max_size=2))
def test_a_damaged_history_is_refused_or_has_the_right_shape(format, random, values):
    messages = to_jsonable_python(EXPORTS.get(format) or read(EXPORTS["openai"]))
    if not values:
        random.shuffle(messages)
    for value in values:
        holder, key = random.choice(list(places(messages)))
        holder[key] = copy.deepcopy(value)
    try:
        imported = read(messages, format)
    except InputRefused as refusal:
        assert str(refusal).startswith("messages[")
    else:
        check_shape(imported)


@pytest.mark.parametrize("format", [*EXPORTS, "perdure"])
def test_system_messages_are_kept_as_metadata_and_the_caller_is_told(format):
    policy = {"role": "system", "content": "Be kind."}
    later = {"role": "Developer", "content": [{"type": "text", "text": "Be brief."}]}
    history = [policy, {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes?"}]
    with pytest.warns(UserWarning, match=r"messages\[0\] and 1 more.*will not see.*system_prompt"):
        messages = read([*history, later], format)
    assert outline(messages) == [["user", "Hi"], ["assistant", "Yes?"]]
    kept = [message.metadata["imported"] for message in messages]
    assert kept == [{"messages[0]": policy}, {"messages[3]": later}]
    with pytest.raises(InputRefused, match=r"messages\[0\] is a system message, with no other"):
        read([policy], format)


@pytest.mark.parametrize("format", EXPORTS)
def test_a_role_may_be_in_capitals(format):
    history = [one if isinstance(one, dict) else one.model_dump() for one in EXPORTS[format]]
    shouted = [message | {"role": message["role"].upper()} for message in history]
    assert outline(read(shouted, format)) == outline(read(EXPORTS[format], format))
