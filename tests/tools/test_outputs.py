"""A tool's value reaches the model whole, or the model is told that the tool ran."""

import dataclasses
import email
import io
import itertools
import json
import sqlite3
import subprocess
import sys
import types
import typing
from collections import deque
from contextlib import closing
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from typing import Any

import mcp_types as wire
import numpy as np
import pandas as pd
import pydantic
import pytest
import sqlalchemy
from pydantic import BaseModel, SecretStr

from perdure import DataBlock, TextBlock, ToolChunk, tool
from perdure.core.messages import text_of
from perdure.tools.outputs import as_chunk
from perdure.toolsets.mcp.results import chunk_of
from tests.tools.calling import output_of

PNG = b"\x89PNG\r\n\x1a\n" + bytes(range(200))
IMAGE = DataBlock.from_bytes(PNG, "image/png")
BASE64 = IMAGE.source.data


class Money:
    def __str__(self):
        return "5 euros"


class Opaque:
    pass


class Broken:
    def __str__(self):
        raise RuntimeError("no")


class Abridged:
    def __repr__(self):
        return "Abridged([1, 2, ...])"


@dataclass
class Report:
    body: Any


class Page(BaseModel):
    body: Any


@pytest.mark.parametrize(
    ("value", "data"),
    [
        (pd.DataFrame({"n": range(100)}), {"columns": ["n"], "rows": [[n] for n in range(100)]}),
        (
            pd.DataFrame(
                {"at": pd.to_datetime(["2027-01-02", None]), "n": [2**60 + 1, 2]}, ["a", "b"]
            ),
            {
                "columns": ["index", "at", "n"],
                "rows": [["a", "2027-01-02T00:00:00", 2**60 + 1], ["b", None, 2]],
            },
        ),
        (pd.Series([1, None], dtype="Int64"), {"columns": ["value"], "rows": [[1], [None]]}),
        (Page(body=pd.Index(range(200))), {"body": list(range(200))}),
        (np.arange(2000).reshape(2, -1), [list(range(1000)), list(range(1000, 2000))]),
        ({np.int64(1): np.bool_(True)}, {"1": True}),
        (np.array(["2027-01-02"], "datetime64[ns]"), ["2027-01-02T00:00:00.000000000"]),
        (np.array([(1, "a")], [("n", "i4"), ("s", "U1")]), [{"n": 1, "s": "a"}]),
        ({3, 1, 2}, [1, 2, 3]),
        ({"b": 1, "a": 2}.keys(), ["b", "a"]),
        (Report(deque([range(2)])), {"body": [[0, 1]]}),
        ({"m": map(str, range(2))}, {"m": ["0", "1"]}),
        (
            {(1, 2): "a", date(2027, 1, 2): "b", None: 0},
            {"[1, 2]": "a", "2027-01-02": "b", "null": 0},
        ),
        ({1: "a", "1": "b"}, [[1, "a"], ["1", "b"]]),
        ([Decimal("1.10"), float("inf"), 10**5000], ["1.10", float("inf"), "1" + "0" * 5000]),
        (["é".encode(), io.StringIO("a\nb")], ["é", "a\nb"]),
        ([Money(), SecretStr("hush")], ["5 euros", "**********"]),
    ],
    ids=itertools.count(),
)
def test_a_value_is_shown_whole(value, data):
    assert json.loads(as_chunk(value).output) == data


@pytest.mark.parametrize("how", ["fetchall", "__iter__"])
async def test_rows_are_read_on_the_thread_of_their_connection(how):
    def query():
        db = sqlite3.connect(":memory:")
        db.row_factory = sqlite3.Row
        return {"rows": getattr(db.execute("select 1 as n, 'a' as s"), how)()}

    assert await output_of(tool(query)) == '{"rows": [{"n": 1, "s": "a"}]}'


def test_rows_keep_their_columns():
    with closing(sqlite3.connect(":memory:")) as db:
        db.row_factory = sqlite3.Row
        assert (
            as_chunk(db.execute("select 1 id, 2 id").fetchone()).output == '[["id", 1], ["id", 2]]'
        )
    with sqlalchemy.create_engine("sqlite://").connect() as connection:
        for read in (lambda r: r, lambda r: r.all(), lambda r: r.mappings().all()):
            result = read(connection.execute(sqlalchemy.text("select 1 as n")))
            assert as_chunk(result).output == '[{"n": 1}]'


