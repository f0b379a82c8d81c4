"""New SQLite stores as copies of an empty one, which is far cheaper than migrating each."""

import sqlite3
import uuid
from contextlib import closing
from functools import cache
from pathlib import Path

from sqlalchemy import create_engine

from perdure.store.engine.migrate import upgrade


def create_unless_there(url):
    path = Path(url.removeprefix("sqlite:///"))
    if url.startswith("sqlite:///") and not path.exists():
        path.write_bytes(_empty_store())
        with closing(sqlite3.connect(path)) as database, database:
            database.execute("UPDATE perdure_identity SET id = ?", [uuid.uuid4().hex])


@cache
def _empty_store():
    engine = create_engine("sqlite://")
    with engine.connect() as connection:
        upgrade(connection)
        connection.commit()
        image = connection.connection.driver_connection.serialize()
    engine.dispose()
    return image
