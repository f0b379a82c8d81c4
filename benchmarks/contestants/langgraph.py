"""LangGraph's standard agent, with each checkpoint written to SQLite before the next step."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.graph.state import CompiledStateGraph

from benchmarks.contestants import Listener, Seat
from benchmarks.script import INSTRUCTIONS, MODEL, MOST_TURNS, Cue, advance


@dataclass(frozen=True)
class LangGraph:
    graph: CompiledStateGraph

    async def reply(self, cue: Cue, hear: Listener) -> str:
        result = ""
        async for mode, data in self.graph.astream(
            {"messages": [{"role": "user", "content": str(cue)}]},
            {"configurable": {"thread_id": cue.id}, "recursion_limit": 2 * MOST_TURNS},
            stream_mode=["messages", "updates"],
            durability="sync",
        ):
            match mode, data:
                case "messages", (chunk, {"langgraph_node": "model"}):
                    hear(chunk.text)
                case "updates", {"model": {"messages": [*_, message]}}:
                    result = message.text
        return str(result)


@asynccontextmanager
async def enter(seat: Seat, serve: bool) -> AsyncIterator[LangGraph]:
    model = ChatOpenAI(model=MODEL, use_responses_api=False)
    async with AsyncSqliteSaver.from_conn_string(str(seat.database)) as saver:
        yield LangGraph(
            create_agent(model, [advance], system_prompt=INSTRUCTIONS, checkpointer=saver)
        )
