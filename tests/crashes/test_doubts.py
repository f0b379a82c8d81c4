"""A bank that fails in every way, a model that keeps trying, and workers that are really killed."""

import asyncio
import os
from collections import defaultdict
from contextlib import asynccontextmanager, suppress
from random import Random

import pytest

from perdure import InputRefused
from tests.support.bank import Bank
from tests.support.common import both_executions, both_stores, results_of
from tests.support.processes import WorkerProcess

SEEDS = range(int(os.environ.get("PERDURE_DOUBTS", 2)))
REFUSALS = ("402", "429", "503")
FATES = (*REFUSALS * 2, "200", "500", "502", "504", "close", "reset", "silence", "kill", "kill")


@asynccontextmanager
async def banking(world, fate, **env):
    """Yields a client, and the fates of each customer's requests. `kill` ends the worker."""
    requests = defaultdict(list)

    def serve(path):
        customer = path.strip("/")
        requests[customer].append(outcome := fate(customer, len(requests[customer])))
        if outcome == "kill":
            worker.kill()
        return "close" if outcome == "kill" else outcome

    async def revive():
        while True:
            await worker.exited(timeout=None)
            with suppress(AssertionError):  # it was killed again as it came up
                await worker.start()

    with Bank(serve) as bank:
        worker = WorkerProcess("tests.crashes.banking_app", world.env | {"BANK": bank.url} | env)
        async with world.connect() as client, worker:
            reviving = asyncio.create_task(revive())
            try:
                yield client, requests
            finally:
                reviving.cancel()


async def begin(client, agent, customer, session, timeout=60):
    details = {"labels": {"customer": customer}, "metadata": {"timeout": timeout}}
    return await client.start(agent, f"Pay {customer}.", session=session, **details)


@both_stores
@both_executions
@pytest.mark.parametrize("kind", ["plain", "keyed"])
async def test_a_worker_dies_after_it_has_paid(world, execution, kind):
    # An idempotent call runs again. The bank's refusal of that says nothing about the first run.
    fates = ["kill", "200"] if kind == "plain" else ["kill", "429", "200"]
    async with banking(world, lambda _, number: fates[number]) as (client, requests):
        reply = await begin(client, f"{kind}-{execution}", "al", world.session)
        [held] = (await reply.wait()).pending
        [doubt] = await client.unsettled()
        result = (await results_of(client, world.session))[doubt.id]

        assert requests["al"] == fates[:-1]
        assert (held.held_by[0].id, doubt.cause) == (doubt.id, "its worker was lost while it ran")
        assert result.metadata == {"outcome_unknown": True}

        await reply.interrupt()
        again = await client.regenerate(world.session)
        assert (await again.wait()).pending[0].held_by[0].id == doubt.id
        await client.settle(world.session, doubt.id, happened=False)
        assert ((await again.result()).text, requests["al"]) == ("paid", fates)


@both_stores
@pytest.mark.parametrize("seed", SEEDS)
async def test_with_nobody_approving_the_bank_never_pays_after_it_may_have(world, seed):
    def fate(customer, number):
        return "kill" if customer == "0" else Random(f"{seed} {customer} {number}").choice(FATES)

    async def pester(customer):
        random, session = Random(f"{seed} {customer}"), f"{world.session}-{customer}"
        agent = random.choice(["team-activities", "team-local"])
        reply = await begin(client, agent, customer, session, timeout=0.5)
        for _ in range(4):
            while waiting := (await reply.wait()).pending:
                held.update(call.id for call in waiting)
                with suppress(InputRefused):
                    await (
                        reply.deny(waiting[0].id) if random.random() < 0.6 else reply.interrupt()
                    )
            await reply.result()
            match random.choice(["regenerate", "regenerate", "fork", "insist"]):
                case "regenerate":
                    reply = await client.regenerate(session)
                case "fork":
                    cut = random.choice(await client.history(session)).id
                    session = (await client.fork(session, before=cut)).id
                    reply = await begin(client, agent, customer, session, timeout=0.5)
                case "insist":
                    reply = await begin(client, agent, customer, session, timeout=0.5)
        await reply.wait()

    held = set()
    async with banking(world, fate, DOWNTIME="0.2") as (client, requests):
        await asyncio.gather(*(pester(str(customer)) for customer in range(6)))

    may_have_paid = {id: [f for f in fates if f not in REFUSALS] for id, fates in requests.items()}
    assert held and any(may_have_paid.values())
    for customer, fates in may_have_paid.items():
        assert len(fates) <= 1 and requests[customer][-1:] == (fates or requests[customer][-1:])
