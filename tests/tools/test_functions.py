"""`@tool`: schemas from signatures, and output from every kind of function."""

import enum
import socket
import threading
from dataclasses import dataclass
from datetime import date
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field, field_validator

from perdure import Agent, ConfigurationError, InputRefused, Tool, ToolContext, tool
from perdure.testing import ScriptedModel
from perdure.tools.running import run_tool


class Speed(enum.Enum):
    SLOW = "slow"
    FAST = "fast"


class Address(BaseModel):
    city: str

    @field_validator("city")
    @classmethod
    def is_served(cls, city):
        if city == "Atlantis":
            raise ValueError("we do not go there")
        return city


@tool
def ship(
    ctx: ToolContext,
    to: Address,
    on: date,
    speed: Speed = Speed.SLOW,
    boxes: Annotated[int, Field(ge=1)] = 1,
    json: Literal["a", "b"] | None = None,
) -> list:
    """Send a parcel.

    It goes out today.

    Args:
        to: Where it goes.
        boxes: How many.
    """
    return [ctx.call_id, type(to).__name__, on.year, speed.name, boxes]


async def output_of(made, **input):
    return [chunk.output async for chunk in run_tool(made, ToolContext(call_id="c"), input)]


def test_the_schema_comes_from_signature_and_docstring():
    properties = ship.input_schema["properties"]

    assert ship.description == "Send a parcel.\n\nIt goes out today."
    assert list(properties) == ["to", "on", "speed", "boxes", "json"]
    assert ship.input_schema["required"] == ["to", "on"]
    assert properties["to"]["description"] == "Where it goes."
    assert properties["boxes"] == {
        "default": 1,
        "description": "How many.",
        "minimum": 1,
        "type": "integer",
    }
    assert ship.input_schema["$defs"]["Speed"]["enum"] == ["slow", "fast"]


async def test_arguments_arrive_as_their_types():
    output = await output_of(ship, to={"city": "Oslo"}, on="2027-01-02", speed="fast")
    assert output == ['["c", "Address", 2027, "FAST", 1]']


@pytest.mark.parametrize(
    ("change", "why"),
    [
        ({"boxes": "2"}, "not of type 'integer'"),
        ({"speed": "warp"}, "not one of"),
        ({"colour": "red"}, "colour"),
        ({"to": {"city": "Atlantis"}}, "we do not go there"),
        ({"on": "tomorrow"}, "valid date"),
    ],
)
def test_bad_input_is_refused_and_never_coerced(change, why):
    with pytest.raises(InputRefused, match=why):
        ship.validate({"to": {"city": "Oslo"}, "on": "2027-01-02"} | change)


async def test_every_kind_of_function_streams_and_sync_ones_stay_off_the_loop():
    threads = []

    def plain():
        threads.append(threading.current_thread())
        return "a"

    def generator():
        for text in "ab":
            threads.append(threading.current_thread())
            yield text

    async def coroutine():
        return {"é": None}

    async def async_generator():
        yield "a"
        yield 2

    outputs = [await output_of(tool(f)) for f in (plain, generator, coroutine, async_generator)]

    assert outputs == [["a"], ["a", "b"], ['{"é": null}'], ["a", "2"]]
    assert threading.current_thread() not in threads
    assert threads[1] is threads[2]


async def test_odd_return_values_become_text():
    @dataclass
    class Point:
        x: int

    def odd():
        return [Point(1), Address(city="Oslo"), date(2027, 1, 2)]

    assert await output_of(tool(odd)) == ['[{"x": 1}, {"city": "Oslo"}, "2027-01-02"]']


def test_defaults_follow_read_only_and_can_be_set_apart():
    def flags(**options):
        made = tool(**options)(ship.function)
        return made.permission.behavior, made.is_concurrency_safe, made.is_idempotent

    assert flags() == ("ask", False, False)
    assert flags(read_only=True) == ("allow", True, True)
    assert flags(external=True) == ("allow", False, False)
    assert flags(read_only=True, permission="ask", idempotent=False) == ("ask", True, False)


def untyped(order): ...
def starred(*orders: str): ...
def opaque(order: str, line: socket.socket): ...
def unresolved(order: "Missing"): ...  # noqa: F821
def fine(order: str): ...


@pytest.mark.parametrize(
    ("make", "why"),
    [
        (lambda: tool(untyped), "'order' has no type"),
        (lambda: tool(starred), "'orders' has no schema"),
        (lambda: tool(opaque), "parameter 'line' has no JSON Schema"),
        (lambda: tool(unresolved), "Missing"),
        (lambda: tool(lambda: None), "reject that name"),
        (lambda: tool(fine, retries=2), "idempotent=True"),
        (lambda: tool(fine, readonly=True), "no option 'readonly'"),
        (lambda: tool(fine, permission="yes"), "allow, ask, deny"),
        (lambda: tool(fine, timeout=-1), "positive"),
        (lambda: Tool("t", "", {"type": "object", "required": 5}), "required"),
        (lambda: agent(tools=[tool(fine), tool(fine)]), "'fine' is taken"),
        (lambda: agent(tools=[fine]), "@tool"),
        (lambda: agent(mode="yolo"), "one of default"),
        (lambda: agent(max_iters=0), "1 or more"),
        (lambda: agent(trigger_ratio=0.95), "between 0 and 0.9"),
        (lambda: agent(summary_template="{nope}"), "task_overview"),
        (lambda: agent(working_directories="src"), "Give a list"),
        (lambda: agent(rules=[{"tool_name": "t", "behavior": "allow", "content": "x"}]), "content"),
        (lambda: agent(output_type=socket.socket), "socket, has no JSON Schema"),
        (lambda: Agent("a", model="opnai:gpt"), "Did you mean 'openai:gpt'"),
    ],
)
def test_a_bad_definition_names_cause_and_remedy(make, why):
    with pytest.raises(ConfigurationError, match=why):
        make()


def agent(**options):
    return Agent("a", model=ScriptedModel(), **options)
