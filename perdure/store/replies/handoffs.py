"""Handing a reply, and its session, to another agent."""

from sqlalchemy import update

from perdure.core import calls as life
from perdure.core.base_record import new_id
from perdure.core.calls import CallRecord, Change
from perdure.core.events import Handoff
from perdure.core.messages import ResultState
from perdure.store.documents import EventBatch
from perdure.store.replies import tool_calls
from perdure.store.schema import decode, encode, replies
from perdure.store.transaction import StoredReply, Transaction


def hand_off(tx: Transaction, batch: EventBatch, change: Change) -> CallRecord:
    """Like `advance`, for a call that names a successor."""
    reply = tx.unended_reply(batch.reply_id)
    was_done = reply.call(change.call.id).result is not None
    call = tool_calls.advance(tx, batch, change)
    if was_done or call.successor is None:
        return call
    # The old agent made these calls. Run now, they would be judged by the new agent's permissions.
    for later in reply.calls():
        if later.result is None:
            notice = f"{later.name} did not run, since the conversation was handed over first."
            reply.apply(life.finish(later, ResultState.ERROR, notice))
    reply.emit(Handoff(tool_call_id=call.id, from_agent=reply.agent, to_agent=call.successor.agent))
    _change_agent(tx, reply, call.successor.agent)
    return call


def _change_agent(tx: Transaction, reply: StoredReply, to: str) -> None:
    if not reply.progress.ancestors:
        earlier = decode(tx.session_column(reply.session, "handoffs") or "[]")
        pairs = earlier if [reply.agent, to] in earlier else [*earlier, [reply.agent, to]]
        tx.change_session(reply.session, agent=to, handoffs=encode(pairs))
    tx.execute(update(replies).where(replies.c.id == reply.id).values(agent=to))
    if reply.agent not in reply.progress.earlier_agents:
        reply.progress.earlier_agents.append(reply.agent)
    reply.agent = to
    # A cached context holds token counts, and those are the old agent's model's.
    tx.save_session_state(reply.session, tx.session_state(reply.session).but(epoch=new_id()))
