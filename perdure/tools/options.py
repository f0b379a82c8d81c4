"""The options that a tool takes, and the checks of their values."""

import inspect
import re
from collections.abc import Awaitable, Callable, Sequence
from datetime import timedelta
from typing import Any, Literal, TypedDict, get_args

from perdure.core.base_record import Json
from perdure.core.errors import ConfigurationError
from perdure.core.ledger.bounds import Quota
from perdure.core.ledger.keys import Once
from perdure.core.records.rate_limits import RateLimit
from perdure.core.safety.permissions import (
    PermissionContext,
    PermissionDecision,
    check_approvals,
    check_role,
    is_role,
)

PORTABLE_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")
_FOR_EFFECTS, _REPEATABLE = ("once", "reconcile", "undo", "external"), ("read_only", "storage_only")
PermissionAnswer = Literal["allow", "ask", "deny", "passthrough"]
PermissionFunction = Callable[
    [Json, PermissionContext],
    PermissionAnswer | PermissionDecision | Awaitable[PermissionAnswer | PermissionDecision],
]
"""A permission function gets a call's checked input, converted to its declared types."""
Escalation = tuple[timedelta | float, str]
"""After how long a further role may answer a call, and that role."""


class ToolOptions(TypedDict, total=False):
    """The keyword options that `tool` and `Tool` take."""

    read_only: bool
    storage_only: bool
    concurrency_safe: bool
    idempotent: bool
    permission: PermissionAnswer | PermissionDecision | PermissionFunction
    external: bool
    timeout: timedelta | float | None
    retries: int
    on_unknown: Literal["report", "ask"]
    confirm_timeout: timedelta | float | None
    external_timeout: timedelta | float | None
    answered_by: str | None
    rate_limit: RateLimit | None
    subject: str | Sequence[str] | Callable[[Json], object] | None
    once: Once | str | Sequence[str] | Callable[[Json], object] | None
    quota: Quota | Sequence[Quota] | None
    reconcile: Callable[..., Any] | None
    reconcile_after: timedelta | float | None
    undo: Callable[..., Any] | None
    approvals: int | None
    remind_after: timedelta | float | None
    escalate: Escalation | None
    background: bool | Callable[[Json], object]


def seconds(duration: timedelta | float | None, name: str) -> float | None:
    """A setting's duration in seconds. Raises `ConfigurationError` unless it is positive."""
    value = duration.total_seconds() if isinstance(duration, timedelta) else duration
    if value is not None and not (isinstance(value, int | float) and 0 < value < 3e9):
        raise ConfigurationError(f"{name} is {duration!r}. Give a positive timedelta, or None.")
    return value


def escalation(given: Escalation | None, of: str) -> tuple[float, str] | None:
    if given is None:
        return None
    if not (isinstance(given, tuple | list) and len(given) == 2 and is_role(given[1])):
        raise ConfigurationError(
            f"{of}: escalate is {given!r}. Give a time and a role: (timedelta(days=1), 'director')."
        )
    return seconds(given[0] or 0, "The time of escalate") or 0, given[1]


def _is_subject(subject: object) -> bool:
    if isinstance(subject, list | tuple):
        return bool(subject) and all(isinstance(name, str) for name in subject)
    return subject is None or isinstance(subject, str) or callable(subject)


def _takes_two(function: Callable[..., Any]) -> bool:
    try:
        inspect.signature(function).bind(None, None)
    except (TypeError, ValueError):
        return False
    return True


def check_options(name: str, options: ToolOptions) -> None:
    check_role(options.get("answered_by"), f"Tool {name!r}")
    check_approvals(options.get("approvals"), f"Tool {name!r}")
    permission, retries = options.get("permission", "ask"), options.get("retries", 0)
    background = options.get("background", False)
    if not (isinstance(name, str) and PORTABLE_NAME.fullmatch(name)):
        problem = "providers reject that name. Use up to 64 of A-Z, a-z, 0-9, _ and -"
    elif unknown := options.keys() - ToolOptions.__optional_keys__:
        known = ", ".join(ToolOptions.__annotations__)
        problem = f"there is no option {min(unknown)!r}. The options are {known}"
    elif callable(permission) and not _takes_two(permission):
        problem = (
            "its permission function must take the input and a PermissionContext. Give it both"
        )
    elif not (
        callable(permission)
        or isinstance(permission, PermissionDecision)
        or permission in get_args(PermissionAnswer)
    ):
        answers = ", ".join(get_args(PermissionAnswer))
        problem = f"permission is {permission!r}. Use a function, or {answers}"
    elif options.get("on_unknown", "report") not in ("report", "ask"):
        problem = f"on_unknown is {options['on_unknown']!r}. Use 'report' or 'ask'"
    elif not _is_subject(options.get("subject")):
        problem = f"subject is {options['subject']!r}. Give parameters' names, or a function"
    elif not (isinstance(background, bool) or callable(background)):
        problem = f"background is {background!r}. Give True, False or a function of the input"
    elif not isinstance(retries, int) or retries < 0:
        problem = f"retries is {retries!r}. Give a whole number, 0 or more"
    elif options.get("storage_only") and (misfits := [*filter(options.get, _FOR_EFFECTS)]):
        problem = f"it only uses ctx.storage, so {misfits[0]} does not apply. Drop one of them"
    elif retries and not options.get("idempotent", any(map(options.get, _REPEATABLE))):
        problem = "a retry could repeat its effect. Add idempotent=True, or drop retries"
    elif options.get("rate_limit") and options.get("external"):
        problem = "no worker runs an external tool, so it can have no rate_limit. Drop that"
    else:
        return
    raise ConfigurationError(f"Tool {name!r}: {problem}.")
