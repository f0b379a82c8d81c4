"""A text attachment reaches the model as its text, or as a note that says why it cannot."""

import base64
import codecs

import pytest

from perdure.core.messages import DataBlock, DataSource, Msg
from perdure.models.base import ModelRequest
from perdure.models.formatting.attachments import part_of
from tests.models.servers import APIS, FakeProvider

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
        (TEXT.encode("cp1252"), "", "not valid UTF-8, from the byte 0xe9"),
        (TEXT.encode("cp1252"), "utf-8", "not valid UTF-8"),
        (b"item\x81", "windows-1252", "not valid WINDOWS-1252"),
        (TEXT.encode("utf-16")[:-1], "", "not valid UTF-16"),
        (TEXT.encode(), "klingon", "charset 'klingon', which is not supported"),
        (TEXT.encode(), "iso-2022-kr", "not valid ISO-2022-KR"),
        (TEXT.encode("utf-32"), "utf-32", "charset 'utf-32'"),
        (codecs.BOM_UTF32_LE + TEXT.encode("utf-32-le"), "", "UTF-32"),
        (codecs.BOM_UTF32_BE + TEXT.encode("utf-32-be"), "", "UTF-32"),
        ("item".encode("utf-16-le"), "", "UTF-16 without a byte order mark"),
        (TEXT.encode("utf-16-le"), "", "UTF-16 without a byte order mark"),
        (b"PK\3\4\0\0item", "", "binary"),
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
