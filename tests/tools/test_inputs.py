"""What a type accepts arrives exactly, slips that lose nothing are repaired, and no others are."""

import enum
import json
import re
from dataclasses import dataclass, make_dataclass
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from fractions import Fraction
from functools import partial
from inspect import Parameter, Signature
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal
from uuid import UUID

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import (
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    WithJsonSchema,
    WrapValidator,
    create_model,
    field_validator,
    model_validator,
)
from typing_extensions import TypedDict

from perdure import ConfigurationError, InputRefused, Limits, Tool, ask_user_tool, tool
from perdure.core.turns.arguments import dump_json
from perdure.tools.inputs import read_input
from perdure.tools.task_tool import TaskTool
from tests.support.common import agent
from tests.tools.calling import output_of, received, refusal, taking

LONG = "12345678901234567890.123456789012345678900"
ID = UUID(int=7)


class Size(enum.IntEnum):
    SMALL = 1


class Colour(enum.Enum):
    RED = "red"

    @classmethod
    def _missing_(cls, value):
        return cls.RED if value == "RED" else None


class Strict(BaseModel):
    model_config = ConfigDict(strict=True)
    on: date
    id: UUID
    size: Size
    pair: tuple[int, Decimal]

    @model_validator(mode="before")
    @classmethod
    def _touch(cls, data):
        return dict(data)


class Point(BaseModel):
    x: int
    y: int = 0
    shown: bool = True

    @model_validator(mode="before")
    @classmethod
    def _from_text(cls, data):
        return dict(zip("xy", data.split(","), strict=True)) if isinstance(data, str) else data


class Address(BaseModel):
    city: str = Field(validation_alias=AliasChoices("city", "town"))
    floor: int = 0
    tags: list[str] = Field(default_factory=list)


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int


class Dog(BaseModel):
    kind: Literal["dog"]
    tricks: list[str]

    @field_validator("tricks", mode="before")
    @classmethod
    def _split(cls, tricks):
        return tricks.split() if isinstance(tricks, str) else tricks


Hex = Annotated[int, BeforeValidator(lambda v: int(v, 16) if isinstance(v, str) else v)]
Cents = Annotated[float, Field(multiple_of=0.01)]
Pet = Annotated[Cat | Dog, Field(discriminator="kind")]


def patterned(pattern):
    return Annotated[str, Field(pattern=pattern)]


def raw(schema, **more):
    return Tool("t", "", {"type": "object", "properties": {"x": schema}, **more})


