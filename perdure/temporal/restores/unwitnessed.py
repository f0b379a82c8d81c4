"""Looking for lost work of which the witness never heard, since its worker was killed first.

Only the runs that began or closed since the last beat are listed. A history is read only if the
store does not have its run as the list does.
"""

import math
from contextlib import suppress
from functools import partial

from temporalio.client import WorkflowExecution

from perdure.core.errors import InputRefused, ServerUnavailable
from perdure.core.safety.restores import Trail
from perdure.observability.log import log
from perdure.store.restores import continuity, inventory, losses
from perdure.store.workers import agent_registry
from perdure.temporal.api import TemporalApi
from perdure.temporal.restores import trails

# A beat is counted in the store a moment before Temporal takes it.
_MARGIN = 5.0


async def has_lost_work(api: TemporalApi, witnessed_at: float) -> bool:
    """Whether a run that began or closed since the last beat is ahead of the store.

    The witness has vouched for all other work, so a worker that may not list runs still starts.
    """
    if math.isinf(witnessed_at):  # a worker's first beat does not wait
        return False
    try:
        found = await trails.each(partial(_read, api), await _unlike_the_store(api, witnessed_at))
    except ServerUnavailable as error:
        log().warning(f"Temporal's latest runs could not be compared with the store. {error}")
        return False
    return await api.store.bulk.read(lambda tx: any(losses.is_proof_of_loss(tx, t) for t in found))


async def _unlike_the_store(api: TemporalApi, witnessed_at: float) -> list[WorkflowExecution]:
    store = api.store
    # What came before the last restore was noticed has been seen to.
    noticed_at = (await store.read(continuity.footing)).noticed_at or 0
    since = trails.as_time(max(witnessed_at - _MARGIN, noticed_at))
    queues = {api.task_queue, *await store.read(agent_registry.task_queues)}
    runs = await trails.listed(api, queues, f"(StartTime > {since} OR CloseTime > {since})")
    has_ended = await store.bulk.read(inventory.ends_of_runs, {run.id for run in runs})
    return [
        run
        for run in runs
        if run.run_id not in has_ended or (run.close_time and not has_ended[run.run_id])
    ]


async def _read(api: TemporalApi, run: WorkflowExecution) -> Trail | None:
    with suppress(InputRefused):  # a history under an unknown key is another store's
        return await trails.read(api, run.id, run.run_id, api.store.now())
    return None
