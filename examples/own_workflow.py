"""Agents in your own Temporal worker, and a reply as a child of your own workflow.

With a server up (`perdure dev`), try it with: python -m examples.own_workflow
"""

import asyncio
import uuid

from temporalio import workflow
from temporalio.worker import Worker

with workflow.unsafe.imports_passed_through():
    from examples.support import support
    from perdure import Client, PerdurePlugin


@workflow.defn
class HandleTicket:
    @workflow.run
    async def run(self, complaint: str) -> str:
        session = f"{workflow.info().workflow_id}-support"
        start = {"agent": "support", "input": complaint}
        result = await workflow.execute_child_workflow("Reply", start, id=session)
        return f"Closed: {result['text']}"


async def main() -> None:
    # Client.connect(your_temporal_client) keeps your TLS, codec and interceptors.
    async with await Client.connect() as client:
        temporal, queue = client.temporal, client.task_queue
        plugin = PerdurePlugin(client, [support])
        async with Worker(temporal, task_queue=queue, workflows=[HandleTicket], plugins=[plugin]):
            print(
                await temporal.execute_workflow(
                    HandleTicket.run,
                    "Refund order 41",
                    id=f"ticket-{uuid.uuid4()}",
                    task_queue=queue,
                )
            )


if __name__ == "__main__":
    asyncio.run(main())
