"""Any stored history becomes a request that the API accepts. The server rejects the others."""

import base64
import itertools
import json

import pytest

from perdure.core.messages import DataBlock, Msg, ThinkingBlock
from perdure.models import ToolSchema
from perdure.models.formatting.conversation import CONTINUE, NO_RESULT
from tests.models.servers import APIS, Answer, Call
from tests.models.support import HELLO, ask, assistant, call, result

PNG = b"\x89PNG\r\n\x1a\n-pixels"
PDF = b"%PDF-1.7 pages"


@pytest.fixture
def send(server, make, api):
    model = make(api)

    async def send(*messages, **fields):
        server.add("Ok")
        await ask(model, *messages, **fields)
        return server.requests[-1]

    return send


async def test_each_turn_is_followed_by_its_results_in_call_order(send):
    first = [call("a"), call("b"), result("b", "B"), result("a", "A")]
    sent = await send(HELLO, assistant(*first, "Next.", call("c"), result("c", "C")), HELLO)
    assert list(sent.results.items()) == [("a", "A"), ("b", "B"), ("c", "C")]
    assert json.dumps(sent.messages).index('"B"') < json.dumps(sent.messages).index("Next.")


async def test_a_lone_call_gets_a_result_and_a_lone_result_is_left_out(send):
    sent = await send(HELLO, assistant(result("gone"), call("open")), HELLO)
    assert sent.results == {"open": NO_RESULT}


async def test_ids_become_portable_and_stay_the_same(send):
    ids = ["x" * 43, "x" * 44, "functions.add:0", "fine_1", "fine_1"]
    blocks = [block for n, id in enumerate(ids) for block in (call(id), result(id, str(n)))]
    short = await send(HELLO, assistant(*blocks[:4]))
    full = await send(HELLO, assistant(*blocks))
    assert [full.results[call.id] for call in full.calls] == ["0", "1", "2", "3", "4"]
    assert full.calls[:2] == short.calls
    assert full.calls[3].id == "fine_1"


async def test_an_interrupted_turn_can_be_replayed(send):
    inputs = ['{"a": "cut', "", "[1]", '{"a": NaN}', '{"a": 1e999}', "[" * 5000, '{"a": 1,}']
    calls = [call(f"c{n}", input, name="multi.tool use") for n, input in enumerate(inputs)]
    results = [result(c.id, "", "interrupted") for c in calls]
    unsigned = ThinkingBlock(thinking="Hm")
    sent = await send(HELLO, assistant(unsigned, " \n", *calls, *results, unsigned), HELLO)
    assert [c.input for c in sent.calls] == [{}] * 6 + [{"a": 1}]
    assert {c.name for c in sent.calls} == {"multi_tool_use"}
    assert sent.texts("assistant") == []


async def test_surrogates_and_nuls_are_replaced_everywhere(send):
    bad, good = "a\ud800\0b", "a\ufffd\ufffdb"
    escaped, literal = json.dumps({bad: bad}), '{"a": "\ud800"}'
    blocks = [bad, call("c1", escaped, bad), call("c2", literal), result("c1", bad), result("c2")]
    file = DataBlock.from_bytes(PDF, "application/pdf", bad)
    tools = [ToolSchema("add", bad, {"type": "object", "title": bad})]
    messages = Msg(content=[bad, file]), assistant(*blocks)
    sent = await send(*messages, system_prompt=bad, tools=tools, cache_key=bad)
    assert [sent.system, *sent.texts(), *sent.texts("assistant"), sent.results["c1"]] == [good] * 4
    assert [c.input for c in sent.calls] == [{good: good}, {"a": "\ufffd"}]


