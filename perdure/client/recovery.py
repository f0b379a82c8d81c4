"""Making the store and Temporal agree, for `perdure recover` and `perdure doctor`."""

from typing import Literal

from perdure.client.client import Client
from perdure.core.base_record import Record
from perdure.core.safety.restores import Repair
from perdure.store.restores import continuity, inventory
from perdure.store.restores.continuity import State
from perdure.temporal.api import TemporalApi
from perdure.temporal.restores import catching_up, rebuilding, trails, unwitnessed, witness

Trouble = Literal["backup", "older_store", "older_temporal"]


class Recovery(Record):
    trouble: Trouble | None = None
    repairs: tuple[Repair, ...] = ()

    @property
    def is_needed(self) -> bool:
        return bool(self.trouble) or any(one.action != "leave" for one in self.repairs)


async def plan(client: Client, *, from_backup: bool = False) -> Recovery:
    """What `recover` would do. This changes nothing."""
    api = client._api
    state, is_older, _ = await _diagnose(api, from_backup)
    repairs = await catching_up.plan(api, state) if state else []
    over = {(one.kind, one.id) for one in repairs if one.action in ("end", "fail")}
    later = (step.repair for step in await rebuilding.steps(api, is_older))
    repairs += [one for one in later if (one.kind, one.id) not in over]
    return Recovery(trouble=_trouble(state, is_older), repairs=tuple(repairs))


async def plan_without_server(client: Client, *, is_lost: bool) -> Recovery:
    """What the store alone shows, and all its work if Temporal's database is known to be gone."""
    stored = await client._store.read(continuity.row)
    held = await client._store.bulk.read(inventory.read) if is_lost else None
    repairs = rebuilding.all_of(held) if held else []
    state = stored.state and (State.BEHIND if stored.state == State.BEHIND else State.BLIND)
    is_older = stored.is_temporal_older or bool(repairs)
    return Recovery(trouble=_trouble(state, is_older), repairs=tuple(repairs))


async def recover(client: Client, *, from_backup: bool = False) -> Recovery:
    """Returns what it has done. If it is stopped, the next call goes on from there."""
    api = client._api
    state, is_older, beat = await _diagnose(api, from_backup)
    if is_older:
        await api.store.write_durably(continuity.note_older)
    footing = await api.store.read(continuity.footing)
    if state and (footing.state != state or footing.beat < beat):
        await api.store.write_durably(continuity.declare, state, beat)
    repairs = await catching_up.catch_up(api)

    async def take(step: rebuilding.Step) -> Repair:
        if step.take:
            await step.take()
        return step.repair

    repairs += await trails.each(take, await rebuilding.steps(api, is_older))
    if is_older:
        await api.store.write_durably(continuity.note_rebuilt)
    return Recovery(trouble=_trouble(state, is_older), repairs=tuple(repairs))


async def _diagnose(api: TemporalApi, from_backup: bool) -> tuple[State | None, bool, int]:
    """How the store stands, whether Temporal may be older than it, and the witness's last beat."""
    heard = await witness.hear(api)
    footing = await api.store.read(continuity.footing)
    if from_backup or footing.state in (State.BLIND, State.COPY):
        return State.BLIND, True, heard.witness
    is_behind = footing.state or footing.beat < heard.witness
    is_behind = is_behind or await unwitnessed.has_lost_work(api, heard.at)
    return State.BEHIND if is_behind else None, heard.is_temporal_older, heard.witness


def _trouble(state: State | None, is_older: bool) -> Trouble | None:
    if state:
        return "backup" if state is State.BLIND else "older_store"
    return "older_temporal" if is_older else None
