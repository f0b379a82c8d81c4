"""Whom a page was made for.

All tabs of a browser share one cookie, so it may name someone else by the time that a page acts.
A page therefore carries a mark of its viewer. It sends that mark with each act, and
`static/viewer.js` compares it with the mark of each update.
"""

from fastapi import Request

from perdure.gateway.auth.principal import Principal
from perdure.gateway.console.formats import element_id
from perdure.gateway.http.problems import HttpError

HEADER = "Perdure-Viewer"


def viewer_mark(principal: Principal) -> str:
    return element_id(writer_mark(principal), sorted(principal.roles))


def writer_mark(principal: Principal) -> str:
    """The mark of a person's drafts, which outlast a change of roles. Tenants may share an id."""
    return element_id(principal.id, *sorted(principal.labels.items()))


def check_same_viewer(request: Request, principal: Principal) -> None:
    """Refuse an act from someone else's page. A program, which sends no cookie, needs no mark."""
    mark = request.headers.get(HEADER)
    if mark != viewer_mark(principal) and (mark is not None or "cookie" in request.headers):
        detail = "Nothing was done, since this page was opened under another sign-in. Reload it."
        raise HttpError(409, "viewer_changed", detail)
