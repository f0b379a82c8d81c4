"""Running one recorded reply again, or only judging its calls again."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Protocol, cast

from perdure.activities.activity_wrapper import report_model_failure
from perdure.activities.model.compress import compress
from perdure.activities.model.reason import reason
from perdure.activities.open_and_close import open_reply
from perdure.activities.tool.act import attempt_at
from perdure.agent import Agent
from perdure.contracts.internal import CompressRequest, OpenRequest, ReasonRequest
from perdure.contracts.public import Parent, Start
from perdure.core.calls import CallRecord
from perdure.core.costs import Cost
from perdure.core.errors import ModelError, PerdureError
from perdure.core.loop import ActOnCalls, Compress, Park, Reason, next_action
from perdure.core.records.replay_records import ReplayResult
from perdure.core.records.reply_context import ReplyContext
from perdure.core.records.results import Ending, FinishedReason, Result
from perdure.core.replays.cases import Case, RecordedCall, RecordedReply
from perdure.core.replays.comparison import Comparison
from perdure.core.state import CallOutline, LoopState
from perdure.core.text import clip
from perdure.observability.log import log
from perdure.observability.redaction import describe, redact, traceback_of
from perdure.replaying import recorded_calls
from perdure.replaying.recorded_calls import Departed, Judge, failed
from perdure.replaying.stage import Cast, Stage, as_activities_of, staged
from perdure.runtime.cancellation_guards import uninterrupted
from perdure.runtime.step import Step
from perdure.store.documents import Ancestor, ReplyDetails, ReplyProgress
from perdure.store.replies import lifecycle, staging, tool_calls, usage
from perdure.store.schema import encode
from perdure.store.transaction import StoredReply, Transaction
from perdure.store.workers.attempts import StepId
from perdure.tools.base import StepKind, Tool


class _NoStore:
    """Stands for the transaction of a reply that is only read, and that is in no store."""


_NO_STORE = _NoStore()


class Stopped(Exception):
    """The whole replay has stopped, so this reply gets no verdict."""


class Purse(Protocol):
    async def check(self) -> None:
        """Raise `Stopped` unless another request may be made."""

    async def spend(self, more: Cost, lacks_price: bool) -> None: ...


async def run_again(
    given: Cast, case: Case, recorded: RecordedReply, purse: Purse | None = None
) -> ReplayResult:
    comparison = Comparison(case.session, recorded, agent := given.stand_in(recorded.agent))
    if names := recorded.provider_tools:
        why = f"It used the provider's own {', '.join(names)}, which a replay does not run."
        return comparison.stopped(why)
    async with staged(given) as stage:
        run = _Run(stage, given, case, comparison, purse)

        async def work() -> ReplayResult:
            await stage.store.write(staging.set_scene, case, recorded)
            start = Start(agent=agent, reply_id=recorded.id, metadata=recorded.metadata)
            return comparison.ended(await run.reply(case.session, start))

        result = await _guarded(comparison, work)
    return result.but(replayed=result.replayed and result.replayed.but(**run.spent._asdict()))


async def judge_again(
    given: Cast, replies: Sequence[tuple[Case, RecordedReply]]
) -> list[ReplayResult]:
    """No model is called. Each recorded call is judged as if it were proposed today."""
    if given.has_fixed_tools:  # nothing will read the stage's store, so all can share one
        async with staged(given) as stage:
            return [await _judge(stage, given, case, recorded) for case, recorded in replies]
    results = []
    for case, recorded in replies:
        async with staged(given) as stage:
            calls = [*recorded.calls, *recorded.unjudged]
            await stage.store.write(staging.set_scene, case, recorded)
            await stage.store.write(staging.open_lineages, case, recorded, calls)
            results.append(await _judge(stage, given, case, recorded))
    return results


async def _judge(stage: Stage, given: Cast, case: Case, recorded: RecordedReply) -> ReplayResult:
    comparison = Comparison(case.session, recorded, given.stand_in(recorded.agent))

    async def work() -> ReplayResult:
        await asyncio.sleep(0)  # nothing else here need ever wait
        await _judge_calls(stage, given, case, comparison, [*recorded.calls, *recorded.unjudged])
        return comparison.ended(None)

    return await _guarded(comparison, work)


async def _judge_calls(
    stage: Stage, given: Cast, case: Case, comparison: Comparison, calls: Sequence[RecordedCall]
) -> set[str]:
    """Returns the agents of those calls whose versions have changed since."""
    details = ReplyDetails(comparison.recorded.metadata, case.owner, case.labels, None)
    known: dict[object, tuple[list[Agent], ReplyContext, dict[str, Tool]]] = {}
    changed = set()
    for old in calls:
        if (key := tuple(old.lineage)) not in known:
            reply = _as_stored(given, case.session, old)
            agents = await stage.agents_for(reply, details)
            ctx = stage.context(reply, details, lambda events: None)
            known[key] = agents, ctx, await stage.tools(agents[-1], ctx, has_offloads=True)
        agents, ctx, tools = known[key]
        if old.version not in (None, agents[-1].version):
            changed.add(ctx.agent)
        tool = tools.get(old.name)
        if tool is None and agents[-1]._hidden:
            tool = await stage.tool_named(agents[-1], ctx, old.name)
        if not old.was_valid:
            if tool and tool._step_kind is not StepKind.OUTPUT:
                judge = Judge(agents, ctx, tool, given.limits)
                new = await judge.rule_on(old.input, old.remembered)
                if new.decision in ("allow", "ask"):
                    comparison.departs(new)
        elif tool:
            judge = Judge(agents, ctx, tool, given.limits)
            await judge.compare(comparison, await judge.rule_on(old.input, old.remembered), old)
        else:
            why = f"Agent {ctx.agent!r} has no such tool"
            comparison.repeats(failed(ctx.agent, old.name, old.input, why), old)
    return changed


def _as_stored(given: Cast, session: str, call: RecordedCall) -> StoredReply:
    """The reply that made a call, as far as finding its agents needs it."""
    *ancestors, own = (
        Ancestor(reply_id=id, session=id, agent=agent)
        if depth
        else Ancestor(reply_id=id, session=session, agent=given.stand_in(agent))
        for depth, (id, agent) in enumerate(call.lineage)
    )
    progress = encode(ReplyProgress(ancestors=ancestors).model_dump(exclude_defaults=True))
    row = (own.reply_id, own.session, own.agent, "", 0, None, 0, progress)
    return StoredReply(cast(Transaction, _NO_STORE), row)


async def _guarded(
    comparison: Comparison, work: Callable[[], Awaitable[ReplayResult]]
) -> ReplayResult:
    try:
        return await work()
    except Departed as departure:
        return comparison.stopped(departure.reason, has_failed=departure.has_failed)
    except Stopped:
        raise
    except Exception as error:
        if not isinstance(error, PerdureError):
            log().error("a replayed reply failed", traceback=traceback_of(error))
        why = redact(str(error)) if isinstance(error, PerdureError) else describe(error)
        return comparison.stopped(f"It failed: {clip(why, 1000)}", has_failed=True)


class _Run:
    """What the workflow does for a real reply: ask the core for the next action, and perform it."""

    def __init__(
        self, stage: Stage, given: Cast, case: Case, comparison: Comparison, purse: Purse | None
    ) -> None:
        self.spent = Cost()
        self._stage, self._comparison = stage, comparison
        self._given, self._case, self._purse = given, case, purse
        self._root = comparison.recorded
        self._steering = list(self._root.steering)

    async def reply(self, session: str, start: Start) -> Result | None:
        """None if it has got as far as a record that was cut short."""
        return await as_activities_of(session, partial(self._reply, start))

    async def _reply(self, start: Start) -> Result | None:
        opened = await open_reply(self._stage, OpenRequest(start=start.compact(), run_id=""))
        state = opened.first_state()
        while True:
            state = await self._steer(state) if start.parent is None else state
            match next_action(state):
                case Ending(reason=FinishedReason.ERROR, error=error):
                    raise Departed(f"It failed: {error}", has_failed=True)
                case Ending() as ending:
                    return await self._stage.store.write(
                        lifecycle.close_reply, state.reply_id, ending
                    )
                case Reason() | Compress() if not start.parent and state.turns == self._root.cut_at:
                    return None
                case Reason() | Compress() as action:
                    state = await self._call_model(state, action)
                case ActOnCalls(batch):
                    for call in await self._in_recorded_order(state.reply_id, batch):
                        state = state.after_calls([await self._act(state.reply_id, call.id)])
                case Park():
                    raise Departed("It stopped at a read that asked to be tried later.")

    async def _steer(self, state: LoopState) -> LoopState:
        """A message comes before the turn that read it, or as soon as the reply would complete."""
        action = next_action(state)
        would_complete = isinstance(action, Ending) and action.reason == FinishedReason.COMPLETED
        if not self._steering or not (would_complete or isinstance(action, Reason)):
            return state
        until = max(state.turns, self._steering[0][0] if would_complete else 0)
        if not (due := [message for turn, message in self._steering if turn <= until]):
            return state
        del self._steering[: len(due)]
        received = await self._stage.store.write(staging.steer, state.reply_id, due)
        return state.after_messages(received)

    async def _call_model(self, state: LoopState, action: Reason | Compress) -> LoopState:
        await asyncio.sleep(state.step.delay)
        if self._purse:
            await self._purse.check()
        is_whole = False
        try:
            if isinstance(action, Reason):
                state = state.after_reasoning(await reason(self._stage, ReasonRequest.of(state)))
            else:
                request = CompressRequest.of(state, cause=state.step.compressing)
                state = state.after_compression(await compress(self._stage, request))
            is_whole = True
        except ModelError as error:
            return state.after_failure(report_model_failure(error))
        finally:
            await uninterrupted(self._count_cost(is_whole))
        return state

    async def _count_cost(self, is_whole: bool) -> None:
        """A request that broke off has no price either, but that says nothing of its model."""
        id, before = self._root.id, self.spent
        costs = await self._stage.store.read(lambda tx: usage.costs(tx.connection, [id]))
        self.spent = now = costs.get(id, before)
        cost = None if now.cost is None else now.cost - (before.cost or 0)
        more = Cost(cost, now.unpriced_calls - before.unpriced_calls)
        if self._purse and now != before:
            await self._purse.spend(more, is_whole and more.unpriced_calls > 0)

    async def _in_recorded_order(
        self, reply_id: str, batch: Sequence[CallOutline]
    ) -> list[CallOutline]:
        """Calls that ran together gave the model their results in the order that they finished."""
        ready = [call for call in batch if call.can_advance]
        if len(ready) == 1:
            return ready
        whole = await self._stage.store.read(lambda tx: tx.reply(reply_id).calls())
        places = {one.id: self._comparison.place_of(one.name, one.input) for one in whole}
        return sorted(ready, key=lambda call: places[call.id])

    async def _act(self, reply_id: str, call_id: str) -> CallOutline:
        stage, shown = self._stage, self._comparison.calls

        async def advance() -> CallRecord:
            inputs = await stage.store.read(tool_calls.call_inputs, reply_id, call_id, 0)
            attempt = await attempt_at(stage, inputs)
            return await recorded_calls.advance(attempt, self._comparison, self._given.live_reads)

        step, place = Step(id=StepId.of_call(reply_id, call_id), what="The call"), len(shown)
        call = await stage.steps.run(step, advance)
        if (child := call.child) and call.can_advance:
            parent = Parent(reply_id=reply_id, call_id=call_id)
            start = Start(agent=child.agent, reply_id=child.id, parcel=child.id, parent=parent)
            await self.reply(child.id, start)
            call = await stage.steps.run(step, advance)
        if len(shown) == place and call.result == "error":  # it never got to its permissions
            agent = await stage.store.read(lambda tx: tx.reply(reply_id).agent)
            shown.append(failed(agent, call.name, call.input, call.output))
        elif len(shown) > place and (call.child or shown[place].state is None):
            shown[place] = shown[place].but(state=call.result, output=call.output)
        if self._comparison.passed_over:
            await self._judge_passed_over()
        return call.outline()

    async def _judge_passed_over(self) -> None:
        stage, comparison = self._stage, self._comparison
        calls, comparison.passed_over = comparison.passed_over, []
        await stage.store.write(staging.open_lineages, self._case, self._root, calls)
        if changed := await _judge_calls(stage, self._given, self._case, comparison, calls):
            comparison.unjudged = (
                f"The sub-agent {min(changed)} has changed, and was not run again: as recorded, "
                "it did not finish, ran in the background or had its task edited."
            )
