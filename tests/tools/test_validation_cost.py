"""No input makes a check run for long, or keeps the event loop waiting."""

import asyncio
import json
import re
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Literal

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jsonschema import Draft202012Validator
from pydantic import BaseModel, Field

from perdure import InputRefused, LimitExceeded, Limits, Tool
from perdure.core.think_tags import ThinkTags
from perdure.models import TextChunk
from perdure.models.http.errors import Rejection
from perdure.tools.inputs import read_input
from perdure.tools.validation import patterns, regex_dialects
from perdure.tools.validation.json_schema import JsonSchema
from perdure.tools.validation.time_limit import run_check
from perdure.tools.workspace.globs import expand
from tests.support.capped import run_capped
from tests.support.common import until
from tests.tools.calling import taking

WORDS = r"^([A-Za-z0-9]+ ?)*$"
LOOKING_AHEAD = r"^(?=.)([A-Za-z0-9]+ ?)*$"
NEARLY = "a" * 58 + "!"


@dataclass(frozen=True)
class Point:
    x: int
    y: int


class ByRe(BaseModel, regex_engine="python-re"):
    text: str = Field(pattern=WORDS)


class Sum(BaseModel):
    inner: "Annotated[Sum | Product, Field(discriminator='op')] | None"
    op: Literal["+"]


class Product(Sum):
    op: Literal["*"]


class Left(BaseModel):
    inner: "Left | Right | None"


class Right(Left):
    pass


Sum.model_rebuild()
Left.model_rebuild()


def with_schema(schema, **rest):
    return Tool("take", "", {"type": "object", "properties": {"x": schema}, **rest})


def nested(depth, innermost, **fields):
    return innermost if depth == 0 else {"inner": nested(depth - 1, innermost, **fields), **fields}


async def check(made, value, seconds=20):
    limits, text = Limits(validation_seconds=seconds), json.dumps({"x": value})
    return await run_check(partial(read_input, made, text, limits), limits, size=len(text))


async def judge_what_once_took_too_long():
    for made, value in [
        (taking(Annotated[str, Field(pattern=WORDS)]), NEARLY),
        (taking(Annotated[str, Field(pattern=re.compile(WORDS))]), NEARLY),
        (taking(ByRe), {"text": NEARLY}),
        (with_schema({"pattern": WORDS}), NEARLY),
        (with_schema({"pattern": WORDS}), NEARLY * 10_000),
        (
            with_schema({"patternProperties": {WORDS: {}}, "additionalProperties": False}),
            {NEARLY: 1},
        ),
    ]:
        with pytest.raises(InputRefused, match=r"(does not|should) match"):
            await check(made, value)
    points = [{"x": n, "y": 0} for n in range(10_000)]
    await check(taking(set[Point]), points)
    with pytest.raises(InputRefused, match="non-unique"):
        await check(with_schema({"uniqueItems": True}), [*points, {"y": 0, "x": 9_999.0}])
    await check(taking(Product), nested(40, None, op="*"))
    with pytest.raises(InputRefused, match="5 is not of type"):
        await check(taking(Product), nested(20, 5, op="*"))


def test_what_can_be_judged_in_linear_time_is():
    run_capped(judge_what_once_took_too_long)


async def refuse_what_takes_too_long():
    twice = {"anyOf": [{"properties": {"inner": {"$ref": "#/$defs/n"}}, "type": "object"}] * 2}
    slow = [
        (taking(Annotated[str, Field(pattern=LOOKING_AHEAD)]), NEARLY),
        (with_schema({"pattern": r"^(\p{L}+ ?)*$"}), NEARLY),
        (with_schema({"$ref": "#/$defs/n"}, **{"$defs": {"n": twice}}), nested(60, 5)),
        (taking(Left), nested(60, None)),
        (with_schema({"items": {}, "unevaluatedItems": False}), [1] * 200_000),
    ]
    checks = asyncio.gather(*(check(*case, seconds=1) for case in slow), return_exceptions=True)
    turns_of_the_loop = 0
    while not checks.done():
        await asyncio.sleep(0.01)
        turns_of_the_loop += 1
    for error in checks.result():
        assert isinstance(error, LimitExceeded) and "validation_seconds=1" in str(error), error
    assert turns_of_the_loop > 10
    assert not psutil.Process().children()


