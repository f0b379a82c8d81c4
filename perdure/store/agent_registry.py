"""The agents that workers have registered."""

from collections.abc import Mapping

from sqlalchemy import bindparam, select, update

from perdure.core.session_records import AgentInfo
from perdure.store.prepared_statements import Prepared
from perdure.store.schema import agents
from perdure.store.transaction import Transaction

_IS_AGENT = (agents.c.task_queue == bindparam("queue")) & (agents.c.name == bindparam("agent"))
_EXECUTION = Prepared(select(agents.c.execution).where(_IS_AGENT))


def register(tx: Transaction, task_queue: str, executions: Mapping[str, str]) -> None:
    for name, execution in sorted(executions.items()):
        if not tx.insert_if_new(agents, task_queue=task_queue, name=name, execution=execution):
            row = {"queue": task_queue, "agent": name, "execution": execution}
            tx.execute(update(agents).where(_IS_AGENT), row)


def is_local(tx: Transaction, task_queue: str, agent: str) -> bool:
    return bool(_EXECUTION.value(tx.connection, queue=task_queue, agent=agent) == "local")


def registered(tx: Transaction, task_queue: str) -> list[AgentInfo]:
    these = select(agents.c.name, agents.c.execution).where(agents.c.task_queue == task_queue)
    return [AgentInfo(name=name, execution=how) for name, how in sorted(tx.execute(these))]
