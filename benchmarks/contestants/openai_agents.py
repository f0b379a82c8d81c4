"""The OpenAI Agents SDK with Temporal's plugin, streaming through a workflow stream."""

from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass
from datetime import timedelta

from agents import Agent, OpenAIProvider, Runner
from openai import AsyncOpenAI
from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.contrib.workflow_streams import WorkflowStream, WorkflowStreamClient
from temporalio.openai_agents import ModelActivityParameters, OpenAIAgentsPlugin
from temporalio.openai_agents.workflow import activity_as_tool

from benchmarks.contestants import Listener, Seat
from benchmarks.contestants.temporal import worker
from benchmarks.script import INSTRUCTIONS, MODEL, MOST_TURNS, Cue, advance

_EVENTS, _END = "events", "end"

# A plain function tool would run inside the workflow, where it may have no effects.
advance_activity = activity.defn(advance)
agent = Agent(
    name="bench",
    model=MODEL,
    instructions=INSTRUCTIONS,
    tools=[activity_as_tool(advance_activity, start_to_close_timeout=timedelta(minutes=1))],
)


@workflow.defn
class OpenAIReply:
    @workflow.init
    def __init__(self, prompt: str) -> None:
        self.stream = WorkflowStream()
        self.is_drained = False

    @workflow.run
    async def run(self, prompt: str) -> str:
        # In parts, because at these versions a plain string is misread in the model's activity.
        message = {"role": "user", "content": [{"type": "input_text", "text": prompt}]}
        result = Runner.run_streamed(agent, [message], max_turns=MOST_TURNS)
        async for _ in result.stream_events():
            pass
        self.stream.topic(_END).publish(None)
        # Waiting for the subscriber is faster than leaving it to query a closed run.
        await workflow.wait_condition(lambda: self.is_drained)
        return result.final_output

    @workflow.signal
    def drained(self) -> None:
        self.is_drained = True


@dataclass(frozen=True)
class OpenAIAgents:
    client: Client
    task_queue: str

    async def reply(self, cue: Cue, hear: Listener) -> str:
        handle = await self.client.start_workflow(
            OpenAIReply.run, str(cue), id=cue.id, task_queue=self.task_queue
        )
        async with aclosing(WorkflowStreamClient.create(self.client, cue.id).subscribe()) as items:
            async for item in items:
                if item.topic == _END:
                    break
                if item.data["type"] == "response.output_text.delta":
                    hear(item.data["delta"])
        await handle.signal(OpenAIReply.drained)
        return await handle.result()


@asynccontextmanager
async def enter(seat: Seat, serve: bool) -> AsyncIterator[OpenAIAgents]:
    # The plugin's own default, but for Chat Completions, which the others use too.
    provider = OpenAIProvider(openai_client=AsyncOpenAI(max_retries=0), use_responses=False)
    plugin = OpenAIAgentsPlugin(ModelActivityParameters(streaming_topic=_EVENTS), provider)
    client = await Client.connect(seat.temporal, plugins=[plugin])
    async with worker(client, seat, serve, workflows=[OpenAIReply], activities=[advance_activity]):
        yield OpenAIAgents(client, seat.task_queue)
