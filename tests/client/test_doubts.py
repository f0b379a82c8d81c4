"""A call that may have taken effect waits for a person, as do the calls that could repeat it."""

import asyncio
import json
from contextlib import asynccontextmanager

import pytest

from perdure import (
    ConfigurationError,
    Draft,
    InputRefused,
    Later,
    Middleware,
    OutcomeUnknown,
    PermissionRule,
    RateLimit,
    ToolChunk,
    ToolError,
    tool,
)
from perdure.testing import call
from tests.support.common import (
    agent,
    both_executions,
    both_stores,
    events_of,
    first,
    parked_status,
    recorder,
    results_of,
    until,
)


def payer(*fates, **options):
    """`pay`, whose runs end in those ways, and then succeed. Each is noted in `.runs`."""
    left = list(fates)

    @tool(**{"permission": "allow"} | options)
    async def pay(invoice: str = "7", memo: str = "") -> str:
        pay.runs.append(invoice + memo)
        fate = left.pop(0) if left else "paid"
        if isinstance(fate, BaseException):
            raise fate
        return await asyncio.sleep(60) if fate == "hangs" else fate

    pay.runs = []
    return pay


def obey(request):
    """Makes the calls that the user's last message lists, one to a turn."""
    asked = next(m for m in reversed(request.messages) if m.role == "user")
    since = request.messages[request.messages.index(asked) + 1 :]
    made = sum(block.type == "tool_call" for message in since for block in message.content)
    invoices = asked.text.split()[made:]
    return call("pay", invoice=invoices[0]) if invoices else "Done."


async def say(client, session, text):
    reply = await client.start("helper", text, session=session)
    return reply, (await reply.wait()).pending


RETRY = call("pay"), call("pay", memo="!"), "Done."


@both_stores
@both_executions
@pytest.mark.parametrize("fate", ["hangs", TimeoutError("the bank is silent")], ids=str)
async def test_the_retry_of_a_payment_that_timed_out_asks_a_person(world, execution, fate):
    pay = payer(fate, timeout=0.2 if fate == "hangs" else None, answered_by="manager")
    async with world.serve(agent(*RETRY, tools=[pay], execution=execution)) as client:
        reply = await client.start("helper", "Pay.", session=world.session, owner="al")
        [held] = (await reply.wait()).pending
        [doubt] = await client.unsettled(owner="al", answered_by=["manager"])

        assert pay.runs == ["7"]
        assert (held.id, held.is_held, held.answered_by) == ("call_2", True, "manager")
        assert [(one.id, one.status) for one in held.held_by] == [("call_1", "in_doubt")]
        assert (doubt.id, doubt.reply_id, doubt.is_waiting) == ("call_1", reply.id, False)
        assert "timed out" in doubt.cause or "silent" in doubt.cause
        assert await client.count_unsettled(answered_by=["approver"]) == 0
        assert (await parked_status(client, world.session))["pending"][0]["is_held"]

        settled = await client.settle(world.session, "call_1", happened=False, by="mo")

        assert (await reply.result()).text == "Done."
        assert (pay.runs, await client.unsettled()) == (["7", "7!"], [])
        assert (settled.in_doubt, settled.happened, settled.decisions[0].by) == (False, False, "mo")
        draft = Draft()
        for event in await events_of(reply):
            draft.add(event)
        assert draft.message.content[1].metadata == {"outcome_unknown": True}


@both_stores
async def test_if_it_did_happen_the_retry_does_not_run_and_the_model_is_told(world):
    pay, session = payer(OutcomeUnknown()), world.session
    helper = agent(obey, tools=[pay])
    async with world.serve(helper) as client:
        reply, _ = await say(client, session, "7 8")
        await client.settle(session, "call_1", happened=True, output="Receipt 99", by="mo")
        await reply.result()

        assert pay.runs == ["7"]
        assert "did take effect" in [*(await results_of(client, session)).values()][1].text
        assert "(ran, with the result: Receipt 99)" in helper.model.requests[-1].system_prompt
        assert "call_1" in [one.id for one in await client.answered()]

        reply, [repeat] = await say(client, session, "8 7 7")
        assert (pay.runs, repeat.held_by[0].status) == (["7", "8"], "happened")
        await reply.confirm(repeat.id)
        await reply.result()
        assert pay.runs == ["7", "8", "7", "7"]


