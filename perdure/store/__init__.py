"""Content: transcripts, events, calls and large values, on SQLite or Postgres.

`Store` runs transactions. The other modules are what runs inside them: plain synchronous
functions that take a `Transaction`, and that give the same result when they are run twice.
"""

from perdure.store.store import Store

__all__ = ["Store"]
