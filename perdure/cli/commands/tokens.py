"""`token create`, `list` and `revoke`. None of them needs Temporal."""

from datetime import timedelta

from perdure.cli.commands.paging import fetch
from perdure.cli.process.clients import reading
from perdure.cli.terminal.screen import count, local_time, out
from perdure.client import Client
from perdure.core.records.session_details import Labels


async def create(
    name: str, roles: list[str], labels: Labels | None, expires_in: timedelta | None
) -> None:
    async with await Client.connect(lazy=True) as client:
        print(await client.create_token(name, roles=roles, labels=labels, expires_in=expires_in))


async def show(as_json: bool) -> None:
    if_empty = "There are no tokens. `perdure token create` makes one."
    tokens = await fetch(lambda client: client.tokens(), if_empty)
    if as_json:
        out.json([token.model_dump() for token in tokens])
    elif tokens:
        rows = (
            [
                token.id,
                token.name,
                ", ".join(token.roles),
                ", ".join(map("=".join, token.labels.items())) or "(every tenant)",
                local_time(token.created_at),
                local_time(token.expires_at) if token.expires_at else "never",
            ]
            for token in tokens
        )
        out.table(["ID", "NAME", "ROLES", "LABELS", "MADE", "EXPIRES"], rows)


async def revoke(which: str, as_json: bool) -> None:
    async with reading() as client:
        revoked = await client.revoke_token(which)
    if as_json:
        out.json({"revoked": [token.id for token in revoked]})
    else:
        out.say(f"Revoked {count(len(revoked), 'token')} of {revoked[0].name}.")