@pytest.mark.parametrize("happened", [None, False, True])
@pytest.mark.parametrize("route", ["client", "signal"])
async def test_approving_the_held_call_settles_the_doubt_too(world, route, happened):
    pay = payer(OutcomeUnknown())
    async with world.serve(agent(obey, tools=[pay])) as client:
        reply, [held] = await say(client, world.session, "7 8 9")
        answer = {"call_id": held.id, "confirmed": True, "by": "mo", "happened": happened}
        if route == "client":
            await reply.confirm(held.id, by="mo", happened=happened)
        else:
            await client.temporal.get_workflow_handle(world.session).signal("confirm", answer)
        await reply.result()

        earlier = (await client.calls(world.session))[0]
        assert (pay.runs, await client.unsettled()) == (["7", "8", "9"], [])
        assert (earlier.happened, earlier.decisions[0].by) == (happened, "mo")


async def test_a_denial_settles_only_if_it_says_what_happened(world):
    pay = payer(OutcomeUnknown())
    async with world.serve(agent(obey, tools=[pay])) as client:
        reply, [second] = await say(client, world.session, "7 7b 7c")
        await reply.deny(second.id)
        [third] = (await reply.wait()).pending
        assert third.is_held and len(await client.unsettled()) == 1

        await reply.deny(third.id, happened=True)
        await reply.result()
        assert (pay.runs, await client.unsettled()) == (["7"], [])


async def test_a_card_settles_no_doubt_that_asks_for_another_role(world):
    pay = payer(OutcomeUnknown(), answered_by="manager")
    async with world.serve(agent(obey, tools=[pay])) as client:
        reply, [held] = await say(client, world.session, "7 8")
        await reply.confirm(held.id, roles=["clerk"], happened=False)
        await reply.result()
        assert len(await client.unsettled()) == 1


async def test_a_tool_that_asks_anyway_says_that_the_first_may_have_paid(world):
    pay = payer(TimeoutError(), permission="ask")
    async with world.serve(agent(*RETRY, tools=[pay])) as client:
        reply, [plain] = await say(client, world.session, "Pay.")
        await reply.confirm(plain.id, remember=True)
        [held] = (await reply.wait()).pending

    assert (plain.held_by, plain.reason) == ([], "No rule allows this call without approval.")
    assert held.reason.startswith("An earlier call of pay may already have taken effect")


@pytest.mark.parametrize("mode", ["bypass", "accept_edits", "dont_ask"])
async def test_no_mode_or_allow_rule_lifts_a_hold(world, mode):
    pay, rules = payer(OutcomeUnknown()), [PermissionRule(tool_name="*", behavior="allow")]
    async with world.serve(agent(*RETRY, tools=[pay], mode=mode, rules=rules)) as client:
        _, waiting = await say(client, world.session, "Pay.")
        states = [result.state for result in (await results_of(client, world.session)).values()]

    assert pay.runs == ["7"]
    assert (len(waiting), states[1:]) == ((0, ["denied"]) if mode == "dont_ask" else (1, []))


@pytest.mark.parametrize(
    ("fate", "options"),
    [
        (ValueError("no such invoice"), {}),
        (ToolError("The account is closed."), {}),
        (ConnectionRefusedError(), {"on_unknown": "ask"}),
        (ToolChunk("Declined.", state="error"), {}),
        (TimeoutError(), {"read_only": True, "on_unknown": "ask"}),
        ("hangs", {"read_only": True, "idempotent": False, "timeout": 0.1}),
        (TimeoutError(), {"idempotent": True, "retries": 1}),
    ],
    ids=repr,
)
async def test_what_never_asks_anyone(world, fate, options):
    pay = payer(fate, **options)
    async with world.serve(agent(*RETRY, tools=[pay])) as client:
        _, waiting = await say(client, world.session, "Pay.")
        assert (waiting, await client.unsettled(), pay.runs[-1]) == ([], [], "7!")
        assert not any(call.outcome_unknown for call in await client.calls(world.session))


@pytest.mark.parametrize("subject", ["invoice", ["invoice"], lambda input: input["invoice"]])
async def test_a_call_about_something_else_is_not_held(world, subject):
    pay, mail = payer(OutcomeUnknown(), subject=subject), recorder("mail", permission="allow")
    turns = call("pay", invoice="a7"), call("pay", invoice="b8"), call("mail")
    helper = agent(*turns, call("pay", invoice=" A7", memo="!"), tools=[pay, mail])
    async with world.serve(helper) as client:
        _, [held] = await say(client, world.session, "Pay.")
    assert (pay.runs, mail.runs, held.id) == (["a7", "b8"], [""], "call_4")


