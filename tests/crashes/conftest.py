import pytest

from tests.crashes.rig import open_rig


@pytest.fixture
def execution():
    """Unless the test is parametrised with `both_executions`."""
    return "activities"


@pytest.fixture
async def rig(tmp_path, perdure_server, store_url, execution):
    async with open_rig(tmp_path, perdure_server, store_url, execution) as rig:
        yield rig
