"""What a provider's error means: whether to try again, when, and what the user can do."""

import json
import math
import re
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any

from perdure.core.errors import Blame, ModelError
from perdure.core.text import clip
from perdure.models.http import error_patterns
from perdure.observability.redaction import redact

# Tokens that a client fetches for itself were never shown to `keep_secret`.
_TOKEN = re.compile(r"(?<=Bearer )[\w.~+/=-]{20,}|\beyJ[\w-]{8,}\.[\w.-]+")
# That search can take quadratic time, and only the head of a message is shown.
_SEARCHED_FOR_TOKENS = 5000
# Some servers quote the whole request after their complaint.
_READ_CHARS = 2000
_OTHER_REFUSALS = ((403, "text"), (404, "reasoning"))


class Rejection(ModelError):
    """An error that the provider reported, as an HTTP status or inside a response.

    Args:
        body: The error object, or a body or event that holds one.
    """

    def __init__(
        self, body: object, status: int | None = None, headers: Mapping[str, str] | None = None
    ) -> None:
        error = _error_object(body)
        kinds, cause = ", ".join(_kinds(error)), _cause(error)
        if status is None and re.fullmatch(r"[45]\d\d", str(error.get("code"))):
            status = int(error["code"])
        if status == 400 and error_patterns.BAD_KEY.match(cause):
            status = 401
        self.status = status
        self._words = words = f"{kinds}: {cause[:_READ_CHARS]} {error.get('param') or ''}"
        self._is_out_of_credit = status == 402 or bool(error_patterns.OUT_OF_CREDIT.search(words))
        too_long = (
            error_patterns.LARGER_THAN_THE_RATE_LIMIT if status == 429 else error_patterns.TOO_LONG
        )
        overflow = status == 413 or bool(too_long.search(words))
        # The request is sound, and another attempt may write a better call.
        is_the_models_slip = bool(error_patterns.BAD_OUTPUT.search(kinds))
        retryable = is_the_models_slip or _may_pass(status, kinds, headers or {})
        blames = None if is_the_models_slip else self._blame(overflow, retryable)
        heading = f"HTTP {status}" if status else "an error in the response"
        # Redact first: a key that is cut in two is no longer recognised.
        cause = " ".join(redact(cause).split())[:_SEARCHED_FOR_TOKENS]
        cause = clip(_TOKEN.sub("***", cause), 600).rstrip(".")
        must_change = overflow or self._is_out_of_credit or blames not in (None, "unknown")
        super().__init__(
            f"{heading} ({kinds}): {cause}." if kinds else f"{heading}: {cause}.",
            retryable=retryable and not must_change,
            retry_after=requested_delay(headers or {}),
            overflow=overflow,
            blames=blames,
        )

    def names(self, field: str) -> bool:
        """Whether the provider found the request invalid and named this field of it."""
        if self.status not in (400, 422) or self.overflow or self.retryable:
            return False
        return bool(re.search(rf"\b{re.escape(field)}\b", self._words))

    def remedy(self, key_variable: str) -> str:
        if self.overflow:
            return "Set context_size to what the model really holds, or send less."
        if self._is_out_of_credit:
            return "Add credit to the account, or raise its spending limit."
        if self.blames not in (None, "unknown"):
            return ""
        if self.status in (404, 410) or error_patterns.NO_SUCH_MODEL.search(self._words):
            return "The model's name may be mistyped or retired. Check it, and the base URL."
        remedies: dict[int | None, str] = {
            401: f"Check the API key ({key_variable}, unless the model was given its own).",
            403: "Check that the key's account may use this model.",
        }
        return remedies.get(self.status, "")

    def _blame(self, overflow: bool, retryable: bool) -> Blame | None:
        status, blame = self.status, error_patterns.blame_in(self._words)
        if status == 413:  # it counts bytes, and most of those are attachments
            return "attachment_volume"
        if overflow or self._is_out_of_credit or status in (401, 429):
            return None
        # llama.cpp says with a 500 that it takes no images or tools, and OpenRouter with a 404.
        is_unsupported = blame in ("images", "pdfs", "tools")
        if is_unsupported or error_patterns.UNREADABLE_IMAGE.search(self._words):
            return blame
        if error_patterns.NO_SUCH_MODEL.search(self._words):
            return None
        # OpenRouter moderates with a 403, and Responses misses a reasoning item with a 404.
        is_refusal = status in (None, 400, 415, 422) or (status, blame) in _OTHER_REFUSALS
        if is_refusal and not retryable:
            return blame
        return "unknown" if status in (403, 404, 500) else None


def _cause(error: dict[str, Any]) -> str:
    cause = str(error.get("message") or json.dumps(error, default=str))
    metadata = error.get("metadata")
    # OpenRouter only says that its provider failed, and passes that provider's words on here.
    raw = metadata.get("raw") if isinstance(metadata, dict) else None
    return f"{cause}: {raw}" if raw else cause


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
    if (advice := headers.get("x-should-retry")) in ("true", "false"):
        return advice == "true"
    if status is None:
        return not error_patterns.LASTING.search(kinds)
    return status in (408, 409, 429) or status >= 500


def is_network_failure(error: BaseException | None) -> bool:
    """Whether this error, or one that caused it, is a connection's failing or timing out."""
    for _ in range(10):  # causes can form a circle
        if error is None:
            break
        if any(error_patterns.NETWORK_ERROR.search(cls.__name__) for cls in type(error).__mro__):
            return True
        error = error.__cause__ or error.__context__
    return False


def requested_delay(headers: Mapping[str, str]) -> float | None:
    """The seconds that a response asks its sender to wait, if it names any."""
    readings: list[tuple[str, Callable[[str], float]]] = [
        ("retry-after-ms", lambda value: float(value) / 1000),
        ("retry-after", float),
        ("retry-after", lambda value: parsedate_to_datetime(value).timestamp() - time.time()),
    ]
    for name, parse in readings:
        with suppress(KeyError, ValueError, OverflowError):
            if math.isfinite(delay := parse(headers[name])):
                return max(delay, 0.0)
    return None
