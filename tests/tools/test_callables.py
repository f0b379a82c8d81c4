"""Any ordinary callable is a tool. The model sees what was written for it, and nothing else."""

import copy
import functools
import inspect
import sys
import textwrap
import types
import typing
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Annotated, Generic, NamedTuple, NotRequired, TypeVar

import httpx2
import pytest
from pydantic import BaseModel, Field, SecretStr
from pydantic.json_schema import SkipJsonSchema

from perdure import Agent, ConfigurationError, ToolContext, tool
from perdure.agent import by_name
from perdure.tools.running import run_tool
from tests.support.common import agent
from tests.tools.calling import output_of, received, refusal, shown, taking

if TYPE_CHECKING:
    from sqlite3 import Connection

KEY = "sk-live/0123456789"
T = TypeVar("T")


def search(db: "Connection", query: str, tenant: str, api_key: str = "", limit: int = 3) -> str:
    """Search the orders.

    Args:
        db: The private database.
        query: What to look for.
        tenant: Whose private orders.
        api_key: The private key,
            on two private lines.
    """
    return f"{db} {query} {tenant} {api_key} {limit}"


def logged(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


class Finder:
    bound = functools.partialmethod(search, tenant="acme", api_key=KEY)
    search = search

    def __str__(self):
        return "db"


BOUND = partial(search, "db", tenant="acme", api_key=KEY)


@pytest.mark.parametrize(
    "function",
    [
        BOUND,
        partial(partial(partial(search, api_key=KEY), "db"), tenant="acme"),
        partial(logged(partial(search, "db", api_key=KEY)), tenant="acme"),
        functools.wraps(search)(partial(search, "db", tenant="acme", api_key=KEY)),
        logged(BOUND),
        partial(tool(partial(search, "db")), tenant="acme", api_key=KEY),
        partial(Finder().search, tenant="acme", api_key=KEY),
        Finder().bound,
    ],
    ids=range(8),
)
async def test_bound_values_are_out_of_sight_and_reach(function):
    made = tool(function)

    assert (made.name, made.description) == ("search", "Search the orders.")
    assert list(made.input_schema["properties"]) == ["query", "limit"]
    assert not any(word in shown(made) for word in (KEY, "acme", "private"))
    assert "tenant" in refusal(made, {"query": "q", "tenant": "other"})
    assert await output_of(made, {"query": "q"}) == f"db q acme {KEY} 3"


def test_a_partial_of_a_tool_keeps_its_options():
    outside = tool(name="find", description="Find.", external=True)(partial(search, "db"))
    made = tool(timeout=5)(partial(outside, tenant="acme"))
    assert (made.name, made.description, made.is_external_tool) == ("find", "Find.", True)


@pytest.mark.parametrize(
    "make",
    [
        lambda: agent(tools=[BOUND]),
        lambda: agent(tools=BOUND),
        lambda: agent(middleware=[BOUND]),
        lambda: agent(system_prompt=BOUND),
        lambda: by_name([BOUND]),
        lambda: tool(partial(search, "db", wrong=KEY)),
        lambda: tool(partial(lambda key: None, KEY)),
        lambda: tool(partial(max, KEY)),
    ],
    ids=range(8),
)
def test_no_configuration_error_shows_a_bound_value(make):
    with pytest.raises(ConfigurationError) as caught:
        make()
    assert KEY not in str(caught.value)


@dataclass
class Account:
    region: str
    api_key: str

    def look(self, query: str): ...


def hiding(query: str, key: SkipJsonSchema[str] = KEY, password: SecretStr = "hunter22"): ...


@pytest.mark.parametrize(
    ("function", "message", "masked"),
    [
        (BOUND, f"bad key {KEY} for acme, not acmeish", "bad key *** for ***, not acmeish"),
        (BOUND, "GET /?key=sk-live%2F0123456789", "GET /?key=***"),
        (partial(search, {"Authorization": f"Bearer {KEY}"}), KEY, "***"),
        (partial(search, Account("north", KEY)), f"{KEY} north", "*** ***"),
        (partial(search, SecretStr(KEY)), KEY, "***"),
        (Account("north", KEY).look, f"{KEY} north", "*** north"),
        (hiding, KEY, "***"),
    ],
    ids=range(7),
)
def test_an_exception_does_not_quote_a_bound_value(function, message, masked):
    assert tool(function).mask_error(message) == masked


class Login(BaseModel):
    user: str
    role: SkipJsonSchema[str] = "private-role"
    password: SecretStr | None = "private-password"


async def test_hidden_parameters_and_fields_are_out_of_sight_and_reach():
    pool, default = object(), Login(user="u")

    @tool
    def enter(
        login: Login = default,
        db: SkipJsonSchema[object] = pool,
        token: SecretStr = SecretStr("private-token"),  # noqa: B008
    ):
        """Enter.

        Args:
            db: The private pool.
        """
        return [login.role, db is pool, token.get_secret_value()]

    assert not any(word in shown(enter) for word in ("private", "role", "***"))
    assert "db" in refusal(enter, {"db": 1})
    assert "role" in refusal(enter, {"login": {"user": "u", "role": "admin"}})
    assert await output_of(enter, {"token": None}) == '["private-role", true, "private-token"]'


async def test_middleware_may_fill_a_hidden_parameter():
    chunks = run_tool(made := taking(SkipJsonSchema[str], ""), ToolContext(), {"x": "ann"})
    await anext(chunks)
    assert made.got == ["ann"]


@dataclass(frozen=True, slots=True)
class Shop:
    name: str

    @tool(read_only=True)
    async def price(self, ctx: ToolContext, item: str) -> str:
        """Look up a price."""
        return f"{self.name} {item} {ctx.call_id}"

    @tool
    @classmethod
    def inner(cls, item: str):
        return f"{cls.__name__} {item}"

    @classmethod
    @tool
    def outer(cls, item: str):
        return f"{cls.__name__} {item}"

    @tool
    @staticmethod
    def still(item: str):
        return f"Shop {item}"

    @staticmethod
    @tool
    def calm(item: str):
        return f"Shop {item}"

    @tool
    def list(self, items: "list[Item]"):
        return items[0].sku


async def test_each_instance_has_its_own_tool():
    north, south = Shop("north"), Shop("south")

    assert north.price is north.price
    assert north.price is not copy.copy(north).price
    assert (north.price.is_read_only, north.price.description) == (True, "Look up a price.")
    outputs = [await output_of(shop.price, {"item": "tea"}) for shop in (north, south)]
    assert outputs == ["north tea c", "south tea c"]
    assert await north.price(ToolContext(), "tea") == "north tea "
    with pytest.raises(ConfigurationError, match=r"is a method.*instance\.price"):
        agent(tools=[Shop.price])


@pytest.mark.parametrize("name", ["inner", "outer", "still", "calm"])
@pytest.mark.parametrize("owner", [Shop, Shop("north")])
async def test_class_and_static_methods(owner, name):
    [made] = agent(tools=[getattr(owner, name)]).tools
    assert await output_of(made, {"item": "tea"}) == "Shop tea"


class Greeter:
    """Greet someone."""

    def __call__(self, who: str):
        return f"hi {who}"


@dataclass
class AsyncGreeter:
    key: str = KEY

    async def __call__(self, who: str):
        """Greet someone."""
        yield f"hi {who}"


def supplying(function):
    @functools.wraps(function)
    def wrapper(who):
        return function("hi", who)

    return wrapper


def greet(who: T, /, word: str = "hi") -> "Connection":
    """Greet someone."""
    return f"{word} {who}"


@supplying
def greet_with(word: str, who: str):
    """Greet someone."""
    return f"{word} {who}"


@pytest.mark.parametrize(
    "function",
    [Greeter(), AsyncGreeter(), greet, logged(logged(greet)), functools.cache(greet), greet_with],
    ids=range(6),
)
async def test_objects_decorators_generics_and_positional_parameters(function):
    made = tool(function)
    assert (made.description, await output_of(made, {"who": "Ann"})) == ("Greet someone.", "hi Ann")


def test_a_decorated_object_keeps_its_name_and_shows_no_default():
    made = tool(logged(AsyncGreeter()))
    assert (made.name, made.description) == ("AsyncGreeter", "Greet someone.")


@tool
def count(items: list["Item"], more: "dict[str, Item] | None" = None):
    return items[0].sku


class Item(BaseModel):
    sku: str


@pytest.mark.parametrize("made", [count, Shop("north").list])
async def test_a_type_may_be_defined_later_in_the_module(made):
    assert await output_of(made, {"items": [{"sku": "a"}]}) == "a"


async def test_a_type_may_be_local():
    def build():
        @dataclass
        class Box:
            item: "Part"

        @tool
        def pack(box: "Box", item: list["Item"]):
            return [box.item.size, item[0].size]

        class Item(BaseModel):
            size: int

        class Part(Item): ...

        return pack

    assert (
        await output_of(build(), {"box": {"item": {"size": 1}}, "item": [{"size": 2}]}) == "[1, 2]"
    )


async def test_a_class_from_another_module_keeps_its_own_names(monkeypatch):
    monkeypatch.setitem(sys.modules, "elsewhere", module := types.ModuleType("elsewhere"))
    source = "import dataclasses\nItem = int\n@dataclasses.dataclass\nclass Box: item: 'Item'"
    exec(source, vars(module))

    @tool
    def pack(box: module.Box, item: Item):
        return box.item

    assert await output_of(pack, {"box": {"item": 1}, "item": {"sku": "a"}}) == "1"


def test_a_type_that_never_comes_is_reported_by_the_agent():
    source = """
        @tool
        def early(order: "Order"): ...
        Agent("a", model="openai:m", tools=[early])
        class Order: ...
    """
    with pytest.raises(ConfigurationError, match=r"'Order' is not defined.*before the agent"):
        exec(textwrap.dedent(source), {"tool": tool, "Agent": Agent})


class Leaf(typing.TypedDict):
    """A leaf."""

    size: Annotated[int, "In millimetres."]
    colour: NotRequired[str]


class Tree(typing.TypedDict, total=False):
    leaves: list[Leaf]
    branches: list["Tree"]


class Pair(typing.TypedDict, Generic[T]):
    both: tuple[T, T]


class Spot(NamedTuple):
    leaf: Leaf
    row: int = 0


@dataclass
class Garden:
    spots: list[Spot] = field(default_factory=list)


@pytest.mark.parametrize(
    ("annotation", "written", "value"),
    [
        (Leaf, '{"size": 1}', {"size": 1}),
        (Tree | None, '{"branches": [{"leaves": []}]}', {"branches": [{"leaves": []}]}),
        (Pair[int], '{"both": [1, 2]}', {"both": (1, 2)}),
        (Garden, '{"spots": [[{"size": 1}]]}', Garden([Spot({"size": 1})])),
    ],
)
async def test_typed_dicts_named_tuples_and_dataclasses(annotation, written, value):
    assert await received(annotation, written) == value


def test_a_typed_dict_is_checked_and_described():
    made = taking(Tree)
    assert "'size' is a required" in refusal(made, {"x": {"branches": [{"leaves": [{}]}]}})
    assert "A leaf." in shown(made) and "In millimetres." in shown(made)
    assert "integer" in refusal(taking(Pair[int]), {"x": {"both": ["a", "b"]}})


GOOGLE = """Pay.
Args:
    order (str): Which order,
        in full.
    key: Private.

Warning:
    Final.

Returns:
    A receipt.

Examples:
    >>> pay("1")
"""
NUMPY = """Pay.

Parameters
----------
order : str
    Which order,
    in full.
key
    Private.

Raises
------
ValueError
    If it is paid.

Notes
-----
Final.
"""
SPHINX = """Pay.

.. warning:: Final.

:param str order: Which order,
    in full.
:param key: Private.
:type key: Private
:returns: A receipt.
:raises ValueError: If it is paid.
"""


@pytest.mark.parametrize(
    ("docstring", "description"),
    [
        (GOOGLE, "Pay.\n\n" + GOOGLE[GOOGLE.index("Warning") :]),
        (NUMPY, "Pay.\n\n" + NUMPY[NUMPY.index("Raises") :]),
        (SPHINX, "Pay.\n\n.. warning:: Final.\n\n" + SPHINX[SPHINX.index(":returns") :]),
    ],
    ids=["google", "numpy", "sphinx"],
)
def test_every_section_of_a_docstring_reaches_the_model(docstring, description):
    def pay(order: str, key: str): ...

    pay.__doc__ = docstring
    made = tool(partial(pay, key=KEY))

    assert made.description == description.strip()
    assert made.input_schema["properties"]["order"]["description"] == "Which order,\nin full."


@pytest.mark.parametrize(
    "parameters",
    [
        "Args:\n\n    order: Which.",
        "Args:\n    order - Which.",
        "Parameters\n----------\norder : str\n    Which.",
        ":param order: Which.",
    ],
)
def test_a_sentence_after_the_parameters_stays_in_the_description(parameters):
    def pay(order: str): ...

    pay.__doc__ = f"Pay.\n\n{parameters}\n\nNever pay twice."
    made = tool(pay)

    assert made.description == "Pay.\n\nNever pay twice."
    assert made.input_schema["properties"]["order"]["description"] == "Which."


def test_a_parameters_own_description_stands_and_its_note_is_not_lost():
    @tool
    def book(
        a: Annotated[str, "A."],
        b: Annotated[str, Field(description="B.")],
        c: Annotated[str, "C."] | None = None,
        d: str = Field("", description="D."),
    ):
        """Book.

        Args:
            b: More on b.
        """

    described = [field["description"] for field in book.input_schema["properties"].values()]
    assert described == ["A.", "B.", "C.", "D."]
    assert book.description == "Book.\n\nArgs:\n    b: More on b."


class Slotted:
    __slots__ = ("api_key",)

    def __init__(self):
        self.api_key = KEY

    def look(self, query: str): ...


def test_credentials_are_found_in_headers_and_slots_and_short_words_are_left():
    with httpx2.Client(headers={"Authorization": f"Bearer {KEY}"}, verify=False) as client:
        for function in (partial(search, client), Slotted().look):
            assert tool(function).mask_error(f"bad {KEY}") == "bad ***"
    assert tool(partial(search, "a")).mask_error("not a city") == "not a city"


def test_a_decorator_object_may_hide_a_parameter_by_its_signature():
    def fetch(url: str, api_key: str): ...

    class Supplying:
        def __init__(self, function):
            functools.update_wrapper(self, function)
            signature = inspect.signature(function)
            self.__signature__ = signature.replace(parameters=[signature.parameters["url"]])

        def __call__(self, **arguments): ...

    assert list(tool(Supplying(fetch)).input_schema["properties"]) == ["url"]
