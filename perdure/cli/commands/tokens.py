"""`token create`, `list` and `revoke`. None of them needs Temporal."""

from datetime import timedelta

from perdure.cli.commands.paging import fetch, show_page, show_table
from perdure.cli.process.clients import reading
from perdure.cli.terminal.screen import count, local_time, report
from perdure.client import Client
from perdure.core.records.bearer_tokens import TokenInfo
from perdure.core.records.session_details import Labels


async def create(
    name: str, roles: list[str], labels: Labels | None, expires_in: timedelta | None
) -> None:
    async with await Client.connect(lazy=True) as client:
        print(await client.create_token(name, roles=roles, labels=labels, expires_in=expires_in))


async def show(as_json: bool) -> None:
    if_empty = "There are no tokens. `perdure token create` makes one."
    tokens = await fetch(lambda client: client.tokens(), if_empty)
    show_page(tokens, as_json, lambda page: show_table([*map(_token_row, page)]))


def _token_row(token: TokenInfo) -> dict[str, str]:
    return {
        "ID": token.id,
        "NAME": token.name,
        "ROLES": ", ".join(token.roles),
        "LABELS": ", ".join(map("=".join, token.labels.items())) or "(every tenant)",
        "MADE": local_time(token.created_at),
        "EXPIRES": local_time(token.expires_at) if token.expires_at else "never",
    }


async def revoke(which: str, as_json: bool) -> None:
    async with reading() as client:
        revoked = await client.revoke_token(which)
    words = f"Revoked {count(len(revoked), 'token')} of {revoked[0].name}."
    report(as_json, {"revoked": [token.id for token in revoked]}, words)
