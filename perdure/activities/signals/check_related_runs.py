"""Looking at the runs of sub-agents and their parents, where Temporal no longer links them."""

from perdure.contracts.internal import FindClosedRequest, WatchRequest
from perdure.runtime.runtime import Runtime
from perdure.store.reads import queries
from perdure.store.replies import lifecycle


async def find_closed(rt: Runtime, request: FindClosedRequest) -> list[str]:
    api = rt.api
    return [session for session in request.sessions if not await api.is_open(session)]


async def check_parent(rt: Runtime, request: WatchRequest) -> bool:
    """Whether the parent still runs. If it does not, its sub-agents are cancelled."""
    api, store = rt.api, rt.fail_fast_store
    parent = await api.describe(request.session)
    if parent and parent.is_open and parent.first_run_id in (request.run_id, ""):
        return True
    children = await store.read(queries.sub_agents_of, request.reply_id)
    # Temporal may yet start one, which cannot open once its parent has ended in the store.
    if not all(children.values()):
        await store.write(lifecycle.close_orphan, request.reply_id)
    for session in children:
        if (run := await api.describe(session)) and run.is_open:
            await api.cancel(session, run.first_run_id)
    return False
