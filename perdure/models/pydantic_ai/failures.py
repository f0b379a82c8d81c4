"""The errors of pydantic-ai, classed as those of the other adapters are."""

import re

from pydantic_ai import exceptions as theirs

from perdure.core.errors import Blame, ModelError
from perdure.core.text import clip
from perdure.models.http.errors import Rejection, is_network_failure
from perdure.observability.redaction import describe, redact

_BLAMES: dict[str, Blame] = {
    "function_tools": "tools",
    "image_input": "images",
    "document_input": "pdfs",
}
_TIMEOUTS = TimeoutError | theirs.ModelTimeoutError | theirs.ModelRequestTimeout
_PASSING = theirs.ModelServerError | theirs.ModelUnavailableError | theirs.ModelRateLimitError
_UNREADABLE = theirs.UnexpectedModelBehavior | LookupError | TypeError | AttributeError
_TOOL_CHOICE = re.compile(r"tool_?choice", re.IGNORECASE)


def failure(error: Exception, address: str, *, has_begun: bool) -> ModelError:
    cause = clip(redact(str(error)), 600).rstrip(".: ")
    match error:
        case ModelError():
            return error
        case theirs.ModelFeatureUnsupportedError():
            return ModelError(f"{cause}.", blames=_BLAMES.get(error.feature))
        case theirs.UserError():
            return ModelError(f"{cause}.", blames="schema" if "schema" in cause.lower() else None)
        case theirs.ModelHTTPError():
            return _rejection(error, error.status_code, error.headers or {})
        case _ if isinstance(error, _TIMEOUTS):
            message = f"timed out waiting for {address}. If the model is slow, raise timeout=."
            return ModelError(message, retryable=True)
        case theirs.ModelConnectionError():
            remedy = "" if has_begun else " Check the base URL, and that the server is up."
            message = f"the connection to {address} failed ({cause}).{remedy}"
            return ModelError(message, retryable=True)
        case theirs.ModelAPIError():
            return _rejection(error, None, {})
    cause = clip(describe(error), 600)
    if has_begun or isinstance(error, _UNREADABLE):
        return ModelError(f"the response is malformed ({cause}).", retryable=True)
    message = f"the request could not be sent ({cause})."
    return ModelError(message, retryable=is_network_failure(error))


def refuses_forcing(error: Exception) -> bool:
    if isinstance(error, theirs.ModelFeatureUnsupportedError):
        return error.feature == "tool_choice"
    is_refusal = isinstance(error, theirs.ModelRequestRejectedError)
    return is_refusal and bool(_TOOL_CHOICE.search(str(error)[:2000]))


def _rejection(
    error: theirs.ModelAPIError, status: int | None, headers: dict[str, str]
) -> Rejection:
    """pydantic-ai knows each provider's own codes, so its class of the error adds to the words."""
    fields = _fields(error)
    if isinstance(error, theirs.ModelContextWindowExceededError):
        fields["type"] = "context_length_exceeded"
    elif isinstance(error, theirs.ModelQuotaExceededError):
        fields["type"] = "insufficient_quota"
    elif isinstance(error, _PASSING):  # Bedrock says with a 424 that its model failed.
        headers = {"x-should-retry": "true", **headers}
    rejection = Rejection(fields, status, headers)
    if rejection.retry_after is None:
        rejection.retry_after = error.retry_after
    # Google refuses a key with a 400, and Bedrock a model's name. No change would help.
    for kind, usual in ((theirs.ModelAuthenticationError, 401), (theirs.ModelNotFoundError, 404)):
        if isinstance(error, kind) and status in (None, 400):
            rejection.status, rejection.blames, rejection.retryable = usual, None, False
    return rejection


def _fields(error: theirs.ModelAPIError) -> dict[str, object]:
    fields: dict[str, object]
    match error.body:
        case {"Error": {"Message": message}}:
            fields = {"message": message}
        case {"error": dict() as inner} | (dict() as inner):
            fields = dict(inner)
        case body:
            fields = {"message": str(body or error.message)}
    return fields | {"code": error.provider_error_code or fields.get("code")}
