"""What Temporal's failures mean, as errors that name a remedy."""

from temporalio.service import RPCError

from perdure.core.errors import ConfigurationError, InputRefused, ServerUnavailable
from perdure.core.text import clip
from perdure.observability.redaction import redact
from perdure.temporal.pacing import is_throttled


def id_taken(session: str) -> InputRefused:
    return InputRefused(
        f"Another workflow of this namespace has the id {session!r}. Choose another session id.",
        code="id_taken",
    )


def unreachable(address: str, namespace: str, error: Exception) -> ServerUnavailable:
    if isinstance(error, RPCError) and is_about_namespace(error):
        return ServerUnavailable(
            f"The Temporal server at {address} has no namespace {namespace!r}. "
            "Create it, or correct TEMPORAL_NAMESPACE."
        )
    if is_throttled(error):
        return ServerUnavailable(
            f"The Temporal server at {address} is overloaded ({clip(redact(str(error)), 300)}). "
            f"Send less at once, or raise the limits of the namespace {namespace!r}."
        )
    cause = "connection refused" if "refused" in str(error).lower() else redact(str(error))
    return ServerUnavailable(
        f"Cannot use the Temporal server at {address} ({clip(cause, 300)}). Start one with "
        "`perdure dev`, or correct TEMPORAL_ADDRESS and the TLS and API key settings."
    )


def forked() -> ConfigurationError:
    return ConfigurationError(
        "This process was forked from one that had connected, and neither Temporal's nor the "
        "store's connections survive a fork. Connect only after forking: "
        "SyncClient.connect(lazy=True) waits for its first use, so leave that to the child."
    )


def explain_fork(error: AssertionError) -> Exception:
    """Temporal's SDK asserts that it is in the process that first connected."""
    return forked() if "across forks" in str(error) else error


def is_about_namespace(error: RPCError) -> bool:
    return any("NamespaceNotFound" in detail.type_url for detail in error.grpc_status.details)