def test_a_subject_must_name_parameters():
    with pytest.raises(ConfigurationError, match="subject names 'invoce', which is no parameter"):
        agent(tools=[payer(subject="invoce")])
    with pytest.raises(ConfigurationError, match="subject is 5"):
        payer(subject=5)


@asynccontextmanager
async def failing_commit(ctx):
    yield
    raise OSError("commit failed")


class Swallows(Middleware):
    async def on_acting(self, ctx, request, next):
        try:
            async for chunk in next(request):
                yield chunk
        except TimeoutError:
            yield ToolChunk("Try again.")


class FailsAfter(Middleware):
    async def on_acting(self, ctx, request, next):
        async for chunk in next(request):
            yield chunk
        raise ValueError("the audit log is full")


@pytest.mark.parametrize(
    ("fates", "options", "settings"),
    [
        ([TimeoutError(), ValueError("no")], {"idempotent": True, "retries": 1}, {}),
        ([TimeoutError(), ToolError("no")], {"idempotent": True, "retries": 1}, {}),
        (["hangs"], {"idempotent": True, "timeout": 0.1}, {}),
        ([Later(1)], {}, {}),
        ([], {}, {"deps": failing_commit}),
        ([TimeoutError()], {}, {"middleware": [Swallows()]}),
        ([], {}, {"middleware": [FailsAfter()]}),
        ([], {"external": True, "external_timeout": 0.1}, {}),
    ],
)
async def test_what_else_is_in_doubt(world, fates, options, settings):
    async with world.serve(agent(obey, tools=[payer(*fates, **options)], **settings)) as client:
        await events_of(await client.start("helper", "7", session=world.session))
        [result] = (await results_of(client, world.session)).values()
        _, [held] = await say(client, world.session, "8")

    assert result.metadata == {"outcome_unknown": True} and "may or may not" in result.text
    assert [one.status for one in held.held_by] == ["in_doubt"]


@both_stores
@both_executions
@pytest.mark.parametrize("how", ["interrupt", "signal", "terminate", "external"])
async def test_a_call_that_is_stopped_is_in_doubt(world, execution, how):
    pay = payer("hangs", external=how == "external")
    async with world.serve(agent(obey, tools=[pay], execution=execution)) as client:
        reply = await client.start("helper", "7", session=world.session)
        await (reply.wait() if how == "external" else until(lambda: pay.runs))
        run = client.temporal.get_workflow_handle(world.session)
        stop = {"signal": lambda: run.signal("interrupt"), "terminate": run.terminate}
        await stop.get(how, reply.interrupt)()
        end = await first(reply, "TOOL_RESULT_END")
        await reply.result()

        assert (end.state, end.outcome_unknown) == ("interrupted", True)
        assert [doubt.id for doubt in await client.unsettled()] == ["call_1"]
        assert (await say(client, world.session, "8"))[1][0].is_held


async def test_a_call_that_is_stopped_before_it_runs_is_not(world):
    async with world.serve(agent(obey, tools=[payer(permission="ask")])) as client:
        reply, _ = await say(client, world.session, "7")
        await reply.interrupt()
        await reply.result()
        assert await client.unsettled() == []


@both_stores
async def test_a_doubt_holds_in_sub_agents_and_forks_and_is_settled_once_for_all(world):
    pay, session = payer(OutcomeUnknown()), world.session
    clerk = agent(obey, name="clerk", tools=[pay])

    def delegate(request):
        last = request.messages[-1]
        return "Done." if last.role == "assistant" else call("clerk", task=last.text)

    async with world.serve(agent(delegate, tools=[clerk.as_tool()])) as client:
        await say(client, session, " ")
        early = await client.fork(session)
        await say(client, session, "7")
        middle = await client.fork(session)
        late = await client.fork(middle.id)
        await client.delete(middle.id)
        held = [await say(client, id, "8") for id in (session, early.id, late.id)]
        await say(client, f"{session}-other", "9")

        [doubt] = await client.unsettled()
        assert (doubt.session, doubt.agent, pay.runs) == (session, "clerk", ["7", "9"])
        assert [waiting.held_by[0].ref for _, [waiting] in held] == [(session, doubt.id)] * 3

        await client.settle(session, doubt.id, happened=False)
        for reply, _ in held:
            await reply.result()
        assert pay.runs == ["7", "9", "8", "8", "8"]


