"""What the commands that list things share: fetching, paging and tables."""

from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import TypeVar

from perdure.cli.process.clients import NoStore, reading
from perdure.cli.terminal.screen import err, out
from perdure.client import Client
from perdure.core.base_record import Json

T = TypeVar("T")


@dataclass(frozen=True)
class Page:
    """The part of a list that was asked for."""

    limit: int | None
    offset: int
    filters: Json

    @property
    def query(self) -> Json:
        """One more is asked for than is shown, to learn whether there is another page."""
        return self.filters | {"limit": self.limit and self.limit + 1, "offset": self.offset}

    @property
    def is_narrowed(self) -> bool:
        return bool(self.offset or any(self.filters.values()))

    def say_if_more(self, found: int) -> None:
        if self.limit and found > self.limit:
            err.say(f"There are more: add --offset {self.offset + self.limit}.", style="dim")


def show_table(rows: list[dict[str, str]]) -> None:
    """A column with nothing in it is left out."""
    if rows:
        heads = [head for head in rows[0] if any(row[head] for row in rows)]
        out.table(heads, ([row[head] or "-" for head in heads] for row in rows))


async def fetch(
    read: Callable[[Client], Awaitable[list[T]]],
    if_empty: str,
    connect: Callable[[], AbstractAsyncContextManager[Client]] = reading,
) -> list[T]:
    """Where there is no store, there is nothing to list, and that is no error."""
    try:
        async with connect() as client:
            if items := await read(client):
                return items
        err.say(if_empty)
    except NoStore as absence:
        err.say(str(absence))
    return []
