"""Session ids that are within Perdure's limit, but too long for a particular Temporal server.

A server accepts workflow ids of up to 1,000 bytes by default, although its schemas for Postgres and
MySQL hold 255 characters. It reports the failed insert as an outage, which the SDK retries for ten
seconds. So before a longer id is sent, the server is asked what it runs on.
"""

from datetime import timedelta

from temporalio.api.workflowservice.v1 import GetClusterInfoRequest
from temporalio.client import Client
from temporalio.service import RPCError

from perdure.core.errors import LimitExceeded
from perdure.core.text import utf8_size

_COLUMN = 255
_TIMEOUT = timedelta(seconds=2)
_COLUMN_ERRORS = (f"too long for type character varying({_COLUMN})", "too long for column")


async def check_id_length(temporal: Client, session: str) -> None:
    if len(session) <= _COLUMN:
        return
    try:
        service = temporal.workflow_service
        cluster = await service.get_cluster_info(GetClusterInfoRequest(), timeout=_TIMEOUT)
    except RPCError:  # not every client may ask, and then the start itself will tell
        return
    if cluster.persistence_store.startswith(("postgres", "mysql")):
        raise _past_column(session)


def id_refusal(session: str, error: RPCError) -> LimitExceeded | None:
    """The refusal that a failed start stands for, if the length of its id was the cause."""
    message = error.message.lower()
    if "workflowid length exceeds limit" in message:
        return LimitExceeded(
            f"The session id, {utf8_size(session)} bytes, is past this Temporal server's "
            f"limit.maxIDLength, which on Postgres or MySQL is usually {_COLUMN}. Use a shorter id."
        )
    if len(session) > _COLUMN and any(text in message for text in _COLUMN_ERRORS):
        return _past_column(session)
    return None


def _past_column(session: str) -> LimitExceeded:
    return LimitExceeded(
        f"The session id has {len(session)} characters, but this Temporal server's database holds "
        f"at most {_COLUMN}. Use a shorter id, such as a hash of this one."
    )
