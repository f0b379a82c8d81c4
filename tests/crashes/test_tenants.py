"""SIGKILL inside `configure`, `on_waiting`, `deps` and a rewind."""

import asyncio
import os
import subprocess

from tests.support.common import both_stores, results_of, until
from tests.support.forking import start_python
from tests.support.processes import ROOT, WorkerProcess
from tests.support.webhook_receiver import Receiver

POINTS = ("configure", "on_waiting", "deps")


async def rewind_and_die(world, before):
    arguments = ["-m", "tests.crashes.dying_rewind", world.session, before]
    process = start_python(
        arguments, cwd=ROOT, env=os.environ | world.env, stdin=subprocess.DEVNULL
    )
    await until(lambda: process.poll() is not None)
    assert process.poll() == -9


@both_stores
async def test_a_kill_at_each_point_loses_nothing_and_repeats_no_effect(world, tmp_path):
    def reached(point):
        return (tmp_path / "reached").read_text().split().count(point)

    async def revive():
        assert await worker.exited() == -9
        await worker.start()

    for point in POINTS:
        (tmp_path / point).touch()
    with Receiver() as receiver:
        receiver.listen()
        env = world.env | {"FOLDER": str(tmp_path), "WEBHOOK": receiver.url}
        async with (
            WorkerProcess("tests.crashes.tenant_app", env) as worker,
            world.connect() as client,
        ):
            starting = asyncio.create_task(client.start("helper", "go", session=world.session))
            await revive()
            await revive()
            await until(lambda: reached("on_waiting") == 2)
            await (reply := await starting).confirm("call_1")
            await revive()

            assert (await reply.result()).text == "Done."
            assert (await results_of(client, world.session))["call_1"].text == "paid"
            assert (reached("deps"), reached("pay")) == (2, 1)
            await until(
                lambda: {one["type"] for one in receiver.taken} == {"call.waiting", "reply.ended"}
            )

            history = await client.history(world.session)
            await rewind_and_die(world, reply.id)
            assert (await client.history(world.session), len(await client.sessions())) == (
                history,
                1,
            )

            (tmp_path / "configure").touch()
            regenerating = asyncio.create_task(client.regenerate(world.session))
            await revive()
            [waiting] = (await (await regenerating).wait()).pending
            assert ([one.is_dropped for one in waiting.held_by], reached("pay")) == ([True], 1)
