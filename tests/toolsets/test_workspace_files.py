import asyncio
import base64
import os
import struct
import sys
import tracemalloc

import psutil
import pytest

from perdure.core.errors import ToolError
from perdure.toolsets.workspace import searching
from tests.tools.harness import is_gone, until, use

PNG = b"\x89PNG\r\n\x1a\n\0\0"


@pytest.fixture
def file(tmp_path):
    return tmp_path / "f"


async def on(file, name, **input):
    return (await use(name, file.parent, path=file.name, **input)).text


async def test_read_pages(file):
    file.write_text("a\nb\nc\nd")
    page = await on(file, "read", offset=2, limit=2)
    assert page == "2\tb\n3\tc\n[The file goes on. Continue with offset=4.]"
    assert await on(file, "read", offset=4) == "4\td"
    assert await on(file, "read", offset=9) == "[The file ends at line 4.]"
    file.write_text("")
    assert await on(file, "read") == "[The file is empty.]"


async def test_read_is_bounded(file):
    file.write_text("x" * 30_000_000 + "\n" + ("y" * 4000 + "\n") * 100)
    tracemalloc.start()
    page = await on(file, "read")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10_000_000
    assert "x [cut at 5000 characters]\n2\ty" in page
    assert page.endswith("Continue with offset=14.]")


@pytest.mark.parametrize(("data", "kind"), [(PNG, "image/png"), (b"%PDF-1.7", "application/pdf")])
async def test_read_media(file, data, kind):
    file.write_bytes(data)
    [block] = (await use("read", file.parent, path="f")).output
    assert (block.source.media_type, base64.b64decode(block.source.data)) == (kind, data)
    file.write_bytes(data + bytes(6_000_000))
    with pytest.raises(ToolError, match="over 5 MB"):
        await on(file, "read")


@pytest.mark.parametrize(
    ("name", "input"),
    [
        ("read", {}),
        ("write", {"content": ""}),
        ("edit", {"old_text": "a", "new_text": "b"}),
        ("grep", {"pattern": "a"}),
    ],
)
async def test_a_fifo_is_refused(file, name, input):
    os.mkfifo(file)
    with pytest.raises(ToolError, match="not a regular file"):
        await on(file, name, **input)


async def test_binaries_are_refused_or_reported(file):
    file.write_bytes(b"a\0b")
    os.mkfifo(file.with_name("pipe"))
    with pytest.raises(ToolError, match="binary"):
        await on(file, "read")
    found = await use("grep", file.parent, pattern="a")
    assert found.text.startswith("[No line matches.]\n[Binary") and found.text.endswith(": f]")


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [("", "utf-8"), ("\ufeff", "utf-8"), ("\ufeff", "utf-16-le"), ("\ufeff", "utf-16-be")],
)
async def test_encodings_and_line_endings(file, mark, encoding, newline):
    def saved(text):
        return (mark + text.replace("\n", newline)).encode(encoding)

    file.write_bytes(saved("é\nb\nc\nd"))
    assert await on(file, "read") == "1\té\n2\tb\n3\tc\n4\td"
    assert await on(file, "grep", pattern="^é$") == "f:1:é"
    await on(file, "edit", old_text="b\nc", new_text="x\ny\nz")
    await on(file, "edit", old_text="d", new_text="d\ne")
    assert file.read_bytes() == saved("é\nx\ny\nz\nd\ne")


async def test_edit_keeps_mixed_endings_and_foreign_bytes(file):
    file.write_bytes(b"caf\xe9\na\r\nb\nc\r\n")
    assert "not UTF-8" in await on(file, "read")
    await on(file, "edit", old_text="a\nb\nc", new_text="a\n\\1\nc")
    with pytest.raises(ToolError, match="mix two encodings"):
        await on(file, "edit", old_text="\\1", new_text="é")
    assert file.read_bytes() == b"caf\xe9\na\r\n\\1\nc\r\n"


@pytest.mark.parametrize(("old", "why"), [("x", "not in"), ("b", "2 times"), ("aa", "2 times")])
async def test_edit_needs_one_match(file, old, why):
    file.write_text("aaa b b")
    with pytest.raises(ToolError, match=why):
        await on(file, "edit", old_text=old, new_text="c")
    assert file.read_text() == "aaa b b"


async def test_replace_all(file):
    file.write_bytes(b"a\r\nb\r\na\r\n")
    assert "2 occurrences" in await on(file, "edit", old_text="a\n", new_text="", replace_all=True)
    assert file.read_bytes() == b"b\r\n"


async def test_concurrent_edits_all_land(file):
    file.write_text("".join(f"<{n}>" for n in range(20)))
    await asyncio.gather(*(on(file, "edit", old_text=f"<{n}>", new_text=".") for n in range(20)))
    assert file.read_text() == "." * 20


async def test_write_makes_folders_and_keeps_modes_and_links(tmp_path):
    file, link, plain = tmp_path / "a/b/f", tmp_path / "link", tmp_path / "plain"
    await use("write", tmp_path, path="a/b/f", content="one")
    plain.touch()
    assert file.stat().st_mode == plain.stat().st_mode
    file.chmod(0o751)
    link.symlink_to(file)
    await on(link, "write", content="two\r\n")
    assert (file.read_bytes(), file.stat().st_mode & 0o777) == (b"two\r\n", 0o751)
    file.chmod(0o444)
    with pytest.raises(ToolError, match="read-only"):
        await on(link, "write", content="three")


