"""A rotation and an erasure are killed again and again, in the middle of a transaction."""

import os
import subprocess

import pytest

from perdure.client.key_keeper import key_status
from perdure.plumbing.keys import create_key
from tests.erasure import life
from tests.keys.conftest import use_keys  # noqa: F401
from tests.support import marked
from tests.support.common import both_stores, until
from tests.support.forking import start_python
from tests.support.processes import ROOT

pytestmark = [both_stores, pytest.mark.timeout(240)]


async def kills_until_done(world, *command, meanwhile=None):
    """Each run gets three times as far as the last."""
    for kills in range(8):
        arguments = ["-m", "tests.crashes.dying_command", str(3**kills), *command]
        process = start_python(
            arguments, cwd=ROOT, env=os.environ | world.env, stdin=subprocess.DEVNULL
        )
        if meanwhile:
            await meanwhile(kills)
        await until(lambda p=process: p.poll() is not None, timeout=120)
        if process.poll() == 0:
            return kills
        assert process.poll() == -9
    raise AssertionError("The command never finished.")


async def test_a_rotation_that_is_killed_finishes_when_it_is_run_again(world, use_keys, tmp_path):  # noqa: F811
    mark = marked.new_mark()
    async with world.serve(life.clerk(tmp_path)) as client:
        for verb in ("pay", "note", "plan", "ask"):
            await (
                await client.start("clerk", f"{verb} {mark}", session=world.session, owner="al")
            ).result()
        before = await client.history(world.session)

    async def pay(number):
        invoice = f"{world.session}-{number}"
        await (await client.start("clerk", f"pay {invoice}", owner=invoice)).result()
        assert life.paid.count(invoice) == 1

    use_keys(create_key())
    async with world.serve(life.clerk(tmp_path)) as client:
        assert await kills_until_done(world, "keys", "rotate", meanwhile=pay) >= 3
        assert await client.history(world.session) == before
    async with world.connect() as client:
        assert not key_status(client).has_clear_text
    assert marked.holders(mark, marked.store_contents(world.store)) == []


async def test_an_erasure_that_is_killed_finishes_when_it_is_run_again(world, tmp_path):
    name = f"alice-{marked.new_mark()}".lower()
    async with world.serve(life.clerk(tmp_path)) as client:
        for verb in ("pay", "note", "ask", "send"):
            await (await client.start("clerk", f"{verb} {name}", owner=name)).wait()
    assert await kills_until_done(world, "erase", "--owner", name, "--yes") >= 3
    async with world.connect() as client:
        assert await life.tables_with(client, name) == set()
        assert await life.runs_with(client, name) == set()
