"""No input makes a check run for long, or keeps the event loop waiting."""

import asyncio
import json
import re
import threading
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Literal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jsonschema import Draft202012Validator
from pydantic import BaseModel, Field

from perdure import ConfigurationError, InputRefused, LimitExceeded, Limits, Tool
from perdure.core.turns.think_tags import ThinkTags
from perdure.models import TextChunk
from perdure.models.http.errors import Rejection
from perdure.tools.inputs import read_input
from perdure.tools.validation import patterns
from perdure.tools.validation.json_schema import JsonSchema
from perdure.tools.validation.time_limit import run_check
from perdure.toolsets.workspace.globs import expand
from tests.support.capped import run_capped
from tests.support.common import until
from tests.tools.calling import taking

WORDS = r"^([A-Za-z0-9]+ ?)*$"
AMBIGUOUS = r"^(?=.)(a|aa|[b-z ])*$"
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


def test_common_slow_cases_are_judged_within_the_limit():
    run_capped(judge_what_once_took_too_long)


async def refuse_what_takes_too_long():
    twice = {"anyOf": [{"properties": {"inner": {"$ref": "#/$defs/n"}}, "type": "object"}] * 2}
    slow = [
        (taking(Annotated[str, Field(pattern=AMBIGUOUS)]), NEARLY),
        (with_schema({"pattern": r"^(\p{L}|\p{L}\p{L})*$"}), NEARLY),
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


async def test_a_cancelled_check_ends_its_thread():
    before = set(threading.enumerate())
    task = asyncio.create_task(check(with_schema({"pattern": AMBIGUOUS}), NEARLY, seconds=1000))
    [thread] = await until(lambda: set(threading.enumerate()) - before)
    task.cancel()
    await until(lambda: not thread.is_alive(), timeout=20)


async def test_a_match_that_outlasts_its_first_timeouts_is_still_found():
    await check(with_schema({"pattern": f"{AMBIGUOUS}|!"}), "a" * 24 + "!")


def refuse_patterns_that_would_fill_the_memory():
    for pattern in ("a{2000000000}", "((a{999}){999}){999}", "(" * 30 + "a" + ")+" * 30):
        with pytest.raises(ConfigurationError, match="regex"):
            with_schema({"pattern": pattern})
    assert patterns.matches("^a{1,2000000000}b{4096}$", "a" + "b" * 4096)


def test_a_pattern_cannot_fill_the_memory():
    run_capped(refuse_patterns_that_would_fill_the_memory)


async def test_a_compiled_pattern_keeps_its_flags():
    made = taking(Annotated[str, Field(pattern=re.compile("^a.b$", re.DOTALL))])
    assert made._input_shape.convert({"x": "a\nb"}) == {"x": "a\nb"}


SYNTAX = [
    *"ab.^$|*+?()[]-& ,{}\\é",
    *(r"\d", r"\w", r"\W", r"\s", r"\S", r"\b", r"\B", r"\<", r"\A", r"\Z", r"\n", r"\-", r"\\"),
    *("(?:", "(?i)", "[^", "[a-z]", "{d}", "{2}", "{1,}", "{,2}", "{ 1}", "(a|b)"),
]


@pytest.mark.filterwarnings("ignore::FutureWarning")
@settings(max_examples=500, deadline=None, derandomize=True)
@given(
    st.lists(st.sampled_from(SYNTAX), max_size=6).map("".join),
    st.lists(st.text("abdA1 -&<[]{}\\\n\r\x85é\ud800", min_size=1, max_size=4), max_size=8),
)
def test_a_pattern_for_re_means_what_it_does_there(pattern, texts):
    try:
        compiled = re.compile(pattern)
    except re.error:
        return
    for text in texts:
        assert patterns.matches(pattern, text) == bool(compiled.search(text))


@pytest.mark.parametrize(
    ("pattern", "fitting", "unfitting"),
    [
        (r"^/users/{id}$", "/users/{id}", "/users/"),
        (r"^\p{L}+$", "Åse", "Åse\n"),
        (r"^[$\u{1F600}]\x{41}\cJ\$$", "😀A\n$", "uA\n$"),
        (r"^(?<first>.)[^]\k<first>$", "a\na", "a\nb"),
        (r"^\\k<a>$", r"\k<a>", "k"),
    ],
)
def test_forms_that_the_engine_lacks_are_respelled(pattern, fitting, unfitting):
    assert patterns.matches(pattern, fitting) and not patterns.matches(pattern, unfitting)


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
