"""The part of the client that keeps the gateway's tokens."""

from collections.abc import Iterable
from datetime import timedelta

from perdure.core.base_record import new_id, now
from perdure.core.errors import InputRefused, NotFound
from perdure.core.records.bearer_tokens import TOKEN_PREFIX, TokenInfo, hash_of, new_token
from perdure.core.records.limits import Limits
from perdure.core.records.session_details import Labels, read_details
from perdure.core.safety.permissions import is_role
from perdure.store import Store, tokens

_LONGEST_LIFE = timedelta(days=36_500)


class TokenKeeper:
    def __init__(self, store: Store, limits: Limits) -> None:
        self._store, self._limits = store, limits

    async def create_token(
        self,
        name: str,
        *,
        roles: Iterable[str],
        labels: Labels | None = None,
        expires_in: timedelta | None = None,
    ) -> str:
        """A new bearer token for the gateway. Only its hash is stored, so it is shown only now.

        Args:
            name: The caller that it stands for, who owns the sessions that it starts.
            labels: It reaches only sessions that have all of these.
        """
        self._limits.check_id(name, "token's name")
        given = tuple(dict.fromkeys([roles] if isinstance(roles, str) else roles))
        if not (given and all(map(is_role, given))):
            raise InputRefused(
                f"The roles are {list(given)!r}. Give one or more names, such as user, approver or "
                "admin, each by itself."
            )
        if expires_in is not None and not timedelta(0) < expires_in <= _LONGEST_LIFE:
            raise InputRefused(f"expires_in is {expires_in}. Give more than 0, up to 100 years.")
        info = TokenInfo(
            id=new_id()[:12],
            name=name,
            roles=given,
            labels=read_details(self._limits, labels=labels).labels,
            created_at=now(),
            expires_at=None if expires_in is None else now() + expires_in,
        )
        await self._store.write_durably(tokens.add, hash_of(token := new_token()), info)
        return token

    async def verify_token(self, token: str) -> TokenInfo | None:
        """What a token stands for, unless it is unknown, revoked or expired."""
        if not token.startswith(TOKEN_PREFIX):
            return None
        info = await self._store.read(tokens.find, hash_of(token))
        return None if info and info.expires_at and info.expires_at <= now() else info

    async def tokens(self) -> list[TokenInfo]:
        """The tokens that have not been revoked, oldest first."""
        return await self._store.bulk.read(tokens.every)

    async def revoke_token(self, which: str) -> list[TokenInfo]:
        """Revoke a token, given itself or its id; or all tokens of a name. Returns the revoked."""
        if info := await self._store.read(tokens.find, hash_of(which)):
            which = info.id
        self._limits.check_id(which, "token's id or name")
        if revoked := await self._store.write_durably(tokens.remove, which):
            return revoked
        # What was given may be a token, so the error does not repeat it.
        raise NotFound(f"There is no such token in {self._store.name}. See `perdure token list`.")
