"""Making a session from a conversation that was held elsewhere."""

from collections.abc import Sequence

from perdure.core.messages import Msg, ResultState, ToolCallBlock, ToolResultBlock
from perdure.core.records.session_details import SessionDetails
from perdure.core.records.session_records import SessionInfo
from perdure.core.safety.effects import KEPT_INPUT_BYTES, effect_key
from perdure.core.safety.holds import Effect
from perdure.core.text import clip
from perdure.store.documents import Cut, SessionState
from perdure.store.reads import listings
from perdure.store.schema import encode
from perdure.store.sessions import effects, forks
from perdure.store.transaction import Transaction


def import_history(
    tx: Transaction,
    session: str,
    messages: Sequence[Msg],
    details: SessionDetails,
    agent: str | None,
) -> SessionInfo:
    tx.lock_session(session)
    forks.create_new(
        tx, session, details, agent=agent, memory=encode(SessionState(cut=Cut()).dump())
    )
    tx.add_messages(session, messages)
    # Nobody knows which of these calls were read-only, so each counts as an effect.
    blocks = [block for message in messages for block in message.content]
    states = {block.id: block.state for block in blocks if isinstance(block, ToolResultBlock)}
    done = [
        Effect(
            session=session,
            id=call.id,
            name=call.name,
            input=clip(call.input, KEPT_INPUT_BYTES),
            status="happened" if states[call.id] == ResultState.SUCCESS else "may_have_happened",
            input_keys=(effect_key(call.name, call.input),),
            under=call.id,
        )
        for call in blocks
        if isinstance(call, ToolCallBlock) and states[call.id] != ResultState.DENIED
    ]
    effects.replace(tx, session, done)
    return listings.session(tx, session)
