"""A step that kills every worker that runs it."""

import asyncio
from contextlib import suppress

import pytest

from tests.chaos.ledger import FOLDER, Ledger
from tests.support.common import events_of, results_of, until
from tests.support.processes import WorkerProcess

WHY = "was given up, since 5 workers in a row were lost"


@pytest.fixture
def ledger(tmp_path):
    return Ledger(tmp_path)


@pytest.fixture
async def client(world, ledger):
    """With a worker that is started again whenever it dies."""

    async def supervise():
        for _ in range(12):
            await worker.exited()
            with suppress(AssertionError):  # it may die before it is seen to be up
                await worker.start()

    env = world.env | {FOLDER: str(ledger.folder)}
    async with WorkerProcess("tests.crashes.deadly_app", env) as worker, world.connect() as client:
        supervisor = asyncio.create_task(supervise())
        yield client
        supervisor.cancel()


async def test_a_deadly_tool_fails_and_a_step_that_shared_its_workers_finishes(client, ledger):
    bystander = await client.start("bystander", "go")
    await until(lambda: ledger.find("bystander"))

    deadly = await client.start("tool", "go")

    assert (await deadly.result()).text == (await bystander.result()).text == "Done."
    [failed] = (await results_of(client, deadly.session)).values()
    [unharmed] = (await results_of(client, bystander.session)).values()
    assert (failed.state, unharmed.text) == ("error", "unharmed")
    assert f"The call {WHY}" in failed.text
    assert len(ledger.find("death")) == 5


@pytest.mark.parametrize(
    ("agent", "what"),
    [("hook", "on_reply_start"), ("prompt", "The model call"), ("adapter", "The model call")],
)
async def test_other_deadly_code_fails_its_reply(client, ledger, agent, what):
    *_, end = await events_of(await client.start(agent, "go"))

    assert end.finished_reason == "error"
    assert f"{what} {WHY}" in end.error
    assert len(ledger.find("death")) == 5


async def test_an_interrupt_ends_a_reply_whose_hook_is_deadly(client, ledger):
    reply = await client.start("hook", "go")
    await until(lambda: ledger.find("death"))

    await reply.interrupt()

    assert (await reply.result()).finished_reason == "interrupted"
    assert len(ledger.find("death")) < 5
