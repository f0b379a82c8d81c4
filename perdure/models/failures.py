"""What a provider's error means: whether to try again, when, and what the user can do."""

import json
import math
import re
import time
from collections.abc import Callable, Mapping
from email.utils import parsedate_to_datetime
from typing import Any

from perdure.core.errors import ModelError
from perdure.core.redaction import redact
from perdure.core.text import clip

_OVERFLOW = re.compile(
    r"context_length_exceeded|exceed_context_size_error|request_too_large|maximum context length"
    r"|(prompt|input) is too long|exceeds? (the )?(available )?context|input token count.*exceeds",
    re.IGNORECASE,
)
_OUT_OF_CREDIT = re.compile(r"insufficient_quota|spend_limit_reached\b|billing_error")
# Tokens that a client fetches for itself were never shown to `keep_secret`.
_TOKEN = re.compile(r"(?<=Bearer )[\w.~+/=-]{20,}|\beyJ[\w-]{8,}\.[\w.-]+")
# An error inside a 200 has no status of its own. These are the kinds that would only recur.
_LASTING = re.compile(
    r"invalid|authentication|permission|not_found|policy|mismatch|image|content_filter"
)


class Rejection(ModelError):
    """An error that the provider reported, as an HTTP status or inside a response.

    Args:
        body: The error object, or a body or event that holds one.
    """

    def __init__(
        self, body: object, status: int | None = None, headers: Mapping[str, str] | None = None
    ) -> None:
        error = _error_object(body)
        kinds = ", ".join(_kinds(error))
        cause = str(error.get("message") or json.dumps(error, default=str))
        if status is None and re.fullmatch(r"[45]\d\d", str(error.get("code"))):
            status = int(error["code"])
        self.status = status
        self.out_of_credit = status == 402 or bool(_OUT_OF_CREDIT.search(kinds))
        self._details = f"{cause} {error.get('param')}"
        overflow = status == 413 or (status != 429 and bool(_OVERFLOW.search(f"{kinds} {cause}")))
        hopeless = overflow or self.out_of_credit
        heading = f"HTTP {status}" if status else "an error in the response"
        # Redact first: a key that is cut in two is no longer recognised.
        cause = clip(_TOKEN.sub("***", " ".join(redact(cause).split())), 600).rstrip(".")
        super().__init__(
            f"{heading} ({kinds}): {cause}." if kinds else f"{heading}: {cause}.",
            retryable=not hopeless and _may_pass(status, kinds, headers or {}),
            retry_after=_retry_after(headers or {}),
            overflow=overflow,
        )

    def blames(self, field: str) -> bool:
        """Whether the provider found the request invalid and named this field of it."""
        if self.status not in (400, 422) or self.overflow:
            return False
        return bool(re.search(rf"\b{re.escape(field)}\b", self._details))

    def remedy(self, key_variable: str) -> str:
        if self.overflow:
            return "Set context_size to what the model really holds, or send less."
        if self.out_of_credit:
            return "Add credit to the account, or raise its spending limit."
        remedies: dict[int | None, str] = {
            401: f"Check the API key ({key_variable}, unless the model was given its own).",
            403: "Check that the key's account may use this model.",
            404: "Check the model's name and the base URL.",
        }
        return remedies.get(self.status, "")


def _error_object(body: object) -> dict[str, Any]:
    if isinstance(body, list) and body:  # Gemini wraps its errors in a list.
        return _error_object(body[0])
    if not isinstance(body, dict):
        return {"message": str(body or "no details were given")}
    return _error_object(body["error"]) if body.get("error") else body


def _kinds(error: dict[str, Any]) -> list[str]:
    details = error.get("details")
    code = details.get("error_code") if isinstance(details, dict) else None
    kinds = dict.fromkeys(k for k in (error.get("type"), error.get("code"), code) if type(k) is str)
    return [clip(redact(kind), 80) for kind in kinds if kind not in ("", "error")]


def _may_pass(status: int | None, kinds: str, headers: Mapping[str, str]) -> bool:
    if (verdict := headers.get("x-should-retry")) in ("true", "false"):
        return verdict == "true"
    if status is None:
        return not _LASTING.search(kinds)
    return status in (408, 409, 429) or status >= 500


def _retry_after(headers: Mapping[str, str]) -> float | None:
    readings: list[tuple[str, Callable[[str], float]]] = [
        ("retry-after-ms", lambda value: float(value) / 1000),
        ("retry-after", float),
        ("retry-after", lambda value: parsedate_to_datetime(value).timestamp() - time.time()),
    ]
    for name, parse in readings:
        try:
            delay = parse(headers[name])
        except (KeyError, ValueError, OverflowError):
            continue
        if math.isfinite(delay):
            return max(delay, 0.0)
    return None
