"""The database's clock, which is the one that all hosts agree on.

A deadline that one host sets is judged by another, and so is a lease. If each used its own clock, a
host that was a minute behind would expire calls at once. Asking the database for every timestamp
would cost a round trip, so this keeps how far its clock is from this process's monotonic one.
"""

import math
import time

from sqlalchemy import Connection

from perdure.store.engine.prepared_statements import driver_of

_RENEW_SECONDS = 1.0
# SQLite tells the time to a millisecond.
_PRECISION = 0.002


class Clock:
    def __init__(self, query: str) -> None:
        self._query = query
        self._offset = self._renewed_at = -math.inf

    def now(self) -> float:
        """In seconds since the epoch."""
        return time.monotonic() + self._offset

    def renew(self, connection: Connection) -> None:
        if (asked := time.monotonic()) - self._renewed_at < _RENEW_SECONDS:
            return
        [(told,)] = driver_of(connection).execute(self._query).fetchall()
        self._renewed_at = time.monotonic()
        # The database read its clock at some moment of the round trip. An offset that fits that is
        # left alone, so that a slow answer does not make time jump.
        least, most = told - self._renewed_at - _PRECISION, told - asked + _PRECISION
        if not least <= self._offset <= most:
            self._offset = (least + most) / 2
