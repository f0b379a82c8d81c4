"""Any type or JSON Schema can be an `output_type`."""

import inspect
import json
import os
import subprocess
import sys
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from pathlib import Path
from typing import Literal, TypedDict

import jsonschema
import pytest
from pydantic import BaseModel, ConfigDict, Field, RootModel

import perdure
from perdure import Agent, InputRefused, Limits
from perdure.agent import AgentOptions
from perdure.tools.inputs import read_input
from perdure.tools.structured_output import load_output
from tests.support.common import agent

LONG = "0.12345678901234567890123456789"


class Invoice(BaseModel):
    model_config = ConfigDict(strict=True)
    due: date = Field(alias="dueOn")
    total: Decimal | None
    rate: float = 0


@dataclass
class Refusal:
    why: str


class Node(TypedDict):
    children: list["Node"]


WRITTEN = f'{{"dueOn": "2027-01-02", "total": {LONG}, "rate": 1.50}}'
INVOICE = Invoice(dueOn=date(2027, 1, 2), total=Decimal(LONG), rate=1.5)
NESTED = {"type": "array", "items": {"anyOf": [{"$ref": "#"}, {"$ref": "#/$defs/n"}]}}


@pytest.mark.parametrize(
    ("output_type", "written", "value"),
    [
        (Invoice, WRITTEN, INVOICE),
        (list[Invoice], f"[{WRITTEN}]", [INVOICE]),
        (Refusal | Invoice, WRITTEN, INVOICE),
        (Refusal, '{"why": "no"}', Refusal("no")),
        (Node, '{"children": [{"children": []}]}', {"children": [{"children": []}]}),
        (RootModel[list[int]], "[1]", RootModel[list[int]]([1])),
        (Decimal, "19.90", Decimal("19.90")),
        (int, "0", 0),
        (int, '"5"', 5),
        (bool, "false", False),
        (list[int], "[]", []),
        (int | None, "null", None),
        (Literal["yes", "no"], '"no"', "no"),
        ({"type": "object", "required": ["value"]}, '{"value": 1}', {"value": 1}),
        (NESTED | {"$defs": {"n": {"type": "integer"}}}, "[1, [2]]", [1, [2]]),
        ({}, "3", 3),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_an_answer_comes_back_exactly(output_type, written, value):
    final = agent(output_type=output_type).output_tool
    is_wrapped = list(final.input_schema.get("properties", ())) == ["value"]
    raw = f'{{"value": {written}}}' if is_wrapped else written
    valid = read_input(final, raw, Limits())
    answers = [final.value_of(valid.value)]
    answers += [final.read_text(text, Limits()) for text in (written, f"```json\n{written}\n```")]

    assert final.input_schema["type"] == "object"
    jsonschema.validate(json.loads(valid.text), final.input_schema)
    for answer in answers:
        assert repr(load_output(output_type, json.loads(json.dumps(answer)))) == repr(value)


@pytest.mark.parametrize(
    ("output_type", "text", "value"),
    [
        (Literal["yes", "no"], "yes\n", "yes"),
        (date, "2027-01-02", "2027-01-02"),
        (str, "42", "42"),
        (str, '{"value": "hi"}', "hi"),
        (list[int], '{"value": ["1"]}', [1]),
    ],
)
def test_an_answer_may_be_written_bare_or_wrapped(output_type, text, value):
    assert agent(output_type=output_type).output_tool.read_text(text, Limits()) == value


@pytest.mark.parametrize(
    ("output_type", "text"),
    [(int | None, ""), (int, "About 5."), (int, "true"), (list[int] | str, "[1, 2")],
)
def test_other_text_is_no_answer(output_type, text):
    with pytest.raises(InputRefused):
        agent(output_type=output_type).output_tool.read_text(text, Limits())


def test_a_member_of_a_union_may_be_given_as_the_input_itself():
    final = agent(output_type=Refusal | Invoice).output_tool
    assert final.value_of(read_input(final, '{"why": "no"}', Limits()).value) == {"why": "no"}


PROGRAM = """
from datetime import timedelta
from typing import Any, Literal, assert_type
from pydantic import BaseModel
from perdure import Agent, Client, Reply, Result, tool

class Invoice(BaseModel):
    total: int

class Shop:
    @tool
    def price(self, item: str) -> int:
        return 1

async def main(client: Client, model: type[BaseModel]) -> None:
    agent = Agent("a", model="m", output_type=list[Invoice], tools=[Shop().price])
    assert_type(Shop().price("tea"), int)
    assert_type((await (await client.start(agent, "go")).result()).output, list[Invoice])
    assert_type(Agent("a", model="m", output_type=Invoice | None), Agent[Invoice | None])
    assert_type(Agent("a", model="m", output_type=Literal["a"]), Agent[Literal["a"]])
    assert_type(Agent("a", model="m", output_type={"type": "array"}), Agent[Any])
    assert_type(Agent("a", model="m", output_type=model), Agent[BaseModel])
    assert_type(Agent("a", model="m"), Agent[Any])
    assert_type(Agent("a", model="m", retry_delay=timedelta(1)).retry_delay, float)
    Agent("a", model="m", max_iters="5")  # type: ignore[call-overload]
    reply = await client.start("a", "go")
    assert_type((await reply.result()).output, Any)
    assert_type((await reply.result(list[Invoice])).output, list[Invoice])

    agents: list[Agent] = [agent, Agent("b", model="m", output_type=int)]
    bare: Reply = await client.start(agent)
    result: Result = await bare.result(Invoice)
    print(agents, result.output.total)
"""


def test_the_overloads_of_agent_take_all_its_arguments():
    parameters = inspect.signature(Agent).parameters
    options = parameters.keys() - {"name", "model", "output_type"}
    assert options == AgentOptions.__annotations__.keys()


def test_a_type_checker_knows_the_output(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    # Reading these would take most of the time. A type that depended on one would become Any.
    unread = ("alembic", "anthropic", "mcp", "mcp_types", "numpy", "openai", "opentelemetry")
    unread += ("pytest", "rattler", "rich", "sqlalchemy", "structlog", "temporalio", "psycopg")
    unread += ("genai_prices", "google", "pydantic_ai")
    sections = ",".join(f"{package}.*" for package in unread)
    (tmp_path / "mypy.ini").write_text(f"[mypy]\n[mypy-{sections}]\nfollow_imports = skip\n")
    env = os.environ | {"MYPYPATH": str(Path(perdure.__file__).parents[1])}
    command = [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", "program.py"]
    checked = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout
