"""The agents that workers have registered."""

from collections.abc import Iterable

from sqlalchemy import bindparam, select, update

from perdure.core.records.session_records import AgentInfo
from perdure.store.engine.prepared_statements import Prepared
from perdure.store.schema import agents
from perdure.store.transaction import Transaction

_IS_AGENT = (agents.c.task_queue == bindparam("queue")) & (agents.c.name == bindparam("agent"))
_EXECUTION = Prepared(select(agents.c.execution).where(_IS_AGENT))


def register(tx: Transaction, task_queue: str, served: Iterable[AgentInfo]) -> None:
    for agent in sorted(served, key=lambda agent: agent.name):
        row = {name: getattr(agent, name) for name in ("execution", "is_sub_agent", "retention")}
        if not tx.insert_if_new(agents, task_queue=task_queue, name=agent.name, **row):
            keys = {"queue": task_queue, "agent": agent.name}
            tx.execute(update(agents).where(_IS_AGENT), keys | row)


def task_queues(tx: Transaction) -> set[str]:
    return set(tx.execute(select(agents.c.task_queue)).scalars())


def is_local(tx: Transaction, task_queue: str, agent: str) -> bool:
    return bool(_EXECUTION.value(tx.connection, queue=task_queue, agent=agent) == "local")


def registered(tx: Transaction, task_queue: str) -> list[AgentInfo]:
    these = select(agents).where(agents.c.task_queue == task_queue).order_by(agents.c.name)
    return [AgentInfo.model_validate(row._asdict()) for row in tx.execute(these)]


def retentions(tx: Transaction, agent: str) -> dict[str, float | None]:
    """Return the retention that each task queue has registered for an agent."""
    these = select(*agents.c["task_queue", "retention"]).where(agents.c.name == agent)
    return {row.task_queue: row.retention for row in tx.execute(these)}
