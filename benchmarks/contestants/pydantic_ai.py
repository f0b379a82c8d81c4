"""pydantic-ai with `TemporalDurability`, streaming through its `event_stream_topic`."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from pydantic_ai import Agent, PartDeltaEvent, PartStartEvent, TextPart, TextPartDelta, UsageLimits
from pydantic_ai.durable_exec.temporal import (
    AgentEventStream,
    PydanticAIPlugin,
    PydanticAIWorkflow,
    TemporalDurability,
)
from pydantic_ai.models.openai import OpenAIChatModel
from temporalio import workflow
from temporalio.client import Client

from benchmarks.contestants import Listener, Seat
from benchmarks.contestants.temporal import worker
from benchmarks.script import INSTRUCTIONS, MODEL, MOST_TURNS, Cue, advance

durability = TemporalDurability(event_stream_topic="events")
agent = Agent(
    OpenAIChatModel(MODEL),
    name="bench",
    instructions=INSTRUCTIONS,
    tools=[advance],
    capabilities=[durability],
)


@workflow.defn
class PydanticReply(PydanticAIWorkflow):
    __pydantic_ai_agents__ = (agent,)

    @workflow.init
    def __init__(self, prompt: str) -> None:
        self.events = AgentEventStream()

    @workflow.run
    async def run(self, prompt: str) -> str:
        async with self.events:
            result = await agent.run(prompt, usage_limits=UsageLimits(request_limit=MOST_TURNS))
        return result.output


@dataclass(frozen=True)
class PydanticAI:
    client: Client
    task_queue: str

    async def reply(self, cue: Cue, hear: Listener) -> str:
        handle = await self.client.start_workflow(
            PydanticReply.run, str(cue), id=cue.id, task_queue=self.task_queue
        )
        async for event in durability.stream_agent_events(self.client, handle, output_type=str):
            match event:
                case PartStartEvent(part=TextPart(content=text)):
                    hear(text)
                case PartDeltaEvent(delta=TextPartDelta(content_delta=text)):
                    hear(text)
        return await handle.result()


@asynccontextmanager
async def enter(seat: Seat, serve: bool) -> AsyncIterator[PydanticAI]:
    client = await Client.connect(seat.temporal, plugins=[PydanticAIPlugin()])
    async with worker(client, seat, serve, workflows=[PydanticReply]):
        yield PydanticAI(client, seat.task_queue)