@both_stores
async def test_erasing_a_session_lifts_no_hold_and_a_stranger_with_its_id_makes_none(world):
    pay, session = payer(OutcomeUnknown(), OutcomeUnknown()), world.session
    async with world.serve(agent(obey, tools=[pay])) as client:
        await say(client, session, " ")
        fork = await client.fork(session)
        await say(client, session, "secret-7")
        await client.delete(session)
        await say(client, session, "stranger")

        reply, [held] = await say(client, fork.id, "8 9")
        assert [(one.status, one.input) for one in held.held_by] == [("may_have_happened", "")]
        await reply.confirm(held.id)
        await reply.result()
        assert pay.runs == ["secret-7", "stranger", "8", "9"]


@both_stores
async def test_an_approval_from_before_the_doubt_does_not_cover_it(world):
    pay = payer(OutcomeUnknown(), permission="ask", concurrency_safe=True)
    helper = agent([call("pay"), call("pay", memo="!")], "Done.", tools=[pay])
    async with world.serve(helper) as client:
        reply, _ = await say(client, world.session, "Pay.")
        await reply.confirm("call_1")
        await until(client.unsettled)
        await reply.confirm("call_2")
        [again] = (await reply.wait()).pending
        assert (again.id, again.is_held, pay.runs) == ("call_2", True, ["7"])

        await client.settle(world.session, "call_1", happened=False)
        await reply.result()
        assert pay.runs == ["7", "7!"]


async def test_a_doubt_that_arises_while_a_call_waits_for_its_turn_holds_it(world):
    pay = payer(OutcomeUnknown(), concurrency_safe=True)
    entered = []

    async def deps(ctx):
        entered.append(ctx)
        if len(entered) == 1:  # it has been judged, and has yet to commit its claim
            await until(client.unsettled)

    helper = agent([call("pay"), call("pay")], tools=[pay], deps=deps)
    async with world.serve(helper) as client:
        _, [held] = await say(client, world.session, "Pay.")
    assert (held.is_held, pay.runs, len(entered)) == (True, ["7"], 2)


@both_stores
@pytest.mark.parametrize("answer", ["happened", "did not", "deny", "rerun"])
async def test_a_call_that_waits_over_its_own_outcome_is_unsettled_too(world, answer):
    pay, session = payer(TimeoutError("key=1"), on_unknown="ask"), world.session
    async with world.serve(agent(*RETRY, tools=[pay])) as client:
        reply, [waiting] = await say(client, session, "Pay.")
        assert "key=1" in waiting.cause and "key=1" not in waiting.reason
        assert [doubt.is_waiting for doubt in await client.unsettled()] == [True]
        assert await client.count_unsettled(is_waiting=False) == 0

        if answer in ("deny", "rerun"):
            await (reply.deny("call_1") if answer == "deny" else reply.confirm("call_1", rerun=1))
        else:
            await client.settle(session, "call_1", happened=answer == "happened")
        held = (await reply.wait()).pending
        state = (await results_of(client, session))["call_1"].state

        assert (state, len(held), len(await client.unsettled())) == {
            "happened": ("success", 0, 0),
            "did not": ("error", 0, 0),
            "deny": ("denied", 1, 1),
            "rerun": ("success", 0, 0),
        }[answer]


@both_stores
async def test_settling_needs_no_worker_and_only_the_first_word_counts(world):
    pay, session = payer("paid", OutcomeUnknown()), world.session
    async with world.serve(agent(call("pay"), *RETRY, tools=[pay])) as client:
        await say(client, session, "Pay.")

    async with world.connect() as client:

        async def refusal(id, **said):
            try:
                await client.settle(session, id, **{"happened": False} | said)
            except InputRefused as error:
                return error.code

        bad = [refusal("call_1"), refusal("nope"), refusal("\0"), refusal("call_2", happened="no")]
        codes = ["not_in_doubt", "no_such_call", "no_such_call", "invalid_input"]
        assert [await one for one in bad] == codes
        race = await asyncio.gather(refusal("call_2", by="al"), refusal("call_2", by="bo"))
        assert set(race) == {None, "already_answered"}

    async with world.serve(agent(call("pay"), *RETRY, tools=[pay])) as client:
        assert (await (await client.reply(session)).result()).text == "Done."
    assert pay.runs == ["7", "7", "7!"]


@both_stores
async def test_after_regenerate_each_dropped_payment_needs_an_approval_of_its_own(world):
    pay, session, memos = payer(), world.session, ["", "!", "!!"]

    def paying(invoice):
        return lambda request: call("pay", invoice=invoice, memo=memos[0])

    helper = agent(paying("1111"), paying("2222"), paying("3333"), "Done.", tools=[pay])
    async with world.serve(helper) as client:
        memos[0] = ""
        await say(client, session, "Pay.")
        going = await client.would_drop(session)
        assert [json.loads(one.input)["invoice"] for one in going] == ["1111", "2222", "3333"]

        memos[0] = "!"
        reply = await client.regenerate(session)
        for left in (3, 2, 1):
            [held] = (await reply.wait()).pending
            nearest = json.loads(held.held_by[0].input)["invoice"]
            assert (len(held.held_by), nearest) == (left, json.loads(held.input)["invoice"])
            assert len(pay.runs) == 6 - left
            await reply.confirm(held.id)
        await reply.result()
        assert [one.id for one in (await client.snapshot(session)).dropped] == [e.id for e in going]


async def test_the_very_input_of_a_dropped_call_is_always_held(world):
    pay, session = payer(), world.session
    turns = [call("pay"), "Done.", call("pay", memo="!"), call("pay", invoice="8")]
    turns += [call("pay", invoice="7", memo="")]
    async with world.serve(agent(lambda request: turns.pop(0), tools=[pay])) as client:
        await say(client, session, "Pay.")
        reply = await client.regenerate(session)
        await reply.confirm((await reply.wait()).pending[0].id)
        [held] = (await reply.wait()).pending
    assert (pay.runs, held.held_by[0].is_dropped) == (["7", "7!", "8"], True)


async def test_a_dropped_doubt_costs_one_answer(world):
    pay, session = payer(OutcomeUnknown()), world.session
    async with world.serve(agent(obey, tools=[pay])) as client:
        await say(client, session, "7")
        reply = await client.regenerate(session)
        [held] = (await reply.wait()).pending
        assert [(one.status, one.is_dropped) for one in held.held_by] == [("in_doubt", True)]

        await client.settle(session, "call_1", happened=False)
        await reply.result()
        assert (pay.runs, (await client.snapshot(session)).dropped) == (["7", "7"], [])


@both_executions
async def test_middleware_that_postpones_a_call_before_it_runs_leaves_no_doubt(world, execution):
    class NotYet(Middleware):
        async def on_acting(self, ctx, request, next):
            if delays:
                raise Later(delays.pop())
            async for chunk in next(request):
                yield chunk

    pay, delays = payer(), [0.01, 0.01]
    helper = agent(obey, tools=[pay], middleware=[NotYet()], execution=execution)
    async with world.serve(helper) as client:
        await (await client.start("helper", "7", session=world.session)).result()
        assert pay.runs == ["7"]

        delays.append(3600)
        reply, _ = await say(client, world.session, "8")
        await reply.interrupt()
        await reply.result()
        last = [*(await results_of(client, world.session)).values()][-1]
        assert (last.text, await client.unsettled()) == (
            "The call was interrupted before it ran.",
            [],
        )


async def test_the_cause_of_an_error_is_marked_private_and_a_tool_error_is_not(world):
    fates = ToolError("No such order."), ValueError("at postgresql://app:hunter22@db/x")
    async with world.serve(agent(*RETRY, tools=[payer(*fates)])) as client:
        reply, _ = await say(client, world.session, "Pay.")
        meant, raised = (await results_of(client, world.session)).values()
        deltas = [e for e in await events_of(reply) if e.type == "TOOL_RESULT_TEXT_DELTA"]

    assert (meant.text, meant.private, raised.private) == ("No such order.", None, True)
    assert "ValueError" in raised.text and "hunter22" not in raised.text
    assert [delta.private for delta in deltas] == [None, True]


async def test_a_rate_limited_call_is_judged_again_after_its_wait(world):
    answers = ["allow", "deny", "deny"]
    pay = payer(rate_limit=RateLimit(concurrent=1))

    async def check_permissions(input, context):
        return type(pay.permission)(answers.pop(0))

    pay.check_permissions = check_permissions
    async with world.serve(agent(obey, tools=[pay])) as client:
        await say(client, world.session, "7")
        assert ((await results_of(client, world.session))["call_1"].state, pay.runs) == (
            "denied",
            [],
        )
