"""Files that are not plain UTF-8 are read rightly, or named with the cause."""

import codecs
import unicodedata

import pytest

from perdure.core.errors import ToolError
from tests.tools.harness import use

TEXT = "menu\ncafé\n"
UNREADABLE = {
    "utf-32-le": codecs.BOM_UTF32_LE + TEXT.encode("utf-32-le"),
    "utf-32-be": codecs.BOM_UTF32_BE + TEXT.encode("utf-32-be"),
    "utf-16 without a mark": TEXT.encode("utf-16-le"),
}


@pytest.fixture
def on(tmp_path):
    async def on(data, name, **input):
        (tmp_path / "f").write_bytes(data)
        return (await use(name, tmp_path, path="f", **input)).text

    return on


@pytest.mark.parametrize("data", [TEXT.encode("cp1252"), b"x\n" * 9000 + b"caf\xe9"])
async def test_grep_names_a_file_that_it_could_not_decode(on, data):
    nothing, note = (await on(data, "grep", pattern="café")).splitlines()
    assert nothing == "[No line matches.]"
    assert note.startswith("[Not UTF-8") and note.endswith(": f]")


async def test_grep_still_finds_ascii_in_such_a_file(on):
    found, note = (await on(TEXT.encode("cp1252"), "grep", pattern="caf")).splitlines()
    assert found == "f:2:caf\ufffd" and note.startswith("[Not UTF-8")


async def test_many_binaries_do_not_hide_such_a_file(tmp_path):
    for number in range(12):
        (tmp_path / f"{number}.bin").write_bytes(b"\0")
    (tmp_path / "old.txt").write_bytes(TEXT.encode("cp1252"))
    (tmp_path / "new.txt").write_bytes(TEXT.encode())
    found, binary, undecoded = (await use("grep", tmp_path, pattern="café")).text.splitlines()
    assert found == "new.txt:2:café"
    assert binary.endswith(", and 2 more]") and undecoded.endswith(": old.txt]")


async def test_grep_finds_an_accent_that_is_stored_apart(on):
    word = unicodedata.normalize("NFD", "café")
    for pattern in ("^café$", word):
        assert await on(word.encode(), "grep", pattern=pattern) == f"f:1:{word}"


async def test_a_replacement_character_in_the_text_is_no_flaw(on):
    assert await on("a\ufffd".encode(), "read") == "1\ta\ufffd"
    assert await on("a\ufffd".encode(), "grep", pattern="b") == "[No line matches.]"


@pytest.mark.parametrize(
    "data", [TEXT.encode("cp1252"), TEXT.encode("utf-16")[:-1], b"x" * 4000 + b"\ny" * 2500 + b"\0"]
)
async def test_read_says_what_it_could_not_decode(on, data):
    assert "not UTF-8 text" in (await on(data, "read", limit=3000)).splitlines()[-1]


@pytest.mark.parametrize("old_text", ["café", "caf\ufffd"])
async def test_edit_says_why_it_cannot_match(on, old_text):
    with pytest.raises(ToolError, match="not UTF-8, so old_text cannot be matched"):
        await on(TEXT.encode("cp1252"), "edit", old_text=old_text, new_text="tea")


async def test_edit_refuses_utf_16_that_is_cut_short(on):
    with pytest.raises(ToolError, match="f is not valid UTF-16"):
        await on(TEXT.encode("utf-16")[:-1], "edit", old_text="menu", new_text="tea")


@pytest.mark.parametrize("data", UNREADABLE.values(), ids=UNREADABLE)
async def test_other_encodings_are_named(on, data):
    cause = "UTF-32, and UTF-16 without a byte order mark"
    with pytest.raises(ToolError, match=cause):
        await on(data, "read")
    with pytest.raises(ToolError, match=cause):
        await on(data, "edit", old_text="m", new_text="n")
    assert "UTF-32, unmarked UTF-16" in await on(data, "grep", pattern="menu")
