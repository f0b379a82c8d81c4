import pytest

from tests.cli.app import clerk
from tests.cli.program import Program


@pytest.fixture
def perdure(world, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # the app's tools keep their files in the current folder
    with Program(tmp_path, world.env) as program:
        yield program


@pytest.fixture
async def client(world, perdure):
    """With a worker for the app, in the test's own process."""
    async with world.serve(clerk) as client:
        yield client


@pytest.fixture
def park(client, world):
    async def park(text, session=world.session):
        reply = await client.start("clerk", text, session=session)
        assert await reply.wait() == "parked"
        return reply

    return park
