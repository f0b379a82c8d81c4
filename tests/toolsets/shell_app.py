"""The agent whose worker test_doubts.py kills."""

import os

from perdure import workspace_tools
from perdure.testing import call
from tests.support.common import agent

HANG = call("shell", command="echo ran >> ledger; sleep 600")
coder = agent(
    HANG,
    call("shell", command="echo other >> ledger"),
    HANG,
    name="coder",
    tools=workspace_tools(),
    working_directories=[os.environ["FOLDER"]],
    mode="bypass",
)
