"""A text attachment reaches the model as its text, or as a note that says why it cannot."""

import base64
import codecs
import threading

import pytest

from perdure import ModelError, events, tool
from perdure.core.messages import DataBlock, DataSource, Msg
from perdure.models.base import ModelRequest
from perdure.models.formatting import file_texts
from perdure.models.formatting.attachments import part_of
from perdure.testing import call
from tests.models.servers import APIS, FakeProvider
from tests.support.common import agent
from tests.support.workbooks import XLSX, xlsx

TEXT = "item,price\ncafé,€3\n"


def attached(data, media_type="text/csv"):
    return part_of(DataBlock.from_bytes(data, media_type, "menu.csv"))


@pytest.mark.parametrize(
    ("data", "media_type"),
    [
        (TEXT.encode(), "text/csv"),
        (TEXT.encode("utf-8-sig"), "text/csv"),
        (codecs.BOM_UTF16_LE + TEXT.encode("utf-16-le"), "text/csv"),
        (codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"), "application/json"),
        (TEXT.encode("cp1252"), "text/csv; charset=windows-1252"),
        (TEXT.encode("cp1252"), 'Text/CSV;header=present; Charset="ISO-8859-1"'),
        (TEXT.encode("cp1252"), "application/vnd.ms-excel; charset=cp1252"),
        (TEXT.encode("utf-16-be"), "text/csv; charset=utf-16be"),
        (TEXT.encode("gb18030"), "text/csv; charset=gb18030"),
        (TEXT.encode("utf-8-sig"), "text/csv; charset=windows-1252"),  # the mark outranks the label
        (TEXT.encode(), "application/x-ndjson; charset="),
    ],
)
def test_a_declared_encoding_is_decoded(data, media_type):
    assert attached(data, media_type) == f"[Attached: menu.csv]\n{TEXT}"


@pytest.mark.parametrize(
    ("url", "media_type"),
    [
        ("data:text/plain;charset=windows-1252;base64,Y2Fm6Q==", "text/plain"),
        ("data:text/plain;charset=windows-1252;base64,Y2Fm6Q%3D%3D", "text/plain; charset=utf-8"),
        ("data:text/plain;base64,Y2Fm6Q==", "text/plain; charset=windows-1252"),
        ("data:;charset=windows-1252,caf%E9", "text/plain"),
        ("data:,caf%C3%A9", "text/plain"),
    ],
)
def test_a_data_url_is_decoded(url, media_type):
    assert part_of(DataBlock.from_url(url, media_type)) == "[Attached: text/plain]\ncafé"


@pytest.mark.parametrize(
    ("data", "charset", "cause"),
    [
        (TEXT.encode("cp1252"), "utf-8", "not valid UTF-8"),
        (b"item\x81", "windows-1252", "not valid WINDOWS-1252"),
        (TEXT.encode("utf-16")[:-1], "utf-16", "not valid UTF-16"),
        (TEXT.encode(), "klingon", "charset 'klingon', which is not supported"),
        (TEXT.encode(), "iso-2022-kr", "not valid ISO-2022-KR"),
        (TEXT.encode("utf-32"), "utf-32", "charset 'utf-32'"),
        (bytes(range(256)), "", "binary"),
        (b"PK\3\4\0\0item", "", "damaged"),
    ],
)
def test_what_is_not_text_is_named_with_the_cause(data, charset, cause):
    note = attached(data, f"text/csv; charset={charset}")
    assert note.startswith("[An attachment that cannot be shown here: menu.csv, text/csv. It ")
    assert cause in note and "item" not in note


def test_base64_may_be_wrapped_but_not_damaged():
    def given(data):
        return part_of(DataBlock(source=DataSource(media_type="text/plain", data=data)))

    assert given(base64.encodebytes(TEXT.encode() * 9).decode()).endswith(TEXT * 9)
    assert "not valid base64" in given(base64.urlsafe_b64encode(b"???" * 4).decode())
    assert given("") == "[Attached: text/plain]\n"


@pytest.mark.parametrize("api", APIS)
async def test_each_provider_gets_the_text(api):
    file = DataBlock.from_bytes(TEXT.encode("utf-16"), "text/csv", "menu.csv")
    with FakeProvider("Read.") as server:
        model = server.model(api)
        request = ModelRequest(model=model, system_prompt="", messages=[Msg(content=[file])])
        assert [chunk async for chunk in model.generate(request)]
        await model.aclose()
    assert server.requests[0].texts() == [f"[Attached: menu.csv]\n{TEXT}"]


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16-le", "utf-32"])
@pytest.mark.parametrize("media_type", ["text/csv", "application/vnd.ms-excel", ""])
def test_an_encoding_that_is_not_declared_is_detected(encoding, media_type):
    heading, text = attached(TEXT.encode(encoding), media_type).split("\n", 1)
    assert text == TEXT and ("is a guess" in heading) == (encoding == "cp1252")


def test_a_log_with_colours_is_text():
    log = "\x1b[31mFehlgeschlagen: Rückgabe\x1b[0m\n"
    assert attached(log.encode(), "text/plain").endswith(log)


def test_a_workbook_is_read_whatever_type_it_is_given():
    def hide(sheet):
        sheet.parent["Margins"].sheet_state = "hidden"

    rows = [["Menu"], [], ["item", "price"], ["tea, hot", -2.5]]
    data = xlsx(rows, hide, Margins=[["secret"]], Empty=[], Notes=[["Closed on Mondays"]])
    for media_type in (XLSX, "application/vnd.ms-excel", "application/octet-stream", "text/csv"):
        assert part_of(DataBlock.from_bytes(data, media_type, "menu")) == (
            "[Attached: menu (each sheet as CSV; its hidden sheets are left out)]\n"
            '[Sheet: Payments]\nMenu,\n\nitem,price\n"tea, hot",-2.5\n\n'
            "[Sheet: Notes]\nClosed on Mondays\n"
        )


@pytest.fixture
def readings(monkeypatch):
    """The thread in which each file is read."""
    threads, read_file = [], file_texts.read_file

    def noting(*arguments, **options):
        threads.append(threading.current_thread())
        return read_file(*arguments, **options)

    monkeypatch.setattr(file_texts, "read_file", noting)
    return threads


@pytest.mark.parametrize("api", APIS)
async def test_a_workbook_is_read_once_and_off_the_event_loop(api, readings):
    messages = [Msg(content=[DataBlock.from_bytes(xlsx([[api, 1]]), XLSX)])]
    with FakeProvider("Read.", "Again.") as server:
        model = server.model(api)
        for _ in range(2):
            request = ModelRequest(model=model, system_prompt="", messages=messages)
            assert [chunk async for chunk in model.generate(request)]
        await model.aclose()
    assert [one.texts()[0].endswith(f"{api},1\n") for one in server.requests] == [True, True]
    assert len(readings) == 1 and readings[0] is not threading.current_thread()


def test_only_so_much_is_remembered(readings, monkeypatch):
    monkeypatch.setattr(file_texts, "_MOST_CHARACTERS", 15)
    remembered = file_texts._Remembered()
    for text in (b"aaa", b"bbb", b"aaa", b"ccc", b"aaa", b"bbb"):
        assert remembered.text_of(base64.b64encode(text).decode(), None).text == text.decode()
    assert len(readings) == 4


@pytest.mark.parametrize("api", APIS)
def test_each_adapter_knows_whether_it_sends_a_pdfs_address(api):
    pdf = DataBlock.from_url("https://files.example/a.pdf", "application/pdf")
    with FakeProvider() as server:
        model = server.model(api)
    assert bool(model.why_unreadable(pdf)) == (type(model).__name__ == "OpenAIChatModel")


async def test_an_event_tells_once_of_each_attachment_that_cannot_be_read(world):
    @tool(read_only=True)
    def fetch() -> DataBlock:
        return DataBlock.from_bytes(b"RIFF", "audio/wav", "call.wav")

    broken = DataBlock.from_bytes(xlsx([["a"]])[:-50], XLSX, "cut.xlsx")
    fine = DataBlock.from_bytes(b"a,b", "text/csv", "fine.csv")
    failures = [ModelError("Busy.", retryable=True)]
    helper = agent(
        lambda _: failures.pop() if failures else call("fetch"), "Done.", "Again.", tools=[fetch]
    )

    async def told(reply):
        return [one.value async for one in reply.events() if isinstance(one, events.Custom)]

    async with world.serve(helper) as client:
        reply = await client.start("helper", [broken, fine])
        workbook, sound = await told(reply)
        await reply.result()
        assert await told(await client.start("helper", "And?", session=reply.session)) == []
    assert (workbook["block_id"], workbook["name"]) == (broken.id, "cut.xlsx")
    assert "is damaged" in workbook["cause"] and "type is not read" in sound["cause"]
