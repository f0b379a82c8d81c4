"""Following the news. One task reads it from the store, on behalf of all who watch."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from functools import partial

from perdure.core.errors import PerdureError, StoreError, StoreUnavailable
from perdure.core.records.session_records import News
from perdure.observability.redaction import describe
from perdure.plumbing.background import cancel_all
from perdure.store.changes import NEWS, Changes, ChangeSignal
from perdure.store.engine.database import Database, client_closed
from perdure.store.feeds import news

_POLL_SECONDS = 0.1
_MOST_KEPT = 10_000
# Postgres ends a transaction that is left open for ten seconds.
_LONGEST_COMMIT = 15.0


class NewsFeed:
    def __init__(self, database: Database, changes: Changes) -> None:
        self._database, self._changes = database, changes
        self._recent: deque[News] = deque(maxlen=_MOST_KEPT)
        self._count = 0
        """How many have ever been put in `_recent`. A watcher's position is such a number."""
        self._since = 0.0
        self._watchers = 0
        self._changed = asyncio.Event()
        self._error: PerdureError | None = None
        self._task: asyncio.Task[None] | None = None

    async def follow(self, since: float) -> AsyncGenerator[News]:
        """The news from a moment ago on."""
        if self._task is None or self._task.done():
            self._recent.clear()
            self._error, self._task = None, asyncio.create_task(self._serve(since))
            self._since = since
        if len(self._recent) == _MOST_KEPT:
            self._since = self._recent[0].at.timestamp()
        if since < self._since:  # the shared feed lacks the start of what this watcher wants
            own = NewsFeed(self._database, self._changes)
            try:
                async for one in own.follow(since):
                    yield one
            finally:
                await own.close()
        position = self._count - sum(one.at.timestamp() >= since for one in self._recent)
        self._watchers += 1
        try:
            while True:
                if (behind := self._count - position) > len(self._recent):
                    raise PerdureError(
                        f"This watcher has fallen more than {_MOST_KEPT:,} items behind. "
                        "Watch again, from the last offset that you saw.",
                        code="fell_behind",
                    )
                if behind:
                    position += 1
                    yield self._recent[-behind]
                elif self._error:
                    raise self._error
                else:
                    await self._changed.wait()
        finally:
            self._watchers -= 1

    async def resume(self, after: int, since: float) -> AsyncGenerator[News]:
        """What the store still has past an offset, and then the news from a moment ago on."""
        recent: set[int | None] = set()
        while page := await self._database.run(
            partial(news.read, after=after, skipped=()), "read", bulk=False
        ):
            for one in page.values():
                if one.at.timestamp() >= since - _LONGEST_COMMIT:
                    recent.add(one.offset)
                yield one
            after = max(page)
        async with aclosing(self.follow(since)) as live:
            async for one in live:
                if one.offset not in recent:
                    yield one

    async def close(self) -> None:
        self._fail(client_closed())
        await cancel_all([self._task])

    async def _serve(self, since: float) -> None:
        try:
            with self._changes.watch(NEWS) as change:
                await self._fetch_while_watched(since, change)
        except PerdureError as error:
            self._fail(error)
        except Exception as error:  # its watchers would otherwise wait in silence
            self._fail(StoreError(f"The news cannot be read: {describe(error)}. Watch again."))

    async def _fetch_while_watched(self, since: float, change: ChangeSignal) -> None:
        """Postgres gives a row its id before it commits, so a lower id may appear after a higher.

        Reading only past the highest would miss that row. So an id that was skipped is asked for
        again, for as long as its transaction could still commit.
        """
        run = partial(self._database.run, access="read", bulk=False)
        last: int | None = None
        skipped: dict[int, float] = {}
        while self._watchers:
            found: dict[int, News] = {}
            with suppress(StoreUnavailable):
                if last is None:
                    last = await run(partial(news.last_before, at=since))
                found = await run(partial(news.read, after=last, skipped=list(skipped)))
                now, highest = time.monotonic(), max([last, *found])
                missing = range(max(last + 1, highest - news.PAGE), highest)
                skipped |= dict.fromkeys(missing, now + _LONGEST_COMMIT)
                skipped = {id: end for id, end in skipped.items() if end > now and id not in found}
                last = highest
            if found:
                self._recent += found.values()
                self._count += len(found)
                self._wake()
            await change.wait_at_most(_POLL_SECONDS if len(found) < news.PAGE else 0)

    def _fail(self, error: PerdureError) -> None:
        self._error = error
        self._wake()

    def _wake(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()