@pytest.mark.parametrize(
    ("messages", "user_texts"),
    [
        ([Msg(content="Summary")], ["Summary"]),
        ([Msg(content="Summary"), HELLO, Msg(content=" ")], ["Summary", "Hello"]),
        ([Msg(content="")], [CONTINUE]),
        ([assistant("Earlier."), HELLO], [CONTINUE, "Hello"]),
        ([HELLO, assistant("One."), assistant("Two.")], ["Hello", CONTINUE, CONTINUE]),
        ([HELLO, assistant(ThinkingBlock(thinking="Hm")), assistant()], ["Hello"]),
    ],
)
async def test_a_conversation_begins_and_ends_with_the_user(send, messages, user_texts):
    assert (await send(*messages, system_prompt="", tools=[])).texts() == user_texts


@pytest.mark.parametrize(("first", "second"), list(itertools.permutations(APIS, 2)))
async def test_a_reply_moves_between_providers_and_back(server, make, first, second):
    server.add(Answer("A", [Call("add", id="y" * 43)], thinking="private"))
    server.add(Answer("B", [Call("add")], thinking="other"), "Done")
    blocks = []
    for api in (first, second, first):
        blocks += (await ask(make(api), HELLO, assistant(*blocks))).answered
    _, away, back = (json.dumps(request.messages) for request in server.requests)
    assert "private" not in away
    assert "private" in back
    assert "other" not in back


def parts_of(value):
    """Every object in a request that has a type."""
    if isinstance(value, dict) and "type" in value:
        yield value
    if isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from parts_of(inner)


def expected_parts(api, png, pdf, url):
    png_uri, pdf_uri = f"data:image/png;base64,{png}", f"data:application/pdf;base64,{pdf}"
    if api == "openai":
        return [
            {"type": "image_url", "image_url": {"url": png_uri}},
            {"type": "image_url", "image_url": {"url": f"{url}/a.png"}},
            {"type": "file", "file": {"filename": "a.pdf", "file_data": pdf_uri}},
        ]
    if api == "openai-responses":
        return [
            {"type": "input_image", "image_url": png_uri, "detail": "auto"},
            {"type": "input_image", "image_url": f"{url}/a.png", "detail": "auto"},
            {"type": "input_file", "filename": "a.pdf", "file_data": pdf_uri},
            {"type": "input_file", "file_url": f"{url}/b.pdf"},
        ]
    pdf_source = {"type": "base64", "media_type": "application/pdf", "data": pdf}
    return [
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": png}},
        {"type": "image", "source": {"type": "url", "url": f"{url}/a.png"}},
        {"type": "document", "source": pdf_source, "title": "a.pdf"},
        {"type": "document", "source": {"type": "url", "url": f"{url}/b.pdf"}, "title": "b.pdf"},
    ]


@pytest.mark.parametrize("place", ["message", "result"])
async def test_images_and_files_are_sent_or_noted(server, send, api, place):
    files = [
        DataBlock.from_bytes(PNG, "image/jpeg"),  # mislabelled
        DataBlock.from_url(f"{server.url}/a.png", "image/png"),
        DataBlock.from_bytes(PDF, "application/pdf", "a.pdf"),
        DataBlock.from_url(f"{server.url}/b.pdf", "application/pdf", "b.pdf"),
        DataBlock.from_bytes(b"x,y", "text/csv; charset=utf-8", "table.csv"),
        DataBlock.from_bytes(b"PK", "application/zip", "all.zip"),
        DataBlock.from_bytes(b"II*", "image/tiff"),
        DataBlock.from_bytes(b"", "image/png", "empty.png"),
    ]
    if place == "message":
        sent = await send(Msg(content=files))
    else:
        sent = await send(HELLO, assistant(call("a"), call("b"), result("a", files), result("b")))

    expected = expected_parts(api, *(base64.b64encode(b).decode() for b in (PNG, PDF)), server.url)
    assert [part for part in parts_of(sent.messages) if part in expected] == expected
    wire = json.dumps(sent.messages)
    assert "[Attached: table.csv]\\nx,y" in wire
    assert f"{server.url}/b.pdf" in wire
    for note in ("all.zip, application/zip", "image/tiff", "empty.png"):
        assert f"cannot be shown here: {note}" in wire
