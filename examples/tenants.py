"""One support agent for many shops, each with its own model, key, orders and bill.

Try it with: python -m examples.tenants
It reads each shop's key from ACME_OPENAI_KEY and GLOBEX_OPENAI_KEY, or else uses OPENAI_API_KEY.
Set WEBHOOK_URL and WEBHOOK_SECRET to be told when a refund waits.
"""

import asyncio
import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass

from perdure import Agent, ReplyContext, ToolContext, Webhook, local, tool
from perdure.models import EXAMPLE_MODEL, OpenAIResponsesModel

DATABASE = "shops.db"
SAMPLE = """
CREATE TABLE IF NOT EXISTS orders (tenant, id, customer, cents, state, PRIMARY KEY (tenant, id));
REPLACE INTO orders VALUES ('acme', '42', 'alice', 3999, 'paid');
REPLACE INTO orders VALUES ('globex', '42', 'bob', 450, 'paid');
"""
MODEL = EXAMPLE_MODEL.partition(":")[2]
MODELS = {"acme": MODEL, "globex": os.environ.get("GLOBEX_MODEL", MODEL)}


def for_tenant(agent: Agent, ctx: ReplyContext) -> Agent:
    """Runs on the worker, so the key is never stored or sent to Temporal."""
    tenant = ctx.labels["tenant"]
    key = os.environ.get(f"{tenant.upper()}_OPENAI_KEY")
    return agent.replace(
        model=OpenAIResponsesModel(MODELS[tenant], api_key=key),
        system_prompt=f"You handle refunds for {tenant}. Look an order up before you refund it.",
    )


@dataclass(frozen=True)
class Orders:
    """One customer's at one shop. Whatever the model asks for, it reaches no others."""

    db: sqlite3.Connection
    tenant: str
    customer: str | None

    def find(self, id: str) -> sqlite3.Row:
        query = "SELECT cents, state FROM orders WHERE (tenant, customer, id) = (?, ?, ?)"
        row: sqlite3.Row | None = self.db.execute(
            query, (self.tenant, self.customer, id)
        ).fetchone()
        if row is None:
            raise LookupError(f"You have no order {id}.")
        return row

    def refund(self, id: str) -> None:
        change = "UPDATE orders SET state = 'refunded' WHERE (tenant, customer, id) = (?, ?, ?)"
        with self.db:
            self.db.execute(change, (self.tenant, self.customer, id))


@contextmanager
def open_orders(ctx: ReplyContext) -> Iterator[Orders]:
    # A tool that is not async runs on a thread of its own.
    with closing(sqlite3.connect(DATABASE, check_same_thread=False)) as db:
        db.row_factory = sqlite3.Row
        yield Orders(db, ctx.labels["tenant"], ctx.owner)


@tool(read_only=True)
def find_order(ctx: ToolContext[Orders], order: str) -> dict[str, object]:
    """Look up what an order cost, and whether it is paid or refunded."""
    return dict(ctx.deps.find(order))


@tool(answered_by="manager")
def refund(ctx: ToolContext[Orders], order: str) -> str:
    """Pay an order back in full."""
    cents, state = ctx.deps.find(order)
    if state == "refunded":
        raise ValueError(f"Order {order} is refunded already.")
    ctx.deps.refund(order)
    return f"Refunded {cents} cents."


url = os.environ.get("WEBHOOK_URL")
support = Agent(
    "support",
    model=EXAMPLE_MODEL,
    tools=[find_order, refund],
    configure=for_tenant,
    deps=open_orders,
    middleware=[Webhook(url, secret=os.environ["WEBHOOK_SECRET"])] if url else [],
)


async def main() -> None:
    with closing(sqlite3.connect(DATABASE)) as db:
        db.executescript(SAMPLE)

    async with local(support) as client:
        for tenant, customer in [("acme", "alice"), ("globex", "bob")]:
            labels = {"tenant": tenant}
            reply = await client.start(support, "Refund order 42.", owner=customer, labels=labels)
            while (await reply.wait()).pending:
                # This is the inbox of that shop's manager.
                for call in await client.pending(labels=labels, answered_by=["manager"]):
                    print(f"{tenant}'s manager approves {call.name} for {call.owner}")
                    waiting = await client.reply(call.session)
                    await waiting.confirm(call.id, by=f"manager@{tenant}")
            print(f"{customer}: {(await reply.result()).text}")

        for row in await client.usage(by="labels.tenant"):
            cost = "no known price" if row.cost is None else f"${row.cost:.4f}"
            print(f"{row.labels['tenant']}: {row.calls} model calls, {cost}")


if __name__ == "__main__":
    asyncio.run(main())
