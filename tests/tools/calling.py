"""Gives a tool a model's text, as the runtime does."""

import json

from perdure import InputRefused, Limits, ToolContext, tool
from perdure.core.messages import join_output
from perdure.tools.inputs import read_input
from perdure.tools.running import run_tool


async def output_of(made, input="{}"):
    raw = input if isinstance(input, str) else json.dumps(input)
    chunks = run_tool(made, ToolContext(call_id="c"), read_input(made, raw, Limits()).value)
    return join_output(*[chunk.output async for chunk in chunks])


def taking(annotation, *default):
    """A tool with the one parameter `x`, which notes what it gets in `.got`."""

    async def take(x):
        made.got.append(x)

    take.__annotations__, take.__defaults__ = {"x": annotation}, default
    made = tool(take)
    made.got = []
    return made


async def received(annotation, written, *default):
    """What a parameter gets when the model writes this JSON text for it."""
    await output_of(made := taking(annotation, *default), f'{{"x": {written}}}')
    return made.got[0]


def refusal(made, input):
    try:
        read_input(made, input if isinstance(input, str) else json.dumps(input), Limits())
    except InputRefused as error:
        return str(error)
    raise AssertionError(f"{input} was accepted")


def shown(made):
    """All that the model is told of a tool."""
    return json.dumps([made.name, made.description, made.input_schema])
