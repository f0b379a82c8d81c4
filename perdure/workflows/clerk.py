"""What goes on beside the loop: delivering signals, keeping deadlines, informing relatives."""

import asyncio
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from temporalio import workflow
from temporalio.exceptions import FailureError

from perdure.workflows import steps
from perdure.workflows.mailbox import Mailbox
from perdure.workflows.progress import Progress

with workflow.unsafe.imports_passed_through():
    from perdure.contracts import Activity, DeliverRequest, Letter, News, RefreshRequest, Signal
    from perdure.core.messages import CallState
    from perdure.core.state import Call


class Clerk:
    def __init__(self, progress: Progress, mailbox: Mailbox) -> None:
        self.deliveries = 0
        self._progress = progress
        self._mailbox = mailbox
        self._held: set[str] = set()
        self._reported = progress.report
        self._is_busy = False

    @contextmanager
    def on_duty(self) -> Iterator[None]:
        self._task = asyncio.create_task(self._work_for_ever())
        try:
            yield
        finally:
            self._task.cancel()

    async def _work_for_ever(self) -> None:
        progress = self._progress
        while True:
            deadline = progress.deadline
            with suppress(TimeoutError):
                await workflow.wait_condition(
                    lambda: self._has_chores() or progress.deadline != deadline,  # noqa: B023
                    timeout=deadline and max(deadline - workflow.time(), 0.001),
                    timeout_summary="deadline for an answer",
                )
            self._is_busy = True
            try:
                await self._do_chores()
            except FailureError as error:
                cause = steps.cause_of(error)
                progress.update(progress.state.after_error(cause.message, cause.type))
            self._is_busy = False

    async def catch_up(self) -> None:
        """Wait until the state reflects every signal that can be delivered."""
        if self._is_busy or self._has_chores():
            await workflow.wait_condition(
                lambda: self._task.done() or not (self._is_busy or self._has_chores())
            )
        if self._task.done():
            self._task.result()

    @contextmanager
    def holding(self, call: Call) -> Iterator[None]:
        """Hold answers for a call that may be about to ask, until its activity returns."""
        if call.state == CallState.PENDING:
            self._held.add(call.id)
        try:
            yield
        finally:
            self._held.discard(call.id)

    def _has_chores(self) -> bool:
        mailbox = self._mailbox
        return mailbox.is_stale or mailbox.next(self._held) is not None or self._owes_report()

    def _owes_report(self) -> bool:
        return self._progress.report not in (None, self._reported)

    async def _do_chores(self) -> None:
        # Letters first: one that came in time must not lose to the deadline.
        while letter := self._mailbox.next(self._held):
            self._mailbox.remove(letter)
            self.deliveries += 1
            await self._deliver(letter)
        await self._refresh()
        if (report := self._progress.report) and self._reported and self._owes_report():
            changes, self._reported = report.since(self._reported), report
            if parent := workflow.info().parent:
                await _signal(parent.workflow_id, Signal.REPORT, changes.compact())

    async def _deliver(self, letter: Letter) -> None:
        progress = self._progress
        maybe_late = any(c.deadline and c.deadline < letter.received_at for c in progress.waiting)
        request = DeliverRequest(
            reply_id=progress.state.reply_id, letter=letter.but(maybe_late=maybe_late)
        )
        summary = f"signal {letter.signal.value}"
        news = News.model_validate(await steps.bookkeeping(Activity.DELIVER, request, summary))
        state = progress.state.after_calls(news.calls).after_messages(news.received)
        progress.update(state.but(interrupted=state.interrupted or news.interrupt))
        if news.refusal:
            progress.refuse(news.refusal)
            # The sender may have gone by this workflow's status, so check that it is the store's.
            self._mailbox.is_stale |= bool(progress.waiting)
        await _wake(news.wake)

    async def _refresh(self) -> None:
        progress = self._progress
        is_stale, self._mailbox.is_stale = self._mailbox.is_stale, False
        is_woken, self._mailbox.is_woken = self._mailbox.is_woken, False
        # Not only those that wait: a sub-agent's call can be answered before it hears that it asks.
        unfinished = [call for call in progress.state.calls if not call.result]
        overdue = [c.id for c in unfinished if c.deadline and c.deadline <= workflow.time()]
        if progress.is_over or not (overdue or is_stale):
            return
        request = RefreshRequest(
            reply_id=progress.state.reply_id,
            versions={call.id: call.version for call in unfinished},
            overdue=overdue,
            after_reset=is_woken and not progress.opened.parent_call,
        )
        summary = "deadline passed" if overdue else "catch up with the store"
        news = News.model_validate(await steps.bookkeeping(Activity.REFRESH, request, summary))
        progress.update(progress.state.after_calls(news.calls))
        await _wake(news.wake)


async def _wake(sub_agents: Iterable[str]) -> None:
    for sub_agent in sub_agents:
        await _signal(sub_agent, Signal.WAKE)


async def _signal(workflow_id: str, signal: Signal, *arguments: Any) -> None:
    with suppress(FailureError):  # it has closed, and the store knows all that matters
        await workflow.get_external_workflow_handle(workflow_id).signal(
            signal.value, args=arguments
        )
