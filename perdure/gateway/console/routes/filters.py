"""The filters and the paging that the lists share."""

from typing import Annotated, Any

from fastapi import Depends, Query

from perdure.core.errors import InputRefused

Offset = Annotated[int, Query(ge=0, lt=2**30)]


async def _read(agent: str = "", owner: str = "", label: str = "") -> dict[str, Any]:
    """A form sends an empty field too, and that matches everything."""
    pairs = [one.partition("=") for one in label.split(",") if one.strip()]
    if not all(equals for _, equals, _ in pairs):
        raise InputRefused(f"The label is {label!r}. Write it as name=value, such as tenant=acme.")
    labels = {name.strip(): value.strip() for name, _, value in pairs}
    return {"agent": agent.strip() or None, "owner": owner.strip() or None, "labels": labels}


Filters = Annotated[dict[str, Any], Depends(_read)]
