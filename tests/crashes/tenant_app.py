"""The agents of test_tenants.py. A file named after a point kills the first worker to reach it."""

import os
import signal
from pathlib import Path

from perdure import Middleware, Usage, Webhook, tool
from perdure.testing import call
from tests.support.common import agent
from tests.support.webhook_receiver import SECRET

FOLDER = Path(os.environ["FOLDER"])


def reach(point):
    with (FOLDER / "reached").open("a") as reached:
        print(point, file=reached)
    if (trap := FOLDER / point).exists():
        trap.unlink()
        os.kill(os.getpid(), signal.SIGKILL)


@tool(on_unknown="ask")
def pay() -> str:
    reach("pay")
    return "paid"


class Listener(Middleware):
    async def on_waiting(self, ctx, call):
        reach("on_waiting")


def configure(base, ctx):
    reach("configure")
    webhook = Webhook(os.environ["WEBHOOK"], secret=SECRET)
    return base.replace(tools=[pay], middleware=[Listener(), webhook])


helper = agent(
    [call("pay"), Usage(input_tokens=1)],
    ["Done.", Usage(input_tokens=1)],
    configure=configure,
    deps=lambda ctx: reach("deps"),
)