async def test_a_failed_write_leaves_the_old_file(file, monkeypatch):
    def full(descriptor):
        raise OSError("No space left on device")

    file.write_text("old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(ToolError, match="No space"):
        await on(file, "write", content="new")
    assert [entry.read_text() for entry in file.parent.iterdir()] == ["old"]


CHANGES = [
    ("write", {"content": "a"}, "a"),
    ("edit", {"old_text": "old", "new_text": "much longer"}, "much longer text"),
]
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs os.setxattr")


def acl_for(user):
    """As Linux stores it: the owner, one other user, the group, the mask and the rest."""
    entries = [(1, 6, -1), (2, 4, user), (4, 0, -1), (16, 4, -1), (32, 0, -1)]
    return struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)


def traits(file):
    status = file.stat()
    attributes = {name: os.getxattr(file, name) for name in os.listxattr(file)}
    return status.st_mode, status.st_uid, status.st_gid, attributes


@pytest.mark.parametrize(("name", "input", "text"), CHANGES)
async def test_a_change_shows_through_every_hard_link(file, name, input, text):
    file.write_text("old text")
    file.with_name("twin").hardlink_to(file)
    assert "has 2 hard links" in await on(file, name, **input)
    assert {one.name: one.read_text() for one in file.parent.iterdir()} == {"f": text, "twin": text}


@linux_only
@pytest.mark.parametrize(("name", "input", "text"), CHANGES)
async def test_a_change_is_atomic_and_keeps_attributes_acl_and_owner(file, name, input, text):
    file.write_text("old text")
    os.setxattr(file, "user.origin", b"scanner")
    os.setxattr(file, "system.posix_acl_access", acl_for(4321))
    if os.geteuid() == 0:
        os.chown(file, 1234, 1234)
    before = traits(file)
    with file.open() as reader:
        await on(file, name, **input)
        assert reader.read() == "old text"
    assert (file.read_text(), traits(file)) == (text, before)


@linux_only
async def test_a_changed_file_gains_no_reader_from_its_folder(file):
    file.write_text("old")
    os.setxattr(file.parent, "system.posix_acl_default", acl_for(4321))
    before = traits(file)
    await on(file, "write", content="new")
    assert traits(file) == before


async def test_a_file_that_cannot_be_imitated_is_changed_in_place(file, monkeypatch):
    def refuse(*arguments):
        raise PermissionError

    file.write_text("old")
    inode = file.stat().st_ino
    monkeypatch.setattr(os, "chown", refuse)
    await on(file, "write", content="new")
    assert [(one.read_text(), one.stat().st_ino) for one in file.parent.iterdir()] == [
        ("new", inode)
    ]


async def test_a_disk_that_fills_up_spares_a_linked_file(file, monkeypatch):
    def fill_up(descriptor, data, offset):
        pwrite(descriptor, data[:1], offset)
        raise OSError("No space left on device")

    file.write_text("old")
    file.with_name("twin").hardlink_to(file)
    pwrite = os.pwrite
    monkeypatch.setattr(os, "pwrite", fill_up)
    with pytest.raises(ToolError, match="No space"):
        await on(file, "write", content="new and longer")
    assert [entry.read_text() for entry in file.parent.iterdir()] == ["old", "old"]


@pytest.mark.parametrize(
    ("pattern", "names"),
    [
        ("*.py", "a.py"),
        ("**/*.{py,md}", "a.py src/b.md src/deep/c.py"),
        ("./src/*", "src/b.md"),
        ("node_modules/**", "node_modules/d.py"),
    ],
)
async def test_glob(tmp_path, pattern, names):
    for name in ("a.py", "src/b.md", "src/deep/c.py", "node_modules/d.py"):
        await use("write", tmp_path, path=name, content="")
    assert (await use("glob", tmp_path, pattern=pattern)).text.split() == names.split()


async def test_searches_say_when_they_are_cut(tmp_path):
    for number in range(501):
        (tmp_path / str(number)).write_text(("x" * 2000 + "Needle" + "x" * 2000 + "\n") * 3)
    files = (await use("glob", tmp_path, pattern="*")).text.splitlines()
    assert len(files) == 501 and files[-1].startswith("[Cut at 500")
    *rows, note = (await use("grep", tmp_path, pattern="needle", ignore_case=True)).text.split("\n")
    assert len(rows) == 200 and note.startswith("[Cut at 200")
    assert all("Needle" in row and len(row) < 420 for row in rows)


async def test_grep_explains_a_bad_pattern(tmp_path):
    with pytest.raises(ToolError, match="not a Python regular expression"):
        await use("grep", tmp_path, pattern="f(")


async def test_a_pathological_pattern_is_stopped(file, monkeypatch):
    monkeypatch.setattr(searching, "SEARCH_SECONDS", 1)
    file.write_text("a" * 100 + "!")
    with pytest.raises(ToolError, match="stopped after 1 s"):
        await on(file, "grep", pattern="(a+)+$")


async def test_an_interrupt_ends_a_search(file):
    file.write_text("a" * 100 + "!")
    before = set(psutil.Process().children())
    search = asyncio.create_task(on(file, "grep", pattern="(a+)+$"))
    await until(lambda: set(psutil.Process().children()) - before)
    [child] = set(psutil.Process().children()) - before
    search.cancel()
    with pytest.raises(asyncio.CancelledError):
        await search
    assert is_gone(child.pid)
