"""Telling another service, over HTTP, that a call waits or that a reply has ended."""

import hashlib
import json
from functools import cache
from urllib.parse import urlsplit

import httpx2
import standardwebhooks

from perdure.contracts.public import PendingCall
from perdure.core.base_record import Json, now
from perdure.core.errors import ConfigurationError, PerdureError
from perdure.core.reply_context import ReplyContext
from perdure.core.results import Result
from perdure.middleware import Middleware
from perdure.redaction import describe, keep_secret

_TIMEOUT_SECONDS = 15
# Loading certificates takes 50 ms, for which each post would otherwise block the event loop.
_tls_context = cache(httpx2.create_ssl_context)


class Webhook(Middleware):
    """Posts `call.waiting` and `reply.ended`, signed as Standard Webhooks, until they are taken.

    Args:
        secret: `whsec_` and then base64, as the receiver has it; or the key itself, as bytes.
    """

    def __init__(self, url: str, *, secret: str | bytes) -> None:
        parts = urlsplit(url) if isinstance(url, str) else None
        if not (parts and parts.scheme in ("http", "https") and parts.hostname):
            raise ConfigurationError("A Webhook's URL must begin with http:// or https://.")
        try:
            self._signer = standardwebhooks.Webhook(secret)
        except Exception:
            raise ConfigurationError(
                "A Webhook's secret must be whsec_ followed by base64. Make one with "
                "`echo whsec_$(openssl rand -base64 32)`, and give it to the receiver too."
            ) from None
        for private in (secret, url, parts.password):
            keep_secret(private)
        self._url, self._tls = url, _tls_context()
        self._host = parts.netloc.rpartition("@")[2]  # even a path may hold a key

    def __repr__(self) -> str:
        return f"<Webhook {self._host}>"

    async def on_waiting(self, ctx: ReplyContext, call: PendingCall) -> None:
        # One call may wait for an approval, then for a result, and again if its outcome is unknown.
        occasion = [call.reply_id, call.id, call.state, call.rerun]
        await self._post("call.waiting", occasion, call.dump())

    async def _after_reply_end(self, ctx: ReplyContext, result: Result) -> None:
        about = {"session": ctx.session, "agent": ctx.agent, "owner": ctx.owner}
        data = result.dump() | about | {"labels": ctx.labels}
        await self._post("reply.ended", [result.reply_id], data)

    async def _post(self, type: str, occasion: list[object], data: Json) -> None:
        digest = hashlib.sha256(json.dumps([type, *occasion]).encode()).hexdigest()
        id, sent_at = f"msg_{digest[:32]}", now()
        body = json.dumps({"type": type, "timestamp": sent_at.isoformat(), "data": data})
        headers = {
            "content-type": "application/json",
            "webhook-id": id,
            "webhook-timestamp": str(int(sent_at.timestamp())),
            "webhook-signature": self._signer.sign(id, sent_at, body),
        }
        try:
            async with (
                httpx2.AsyncClient(timeout=_TIMEOUT_SECONDS, verify=self._tls) as http,
                # Only the status matters, so a body of any size is left unread.
                http.stream("POST", self._url, content=body, headers=headers) as response,
            ):
                problem = None if response.is_success else f"status {response.status_code}"
        except httpx2.HTTPError as error:
            problem = describe(error)
        if problem:
            raise PerdureError(f"The webhook at {self._host} did not take {type} ({problem}).")
