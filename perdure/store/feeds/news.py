"""The log of what has lately happened in all sessions. It holds ids, and no content."""

import random
from collections.abc import Collection, Sequence

from sqlalchemy import Connection, delete, func, insert, select

from perdure.core.records.session_records import News
from perdure.store.engine.prepared_statements import Prepared
from perdure.store.schema import decode, encode, news, sessions

PAGE = 1000
_KEPT_SECONDS = 3600
# Those who write the news also delete it, so that it stays small whoever is running.
_SHARE_THAT_CLEANS = 0.01
_ADD = Prepared(insert(news).inline())
_READ = (
    select(news.c.id, news.c.body, sessions.c.owner, sessions.c.labels)
    .outerjoin_from(news, sessions, sessions.c.id == news.c.session_id)
    .order_by(news.c.id)
)


def add(connection: Connection, items: Sequence[News], now: float) -> None:
    rows = [
        {"at": one.at.timestamp(), "session_id": one.session, "body": encode(one.dump())}
        for one in items
    ]
    _ADD.run(connection, rows)
    if random.random() < _SHARE_THAT_CLEANS:
        _expire(connection, now)


def last_before(connection: Connection, at: float) -> int:
    """The id after which the news from a moment on begins."""
    earlier = select(news.c.id).where(news.c.at < at).order_by(news.c.id.desc()).limit(1)
    if (found := connection.scalar(earlier)) is not None:
        return int(found)
    return int(connection.scalar(select(func.min(news.c.id))) or 1) - 1


def read(connection: Connection, after: int, skipped: Collection[int]) -> dict[int, News]:
    """A page of what has come after an id, and any of the `skipped` that have come since."""
    rows = [*connection.execute(_READ.where(news.c.id.in_(skipped)))] if skipped else []
    rows += connection.execute(_READ.where(news.c.id > after).limit(PAGE))
    return {
        id: News.model_validate(
            decode(body) | {"offset": id, "owner": owner, "labels": decode(labels or "{}")}
        )
        for id, body, owner, labels in rows
    }


def _expire(connection: Connection, now: float) -> None:
    oldest = select(news.c.id, news.c.at).order_by(news.c.id).limit(PAGE)
    rows = connection.execute(oldest.with_for_update(skip_locked=True))
    if old := [id for id, at in rows if at < now - _KEPT_SECONDS]:
        connection.execute(delete(news).where(news.c.id.in_(old)))