@pytest.mark.parametrize(
    ("annotation", "written", "value"),
    [
        (Cents, "19.99", 19.99),
        (Cents, "15045135.45", 15045135.45),
        (Annotated[Decimal, Field(multiple_of=Decimal("0.01"))], "19.99", Decimal("19.99")),
        (Annotated[float, BeforeValidator(float), Field(multiple_of=0.01)], '"19.99"', 19.99),
        (Fraction, "0.1", Fraction(1, 10)),
        (Decimal, LONG, Decimal(LONG)),
        (list[Decimal | None], f'[19.90, "{LONG}"]', [Decimal("19.90"), Decimal(LONG)]),
        (
            Annotated[Decimal, Field(gt=1)],
            "1.00000000000000000001",
            Decimal("1.00000000000000000001"),
        ),
        (float | Decimal, f'"{LONG}"', Decimal(LONG)),
        (int, str(10**40 + 1), 10**40 + 1),
        (int, "1e30", 10**30),
        (int | float, "5.0", 5.0),
        (int | str, '"5"', "5"),
        (Any, "[1.50]", [1.5]),
        (dict[int, bool], '{"1": true}', {1: True}),
        (
            Strict,
            f'{{"on": "2027-01-02", "id": "{ID}", "size": 1, "pair": [1, {LONG}]}}',
            Strict(on=date(2027, 1, 2), id=ID, size=Size.SMALL, pair=(1, Decimal(LONG))),
        ),
        (Hex, '"10"', 16),
        (Annotated[bool, BeforeValidator(lambda v: v == "yes")], '"yes"', True),
        (Annotated[int, WrapValidator(lambda v, then: then(v.strip("$")))], '"$5"', 5),
        (Annotated[int, PlainValidator(len, json_schema_input_type=str)], "[1, 2]", 2),
        (Annotated[int, WithJsonSchema({"type": "string"})], '"5"', 5),
        (tuple[Point, str], '["1,2", "1"]', (Point(x=1, y=2), "1")),
        (Pet, '{"kind": "dog", "tricks": "sit beg"}', Dog(kind="dog", tricks=["sit", "beg"])),
        (Address, '{"town": "Oslo"}', Address(city="Oslo")),
        (Colour, '"RED"', Colour.RED),
        (patterned(r"^\p{L}+$"), '"Åse"', "Åse"),
        (patterned(r"^(?=.*\p{Lu})(?<c>.)\k<c>$"), '"ÅÅ"', "ÅÅ"),
        (patterned(r"^(?!x)\d$"), '"٣"', "٣"),
        (patterned(re.compile("^a$", re.IGNORECASE)), '"A"', "A"),
        (dict[patterned(r"^\p{L}+$"), int], '{"é": 1}', {"é": 1}),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
async def test_what_the_type_accepts_arrives_exactly(annotation, written, value):
    assert repr(await received(annotation, written)) == repr(value)
    text = f'{{"x":{written}}}'
    assert read_input(taking(annotation), text, Limits()).text == text


@pytest.mark.parametrize(
    ("annotation", "written", "why"),
    [
        (str, "5", "'string'"),
        (int, "true", "'integer'"),
        (int, "1.5", "'integer'"),
        (int, "1.00000000000000000001", "'integer'"),
        (bool, '"yes"', "'boolean'"),
        (bool, "1", "'boolean'"),
        (date, "0", "'string'"),
        (Size, "true", "not one of"),
        *((int, f'"{text}"', "'integer'") for text in ("007", "+5", " 5", "5.0", "-0", "1_0", "")),
        *((float, f'"{text}"', "'number'") for text in ("1.10", "1e3", "NaN", LONG)),
        (bool, '"True"', "'boolean'"),
        (list[str], '"a"', "'array'"),
        (list[str], r'"[\"a\""', "'array'"),
        (dict, r'"{\"a\": 1, \"a\": 2}"', "'object'"),
        (int, "null", "'integer'"),
        (list[int], "[null]", "x[0]"),
        (Cents, "19.999", "multiple of 0.01"),
        (Hex, "true", "'integer'"),
        (Point, '{"x": true}', "x.x: Input should be of type 'integer'"),
        (Point, '{"x": 1, "shown": "yes"}', "'boolean'"),
        (Annotated[str, BeforeValidator(str.strip)], "5", "'string'"),
        (Annotated[str, Field(json_schema_extra={"enum": ["a"]})], '"b"', "not one of"),
        (Address | None, "{}", "city"),
        (Cat | None, '{"kind": "cat"}', "'lives' is a required"),
        (list[Pet], '[{"kind": "dog"}]', "'tricks' is a required"),
        (Annotated[int, Field(le=3)], '"5"', "maximum of 3"),
        (patterned(r"^\p{L}+$"), '"a1"', "does not match"),
        (patterned("^a$"), r'"a\n"', "should match"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_what_is_lossy_or_wrong_is_refused_at_its_place(annotation, written, why):
    assert why in refusal(taking(annotation), f'{{"x": {written}}}')


@pytest.mark.parametrize(
    ("annotation", "written", "repaired"),
    [
        (int, '"5"', "5"),
        (float | None, '"-1.5"', "-1.5"),
        (bool, '"false"', "false"),
        (Literal[1, "all"], '"1"', "1"),
        (Size, '"1"', "1"),
        (list[str], r'"[\"a\"]"', '["a"]'),
        (list[int] | list[bool], '["true"]', "[true]"),
        (dict[str, list[int]], r'"{\"a\": \"[\\\"1\\\"]\"}"', '{"a": [1]}'),
        (str, '"a\n\tb"', r'"a\n\tb"'),
        (Address | None, '{"city": "5", "floor": "5", "tags": null}', '{"city": "5", "floor": 5}'),
        (Pet, '{"kind": "cat", "lives": "9"}', '{"kind": "cat", "lives": 9}'),
        (Point, '{"x": "1", "y": null}', '{"x": 1}'),
        (tuple[Hex, int], '["10", "10"]', '["10", 10]'),
        (tuple[Decimal, int], f'[{LONG}, "1"]', f"[{LONG}, 1]"),
        (list[Decimal], f'"[{LONG}]"', f"[{LONG}]"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_slips_that_lose_nothing_are_repaired(annotation, written, repaired):
    made = taking(annotation)
    for text in (once := f'{{"x": {written}}}', json.dumps(once)):
        assert read_input(made, text, Limits()).text == f'{{"x": {repaired}}}'


async def test_null_means_the_default_unless_it_is_valid():
    assert await received(int, "null", 3) == 3
    assert await received(int | str, "null", 3) == 3
    assert await received(list[int], "null", Field(default_factory=list)) == []
    assert await received(int | None, "null", 3) is None


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"multipleOf": 0.01}, "19.99", 19.99),
        ({"type": "number"}, "19.90", 19.9),
        ({"type": ["integer", "null"]}, '"5"', 5),
        ({"oneOf": [{"type": "array", "items": {"type": "integer"}}, False]}, '["5"]', [5]),
        ({"pattern": r"^\p{L}+$"}, '"Åse"', "Åse"),
        ({"pattern": r"^[\p{L}\_]+$"}, '"Å_"', "Å_"),
        ({"pattern": r"^(?<a>.)\k<a>\-$"}, '"aa-"', "aa-"),
        ({"pattern": r"^\d\Z"}, '"٣"', "٣"),
        ({"$ref": "#"}, '{"x": {}}', {"x": {}}),
    ],
)
def test_a_raw_schema(schema, written, value):
    got = read_input(raw(schema), f'{{"x": {written}}}', Limits()).value["x"]
    assert (got, type(got)) == (value, type(value))


def test_a_raw_schema_drops_only_a_null_that_has_a_default():
    assert read_input(raw({"type": "string", "default": ""}), '{"x": null}', Limits()).text == "{}"
    assert "'string'" in refusal(raw({"type": "string"}), {"x": None})


def test_an_error_in_a_raw_union_names_the_field():
    address = {"type": "object", "properties": {"zip": {"type": "string"}}, "required": ["city"]}
    why = refusal(raw({"anyOf": [{"type": "null"}, address]}), {"x": {"zip": 1}})
    assert why == "$.x.zip: 1 is not of type 'string'; $.x: 'city' is a required property"


@pytest.mark.parametrize("rest", ["additionalProperties", "unevaluatedProperties"])
def test_pattern_properties_may_be_ecma_262(rest):
    keyed = {"patternProperties": {r"^\p{Lu}": {"type": "integer"}, "^_": {}}, rest: False}
    made = raw(keyed)

    assert read_input(made, '{"x": {"Å": "1", "_": 2}}', Limits()).value == {"x": {"Å": 1, "_": 2}}
    assert "'å'" in refusal(made, {"x": {"å": 1}})
    assert "'integer'" in refusal(made, {"x": {"Å": "one"}})


def test_a_schema_that_names_its_dialect_is_read_alike_at_every_depth():
    dialect = {"$schema": "http://json-schema.org/draft-07/schema#"}
    made = raw({"anyOf": [{"type": "number", "multipleOf": 0.01}, {"$ref": "#"}]}, **dialect)
    assert read_input(made, '{"x": {"x": 19.99}}', Limits()).value == {"x": {"x": 19.99}}


def test_a_pattern_in_no_dialect_is_a_mistake():
    for make in (lambda: raw({"pattern": "("}), lambda: taking(patterned("("))):
        with pytest.raises(ConfigurationError, match="regex"):
            make()


def test_an_override_of_validate_judges_the_repaired_input():
    class Even(Tool):
        def validate(self, input):
            super().validate(input)
            if input["x"] % 2:
                raise InputRefused("x is odd")
            input["half"] = input["x"] // 2

    made = Even("t", "", {"properties": {"x": {"type": "integer"}}})
    assert read_input(made, '{"x": "4"}', Limits()) == ({"x": 4, "half": 2}, '{"x": 4}')
    assert refusal(made, {"x": "5"}) == "x is odd"


@dataclass(repr=False)
class Kind:
    """A type, with a strategy for pairs of a value and its JSON."""

    annotation: Any
    pairs: st.SearchStrategy

    def __repr__(self):
        return repr(self.annotation)


def scalar(annotation, values, write=lambda value: value):
    return Kind(annotation, values.map(lambda value: (value, write(value))))


SCALARS = [
    scalar(int, st.integers()),
    scalar(bool, st.booleans()),
    scalar(float, st.floats(allow_nan=False, allow_infinity=False)),
    scalar(Cents, st.integers(0, 10**12).map(lambda cents: cents / 100)),
    scalar(str, st.text(max_size=5) | st.sampled_from(["5", "true", "null", "[1]"])),
    scalar(int | str, st.sampled_from([5, "5"])),
    scalar(Decimal, st.decimals(1, 10**20, places=20)),
    scalar(date, st.dates(), str),
    scalar(datetime, st.datetimes(timezones=st.just(UTC)), datetime.isoformat),
    scalar(timedelta, st.integers(0, 99).map(timedelta), lambda span: f"P{span.days}D"),
    scalar(UUID, st.uuids(), str),
    scalar(PurePosixPath, st.just(PurePosixPath("a/b")), str),
    scalar(Size, st.just(Size.SMALL), int),
    scalar(Hex, st.integers(0, 999), lambda number: f"{number:x}"),
]


def list_of(kind):
    pairs = st.lists(kind.pairs, max_size=3)
    return Kind(
        list[kind.annotation], pairs.map(lambda ps: ([v for v, _ in ps], [j for _, j in ps]))
    )


def optional(kind):
    return Kind(kind.annotation | None, kind.pairs | st.just((None, None)))


def record_of(style, kinds):
    types = {f"f{number}": kind.annotation for number, kind in enumerate(kinds)}
    fields = {name: (annotation, ...) for name, annotation in types.items()}
    made = {
        "model": lambda: create_model("M", **fields),
        "strict": lambda: create_model("S", __config__=ConfigDict(strict=True), **fields),
        "dataclass": lambda: make_dataclass("D", types.items()),
        "dict": lambda: TypedDict("T", types),
    }[style]()

    def pair(pairs):
        values, written = (dict(zip(types, side, strict=True)) for side in zip(*pairs, strict=True))
        return getattr(made, "model_construct", made)(**values), written

    return Kind(made, st.tuples(*(kind.pairs for kind in kinds)).map(pair))


styles = st.sampled_from(["model", "strict", "dataclass", "dict"])
kinds = st.recursive(
    st.sampled_from(SCALARS),
    lambda inner: (
        inner.map(list_of)
        | inner.map(optional)
        | st.builds(record_of, styles, st.lists(inner, min_size=1, max_size=3))
    ),
    max_leaves=5,
)


@settings(max_examples=120, derandomize=True, deadline=None, database=None)
@given(st.lists(kinds, min_size=1, max_size=3), st.booleans(), st.data())
async def test_a_valid_value_of_any_signature_arrives_unchanged(kinds, by_position, data):
    got = []

    def take(key, /, *args, **kwargs):
        got.extend([*args, *kwargs.values()])

    how = Parameter.POSITIONAL_ONLY if by_position else Parameter.KEYWORD_ONLY
    named = [Parameter(f"p{n}", how, annotation=kind.annotation) for n, kind in enumerate(kinds)]
    take.__signature__ = Signature([Parameter("key", Parameter.POSITIONAL_ONLY), *named])
    made = tool(partial(take, "secret"))
    pairs = [data.draw(kind.pairs) for kind in kinds]
    text = dump_json({f"p{n}": written for n, (_, written) in enumerate(pairs)})

    await output_of(made, text)

    values = [value for value, _ in pairs]
    assert got == values
    assert list(map(type, got)) == list(map(type, values))
    assert read_input(made, text, Limits()).text == text


@pytest.mark.parametrize(
    ("made", "input"),
    [
        (ask_user_tool(), {"question": "Which?", "choices": ["red", "blue"]}),
        (TaskTool(), {"id": "a", "action": "wait", "timeout": 5}),
        (agent("Done.").as_tool(), {"task": "Pay it.", "context": "At most 20 euros."}),
    ],
)
def test_a_built_in_tool_refuses_a_field_that_it_would_ignore(made, input):
    assert [*input][-1] in refusal(made, input)