def test_the_rest_is_refused_by_name_while_the_loop_goes_on():
    run_capped(refuse_what_takes_too_long)


def read_long_text_with_our_own_patterns():
    assert len(str(Rejection({"message": "eyJ-" * 1_000_000}, 400))) < 1000
    assert expand(text := "{" + "," * 1_000_000) == [text]
    tags = ThinkTags()
    assert not [piece for _ in range(100_000) for piece in tags.feed(TextChunk("\n" * 100))]
    assert [len(piece.text) for piece in tags.flush()] == [10_000_000]


def test_our_own_patterns_take_linear_time():
    run_capped(read_long_text_with_our_own_patterns)


async def test_a_cancelled_check_ends_its_process():
    patterns._close_idle()
    before = set(psutil.Process().children())
    task = asyncio.create_task(check(with_schema({"pattern": LOOKING_AHEAD}), NEARLY, seconds=100))
    [process] = await until(lambda: set(psutil.Process().children()) - before)
    task.cancel()
    await until(lambda: not process.is_running(), timeout=20)


async def test_the_matching_process_is_kept_and_is_replaced_if_it_dies():
    patterns._close_idle()
    made, before = with_schema({"pattern": LOOKING_AHEAD}), set(psutil.Process().children())
    await check(with_schema({"pattern": WORDS}), "a plain call")
    assert set(psutil.Process().children()) == before
    for _ in range(3):
        await check(made, "some words")
    [process] = set(psutil.Process().children()) - before
    process.kill()
    await until(lambda: not patterns._idle[0].is_alive)
    with pytest.raises(InputRefused, match="does not match"):
        await check(made, "no!")


async def test_a_compiled_pattern_keeps_its_flags():
    made = taking(Annotated[str, Field(pattern=re.compile("^a.b$", re.DOTALL))])
    assert made._input_shape.convert({"x": "a\nb"}) == {"x": "a\nb"}


SYNTAX = [
    *"ab.^$|*+?()[]-& ,{}\\é",
    *(r"\d", r"\w", r"\W", r"\s", r"\S", r"\b", r"\B", r"\<", r"\A", r"\Z", r"\n", r"\-", r"\\"),
    *("(?:", "(?i)", "[^", "[a-z]", "[[:alpha:]]", "{2}", "{1,}", "{,2}", "{ 1}", "(a|b)"),
]


@pytest.mark.filterwarnings("ignore::FutureWarning")
@settings(max_examples=500, deadline=None)
@given(
    st.lists(st.sampled_from(SYNTAX), max_size=6).map("".join),
    st.lists(st.text("abA1 -&<[]{}\\\n\r\x1c\x85é²\u0301\ud800", max_size=4), max_size=8),
)
def test_the_linear_engine_stands_in_only_where_it_agrees_with_re(pattern, texts):
    for text in texts:
        if matcher := regex_dialects.linear_matcher(pattern, text):
            assert bool(matcher(text)) == bool(re.search(pattern, text))


JSON = st.recursive(
    st.sampled_from([None, True, False, 0, 1, 1.0, -0.0, 0.5, "1", "", "a"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("ab"), inner),
    max_leaves=3,
)


@given(JSON, JSON)
def test_items_are_unique_just_when_the_library_says_so(one, other):
    schema = {"uniqueItems": True}
    is_unique = Draft202012Validator(schema).is_valid([{"x": one}, {"x": other}])
    assert (not JsonSchema(schema).problems([one, other])) == is_unique
