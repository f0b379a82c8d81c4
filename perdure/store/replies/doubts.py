"""Settling a call that is in doubt, and all that follows in its session and that one's forks."""

from collections.abc import Collection
from functools import partial

from sqlalchemy import select

from perdure.core.calls import CallRecord, Decision
from perdure.core.safety import doubts
from perdure.core.safety.effects import effect_of
from perdure.core.safety.holds import CallRef, EarlierCall, Effect
from perdure.core.safety.permissions import EVERY_ROLE
from perdure.core.turns.model_turn import is_usable_id
from perdure.core.waits import Hold
from perdure.store.reads.filters import IS_WAITING
from perdure.store.schema import calls
from perdure.store.sessions import effects
from perdure.store.transaction import StoredReply, Transaction


def settle(tx: Transaction, ref: CallRef, settlement: Decision) -> None:
    """Raises `InputRefused` unless the call is in doubt."""
    found = _find(tx, ref)
    if found and settlement in found[1].decisions:  # this transaction has run before
        return
    doubts.check_in_doubt(ref[1], found and found[1])
    assert found is not None
    reply, call = found
    reply.apply(change := doubts.settle(call, settlement))
    if call.is_waiting:
        reply.wake()
    after_settling(tx, reply, change.call, is_news=not call.is_waiting)


def settle_holders(
    tx: Transaction, hold: Hold, settlement: Decision, roles: Collection[str] | None
) -> None:
    """Settle the doubts that a call's card showed, as far as the person's roles reach."""
    for earlier in hold.shown:
        may_settle = roles is None or not {earlier.answered_by, EVERY_ROLE}.isdisjoint(roles)
        found = _find(tx, earlier.ref) if earlier.status == "in_doubt" and may_settle else None
        if found and found[1].in_doubt:
            settle(tx, earlier.ref, settlement)


def after_settling(tx: Transaction, reply: StoredReply, call: CallRecord, *, is_news: bool) -> None:
    """For a call that has just ceased to be in doubt.

    Args:
        is_news: Whether the model has yet to learn of it, since the call's result does not say.
    """
    session, settlement = reply.root_session, call.decisions[-1]
    reply.announce(type="call.settled", call_id=call.id, answered_by=call.answered_by)
    if effect := effect_of(call, session):
        effect = effect.but(is_settled=is_news, output=settlement.output)
    for member in [session, *effects.forks(tx, session)]:
        if effect:
            new = effect if member == session else effect.without_text()
            effects.revise(tx, member, effect.ref, partial(_settled, effect, new))
        for held_in, held in _waiting_calls(tx, member):
            if held.hold and (session, call.id) in held.hold.holders:
                held_in.apply(doubts.end_hold(held, settlement))
                held_in.wake()


def leave_to_forks(tx: Transaction, session: str) -> None:
    """A session is being erased, so nobody can settle its doubts. Its forks keep the holds."""

    def kept(doubt: Effect, known: Effect | None) -> Effect:
        return (known or doubt.without_text()).but(is_dropped=True)

    def left(earlier: EarlierCall) -> EarlierCall:
        is_lost = earlier.session == session and earlier.status == "in_doubt"
        return earlier.but(status="may_have_happened", is_dropped=True) if is_lost else earlier

    lost = list(effects.doubts(tx, [session]))
    for fork in effects.forks(tx, session) if lost else ():
        for doubt in lost:
            effects.revise(tx, fork, doubt.ref, partial(kept, doubt))
        for reply, held in _waiting_calls(tx, fork):
            if (wait := held.wait) and wait.hold:
                hold = wait.hold.but(shown=tuple(map(left, wait.hold.shown)))
                reply.save(held.but(wait=wait.but(hold=hold)))


def _settled(effect: Effect, new: Effect, known: Effect | None) -> Effect | None:
    if known is None:
        return new if effect.is_settled else None
    return known.but(status=effect.status, output=effect.output, is_settled=effect.is_settled)


def _find(tx: Transaction, ref: CallRef) -> tuple[StoredReply, CallRecord] | None:
    session, call_id = ref
    if not is_usable_id(call_id):
        return None
    this = select(calls.c.root_reply, calls.c.reply_id)
    row = tx.execute(this.where(calls.c.root_session == session, calls.c.id == call_id)).first()
    if row is None:
        return None
    reply = tx.replies(row)[row.reply_id]
    return reply, reply.call(call_id)


def _waiting_calls(tx: Transaction, session: str) -> list[tuple[StoredReply, CallRecord]]:
    these = select(calls.c.id).where(calls.c.root_session == session, IS_WAITING)
    found = (_find(tx, (session, id)) for id in tx.execute(these).scalars().all())
    return [one for one in found if one and one[1].is_waiting]
