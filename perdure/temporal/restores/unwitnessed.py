"""Looking for lost work of which the witness never heard, since its worker was killed first.

Such work was done in the moment after the last beat, so Temporal's list of those runs is short. A
history is read only if the store does not have its run as the list does.
"""

import math

from perdure.store.restores import continuity, inventory, losses
from perdure.store.workers import agent_registry
from perdure.temporal.api import TemporalApi
from perdure.temporal.restores import trails

# A beat is counted in the store a moment before Temporal takes it.
_MARGIN = 5.0


async def has_lost_work(api: TemporalApi, witnessed_at: float) -> bool:
    """Whether a run that began or closed since the last beat is ahead of the store."""
    if math.isinf(witnessed_at):  # a worker's first beat does not wait
        return False
    store = api.store
    # What came before the last restore was noticed has been seen to.
    noticed_at = (await store.read(continuity.footing)).noticed_at or 0
    since = trails.as_time(max(witnessed_at - _MARGIN, noticed_at))
    queues = {api.task_queue, *await store.read(agent_registry.task_queues)}
    runs = await trails.listed(api, queues, f"(StartTime > {since} OR CloseTime > {since})")
    has_ended = await store.bulk.read(inventory.ends_of_runs, {run.id for run in runs})
    unlike = [
        run
        for run in runs
        if run.run_id not in has_ended or (run.close_time and not has_ended[run.run_id])
    ]
    found = await trails.each(lambda run: trails.read(api, run.id, run.run_id, store.now()), unlike)
    return await store.bulk.read(lambda tx: any(losses.is_proof_of_loss(tx, one) for one in found))
