"""Plays a scenario's steps through a client, and compares what happened with `expect`."""

import asyncio
from contextlib import suppress

from perdure import InputRefused, NotFound, ReplyCancelled, ReplyFailed
from tests.conformance.cast import text_in
from tests.conformance.normalise import fold_events, group_runs, view
from tests.support.common import until

STEP_FIELDS = {
    "user",
    "repeat",
    "confirm",
    "external",
    "interrupt",
    "interrupt_when",
    "cancel_when",
}


class Run:
    def __init__(self, client, cast, session):
        self.client, self.cast, self.session = client, cast, session
        self.reply = self.follower = None
        self.events, self.reply_ids = [], []

    async def step(self, step):
        """Send one input, wait until the reply parks or ends, and return what was observed."""
        assert step.keys() <= STEP_FIELDS, f"unknown step {step}"
        events_before, runs_before = len(self.events), len(self.cast.runs)
        seen = dict.fromkeys(("final_text", "usage"), None) | {"cancelled": False, "error": ""}
        try:
            seen["outcome"] = await self.send(step) or await self.settle(step, seen)
        except InputRefused:
            seen["outcome"] = "refused"
        await self.catch_up()
        open_calls = await self.open_calls()
        return seen | {
            "events": fold_events(self.events[events_before:]),
            "runs": group_runs(self.cast.runs[runs_before:]),
            "open": {call.id: call.state for call in open_calls},
            "suggested_rules": {
                call.id: [
                    f"{rule.behavior} {rule.tool_name} {rule.rule_content or '*'}"
                    for rule in call.suggested_rules
                ]
                for call in open_calls
                if call.state == "asking"
            },
        }

    async def send(self, step):
        """Returns an outcome if there is nothing to wait for."""
        if "user" in step:
            self.reply = await self.client.start(
                "scenario", text_in(step, "user"), session=self.session
            )
            assert self.reply.id not in self.reply_ids
            self.reply_ids.append(self.reply.id)
            self.follower = asyncio.create_task(self.follow(self.reply))
        elif "interrupt" in step:
            was_open = self.follower and not self.follower.done()
            await self.client.interrupt(self.session)
            return None if was_open else "idle"
        else:
            answers = [await self.confirmation(item) for item in step.get("confirm", [])]
            answers += [
                {"call_id": item["id"], "state": item["state"], "output": text_in(item)}
                for item in step.get("external", [])
            ]
            try:
                await (self.reply or await self.client.reply(self.session)).answer(answers)
            except NotFound:
                return "refused"
        return None

    async def confirmation(self, item):
        answer = {"call_id": item["id"], "confirmed": item["confirmed"], "input": item.get("input")}
        if (rules := item.get("rules")) == "suggested":
            calls = await self.open_calls()
            rules = [r for call in calls if call.id == item["id"] for r in call.suggested_rules]
        return answer | {"rules": rules}

    async def settle(self, step, seen):
        if when := step.get("interrupt_when") or step.get("cancel_when"):
            await until(lambda: self.has_reached(when))
            await (self.reply.cancel() if "cancel_when" in step else self.reply.interrupt())
        if await self.reply.wait() == "parked":
            return "parked"
        try:
            result = await self.reply.result()
        except (ReplyFailed, ReplyCancelled) as error:
            result, seen["cancelled"] = error.result, isinstance(error, ReplyCancelled)
        await self.follower
        assert result.reply_id == self.reply.id
        seen["final_text"], seen["error"] = result.text, result.error or ""
        seen["usage"] = [result.usage.input_tokens, result.usage.output_tokens]
        return result.finished_reason

    def has_reached(self, when):
        ended = {e["tool_call_id"] for e in self.events if e["type"] == "TOOL_RESULT_END"}
        return self.cast.hanging >= when.get("hanging", 0) and ended >= set(when.get("ended", []))

    async def follow(self, reply):
        offset = 0
        async for event in reply.events():
            offset += 1
            assert (event.reply_id, event.offset) == (reply.id, offset)
            self.events.append(event.model_dump(mode="json"))

    async def catch_up(self):
        """Wait until the follower has every event so far."""
        if self.follower:
            offset = (await self.reply.status()).offset
            await until(lambda: self.follower.done() or self.last_seen() >= (True, offset))
            if self.follower.done():
                self.follower.result()

    def last_seen(self):
        last = self.events[-1] if self.events else {"reply_id": None, "offset": 0}
        return last["reply_id"] == self.reply.id, last["offset"]

    async def open_calls(self):
        blocks = [b for message in await self.client.history(self.session) for b in message.content]
        answered = {block.id for block in blocks if block.type == "tool_result"}
        return [b for b in blocks if b.type == "tool_call" and b.id not in answered]

    async def finish(self):
        """What was observed after the last step."""
        cast, context = self.cast, await self.client.context(self.session)
        if self.follower:
            self.follower.cancel()
            with suppress(asyncio.CancelledError):
                await self.follower
        blocks = [block for message in context.messages for block in message.content]
        results = {block.id: block for block in blocks if block.type == "tool_result"}
        return {
            "calls": {
                block.id: self.call(block, results.get(block.id))
                for block in blocks
                if block.type == "tool_call"
            },
            "model_calls": len(cast.requests),
            "model_requests": [
                {"model": request.model.name, "sees": shown(request.messages)}
                for request in cast.requests
            ],
            "context": shown(context.messages),
            "summary_requests": [shown(r.messages[:-1]) for r in cast.summary_requests],
            "summary": context.summary or "",
            "offloads": [
                {"context": shown(item["context"])} if "context" in item else item
                for item in cast.offloads
            ],
            "trace": cast.trace,
            "system_prompt": cast.requests[-1].system_prompt if cast.requests else None,
        }

    def call(self, block, result):
        text = result.text if result else ""
        deltas = [e for e in self.events if e["type"] == "TOOL_RESULT_TEXT_DELTA"]
        return {
            "state": block.state,
            "result": result and result.state,
            "text": text,
            "": text,  # what `contains` looks in
            "chars": len(text),
            "kept_chars": len(text.partition("\n[TRUNCATED")[0]),
            "streamed_chars": sum(len(e["delta"]) for e in deltas if e["tool_call_id"] == block.id),
        }


def shown(messages):
    return view([message.model_dump(mode="json") for message in messages])


def compare(expected, seen, where):
    """Check every field of `expected`. One that was not observed is an error, not a pass."""
    for field, wanted in expected.items():
        subject = field.removesuffix("contains").removesuffix("_")
        assert subject in seen, f"{where}: the runner does not know the field {field!r}"
        actual = seen[subject]
        if field.endswith("contains"):
            assert isinstance(actual, str), f"{where}: the runner does not know {field!r}"
            for part in wanted:
                assert part in actual, f"{where}: {field}"
        elif field == "calls":
            assert actual.keys() == wanted.keys(), f"{where}: calls"
            for id, call in wanted.items():
                compare(call, actual[id], f"call {id}")
        else:
            assert actual == wanted, f"{where}: {field}"


async def play(scenario, client, cast, session):
    run, expect = Run(client, cast, session), dict(scenario["expect"])
    steps = expect.pop("steps", [{}] * len(scenario["steps"]))
    for number, (step, expected) in enumerate(zip(scenario["steps"], steps, strict=True), 1):
        compare(expected, await run.step(step), f"step {number}")
    compare(expect, await run.finish(), "at the end")
