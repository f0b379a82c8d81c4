"""The `read` tool."""

from pathlib import Path
from typing import Annotated

from pydantic import Field

from perdure import DataBlock, InputRefused, ToolContext
from perdure.extending import is_flawed, media_type_of, scrub
from perdure.toolsets import MB
from perdure.toolsets.workspace.paths import Workspace
from perdure.toolsets.workspace.text_files import HEAD_BYTES, lines_of, open_regular

_PAGE_CHARACTERS = 50_000
_LINE_CHARACTERS = 5_000
_MEDIA_BYTES = 5 * MB
_FLAWED = (
    "[\ufffd stands for bytes that are not UTF-8 text. To see them, convert the file with iconv. "
    "To change the file, use edit, which keeps them.]"
)


def read(
    ctx: ToolContext,
    path: str,
    offset: Annotated[int, Field(ge=1)] = 1,
    limit: Annotated[int, Field(ge=1)] = 2000,
) -> str | DataBlock:
    """Read a text file, an image or a PDF. Each line of text comes after its number and a tab.

    Args:
        path: The file, absolute or relative to the working directory.
        offset: The number of the first line to show.
        limit: The most lines to show.
    """
    real = Workspace(ctx.working_directories).locate(path)
    return _media(real) or _page(ctx, real, offset, limit)


def _media(path: Path) -> DataBlock | None:
    with open_regular(path) as file:
        head = file.read(HEAD_BYTES)
        if not (kind := media_type_of(head)):
            return None
        data = head + file.read(_MEDIA_BYTES)
    if len(data) > _MEDIA_BYTES:
        raise InputRefused(f"{path} is over {_MEDIA_BYTES // MB} MB. Shrink or split it first.")
    return DataBlock.from_bytes(data, kind, scrub(path.name))


def _page(ctx: ToolContext, path: Path, offset: int, limit: int) -> str:
    rows: list[str] = []
    number = size = 0
    for number, (line, cut) in enumerate(lines_of(path, _LINE_CHARACTERS), 1):
        if len(rows) == limit or size >= _PAGE_CHARACTERS or ctx.cancelled:
            rows.append(f"[The file goes on. Continue with offset={max(number, offset)}.]")
            break
        if number >= offset:
            rows.append(f"{number}\t{line}" + f" [cut at {_LINE_CHARACTERS} characters]" * cut)
            size += len(rows[-1])
    if any(map(is_flawed, rows)):
        rows.append(_FLAWED)
    if rows:
        return scrub("\n".join(rows))
    return f"[The file ends at line {number}.]" if number else "[The file is empty.]"
