"""Random sessions move between providers, and each request must meet that provider's rules."""

import random

import pytest

from perdure import DataBlock, Msg, TextBlock
from perdure.core.context.context_window import find_cut
from perdure.core.context.learned_model_profile import Adaptation
from perdure.core.turns.model_turn import Turn
from perdure.models import ModelError, ToolSchema
from perdure.models.adaptations import adapt
from perdure.models.refusal_recovery import Circumstances, RefusalRecovery
from tests.models.servers import APIS, Answer, Call
from tests.models.support import assistant, png, request_for, result
from tests.models.test_schemas import SCHEMAS

MODELS = [*((api, "fake") for api in APIS), ("openai", "gemini-3-pro"), ("anthropic", "other")]
TEXTS = ["Hello.", "", " \n", "a\0b", "\ud800", "<think>", "x" * 500]
INPUTS = [{"a": 1}, "", '{"a": "cu', "[1]", '{"a": 1,}', {"\0": "\ud800"}]
IDS = [None, None, "", "call_1", "functions.add:0", "y" * 43]


class Session:
    """A transcript that grows as the runtime's would."""

    def __init__(self, seed, server, models):
        self.random, self.server, self.models = random.Random(seed), server, models
        self.messages, self.adaptations = [], {}
        self.model, self.tools = self.random.choice(models), self.some_tools()

    def some_tools(self):
        chosen = self.random.sample(sorted(SCHEMAS), self.random.randrange(4))
        return [ToolSchema(f"t{n}", "", SCHEMAS[name][0]) for n, name in enumerate(chosen)]

    def some_content(self):
        makers = [
            lambda: TextBlock(text=self.random.choice(TEXTS)),
            lambda: png(100, 100),
            lambda: png(1280, 9000),
            lambda: DataBlock.from_url(f"{self.server.url}/a.pdf", "application/pdf"),
            lambda: DataBlock.from_bytes(b"%PDF-1.7", "image/png"),
            lambda: DataBlock.from_bytes(b"\xff\xfea\0", "text/plain"),
            lambda: DataBlock.from_bytes(b"II*", "image/tiff"),
        ]
        weights = [12, 2, 1, 1, 1, 1, 1]
        return [make() for make in self.random.choices(makers, weights, k=self.random.randrange(4))]

    def some_answer(self):
        pick = self.random.choice
        calls = [
            Call(pick(["t0", "t1", "a.b c"]), pick(INPUTS), pick(IDS))
            for _ in range(pick([0, 0, 1, 1, 3]))
        ]
        thinking = pick([None, None, "", "Hm, hm."])
        return Answer(
            pick(["", " ", "Some words."]), calls, thinking, pick([None] * 5 + ["length"])
        )

    async def step(self):
        happens = lambda chance: self.random.random() < chance  # noqa: E731
        if not self.messages or happens(0.5):
            self.messages.append(Msg(content=self.some_content()))
        if happens(0.3):
            self.model = self.random.choice(self.models)
        if happens(0.1):
            self.tools = self.some_tools()
        if happens(0.1):
            self.compress()
        chunks = await self.ask()
        turn = Turn()
        for chunk in chunks[: self.random.randrange(len(chunks))] if happens(0.2) else chunks:
            turn.add(chunk)  # an interrupt keeps the chunks so far
        blocks = turn.blocks()
        results = [
            result(b.id, self.some_content(), self.random.choice(["success", "interrupted"]))
            for b in blocks
            if b.type == "tool_call"
        ]
        self.random.shuffle(results)
        self.messages.append(assistant(*blocks, *results))

    def compress(self):
        placed = [(message, block) for message in self.messages for block in message.content]
        cut = find_cut([block for _, block in placed], 0, self.random.randrange(5000), len)
        kept = {}
        for message, block in placed[cut:]:
            kept.setdefault(message.id, message.but(content=[])).content.append(block)
        self.messages = [Msg(content="The summary."), *kept.values()]

    async def ask(self):
        """Only an image's size may be refused, since no adapter can know that rule."""
        request = request_for(self.model, *self.messages, tools=self.tools)
        recovery = RefusalRecovery(request, self.adaptations.get(self.model, Adaptation()))
        self.server.add(self.some_answer())
        while True:
            try:
                chunks = [chunk async for chunk in self.model.generate(recovery.request)]
            except ModelError as error:
                assert "image dimensions" in str(error)
                assert recovery.after(error, Circumstances())
                self.server.rejections.clear()
            else:
                self.adaptations[self.model] = recovery.adaptation
                return chunks

    async def check_other_adaptations(self):
        """Whatever a refusal may lead to must meet the rules too."""
        ends = [m.content[-1].id for m in self.messages if m.role == "assistant" and m.content]
        through = self.random.choice(ends or [None])
        for change in [
            {"no_reasoning": True, "schemas": "simple"},
            {"no_reasoning_through": through, "schemas": "described"},
            {"no_reasoning_through": through, "no_calls_through": through},
        ]:
            request = request_for(self.model, *self.messages, tools=self.tools)
            adapted = adapt(request, Adaptation(attachment_kinds=["image"], **change))
            self.server.add("Ok")
            assert [chunk async for chunk in self.model.generate(adapted)]


@pytest.mark.parametrize("first_seed", range(0, 60, 15))
async def test_every_request_of_a_random_session_is_taken(server, make, first_seed):
    models = [make(api, name) for api, name in MODELS]
    for seed in range(first_seed, first_seed + 15):
        session = Session(seed, server, models)
        for _ in range(12):
            await session.step()
        await session.check_other_adaptations()
    assert len(server.requests) >= 15 * 15