@pytest.mark.parametrize(
    "value",
    [
        ("Chart:", IMAGE),
        {"chart": IMAGE, "title": "Chart:"},
        [["Chart:", (IMAGE,)]],
        Report(["Chart:", IMAGE]),
        Page(body=["Chart:", IMAGE]),
        Page(body=["Chart:", PNG]),
        ToolChunk(["Chart:", IMAGE]),
        [TextBlock(text="Chart:"), {"png": PNG}],
    ],
    ids=itertools.count(),
)
def test_an_attachment_at_any_depth_stays_one(value):
    output = as_chunk(value).output
    assert [block.source for block in output if isinstance(block, DataBlock)] == [IMAGE.source]
    assert "Chart:" in text_of(output) and len(text_of(output)) < 100


def loop():
    items = ["kept"]
    items.append(items)
    return items


@pytest.mark.parametrize(
    ("value", "kept"),
    [
        (Opaque(), "Opaque"),
        (Broken(), "Broken"),
        (Abridged(), "Abridged"),
        (lambda: None, "function"),
        (b"\xff\x00", "ff00"),
        (bytes(1000), "1000 bytes"),
        ({"id": "kept", "handle": Opaque()}, "kept"),
        (Page(body=Opaque()), "Opaque"),
        (loop(), "kept"),
        (map(lambda n: f"kept {1 // n}", [1, 0]), "kept 1"),  # noqa: C417
        (itertools.repeat("x" * 10**6), "cut off"),
    ],
    ids=itertools.count(),
)
def test_what_has_no_text_form_is_a_success_that_says_so(value, kept):
    chunk = as_chunk(value)
    assert chunk.state is None
    assert f"ran, and must not be repeated. It returned a value of type {type(value).__name__}" in (
        chunk.output
    )
    assert kept in chunk.output and "0x" not in chunk.output


def test_no_data_library_is_imported():
    code = (
        "import sys; from perdure.tools.outputs import as_chunk; as_chunk([object()]);"
        "assert not {'pandas', 'numpy', 'polars'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


PICTURE = {"type": "image", "data": BASE64, "mimeType": "image/png"}


def text(words):
    return {"type": "text", "text": words}


@pytest.mark.parametrize(
    ("content", "structured", "shown", "images"),
    [
        ([PICTURE], PICTURE, "", 1),
        ([text("Done."), PICTURE], {"result": [text("Done."), PICTURE]}, "Done.", 1),
        ([], {"result": PICTURE}, "", 1),
        ([PICTURE], {"png": BASE64, "width": 9}, '{"png": "<attached>", "width": 9}', 1),
        ([text(json.dumps({"png": BASE64})), PICTURE], {"png": BASE64}, '{"png": "<attached>"}', 1),
        ([text("Found 2.")], {"ids": [1, 2]}, 'Found 2.\n{"ids": [1, 2]}', 0),
        ([text('{\n "b": 1, "a": 2}')], {"a": 2, "b": 1}, '{\n "b": 1, "a": 2}', 0),
        ([text("Done.")], {"result": "Done."}, "Done.", 0),
        ([text("1"), text('{"a": 2}')], {"result": [1, {"a": 2}]}, '1\n{"a": 2}', 0),
        ([], {"result": []}, '{"result": []}', 0),
    ],
    ids=itertools.count(),
)
def test_an_mcp_result_shows_each_thing_once(content, structured, shown, images):
    result = {"content": content, "structuredContent": structured}
    output = chunk_of(wire.CallToolResult.model_validate(result)).output
    assert (text_of(output), sum(isinstance(b, DataBlock) for b in output)) == (shown, images)


def test_an_object_keeps_what_its_own_text_shows():
    class Page:
        def __iter__(self):
            return iter([1, 2])

        def __repr__(self):
            return "Page(cursor='c2')"

    mail, status = email.message_from_string("To: a\n\nBody"), types.SimpleNamespace(at="Wait...")
    assert [json.loads(as_chunk(value).output) for value in (mail, status, Page())] == [
        "To: a\n\nBody",
        "namespace(at='Wait...')",
        {"value": "Page(cursor='c2')", "items": [1, 2]},
    ]


def test_a_dataclass_hides_what_its_author_excluded():
    @dataclasses.dataclass
    class Login:
        user: str
        token: typing.Annotated[str, pydantic.Field(exclude=True)]

    assert as_chunk(Login("ann", "secret")).output == '{"user": "ann"}'
