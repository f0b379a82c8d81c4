import asyncio

from perdure import Agent, local, tool


@tool  # asks a person first, and runs at most once
async def refund(order: str) -> str:
    """Pay an order back."""
    return f"Refunded order {order}."


support = Agent("support", model="openai-responses:gpt-6.1-terra", tools=[refund])


async def main() -> None:
    async with local(support) as client:  # Temporal server, store and worker
        reply = await client.start("support", "Can you refund the order '42'?")
        while pending := (await reply.wait()).pending:  # a pause survives any restart
            await reply.confirm(pending[0].id)
        print((await reply.result()).text)


if __name__ == "__main__":
    asyncio.run(main())
