"""The check of the surface fails on each kind of break, and on nothing else."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Generic, Literal, TypedDict, TypeVar, Unpack

import pytest
from pydantic import BaseModel

from tests.compatibility.surface.listing import breaks, dumps, loads
from tests.compatibility.surface.python_api import describe_class
from tests.support.releases import LISTINGS, export

T = TypeVar("T")
RELEASED = """\
Job: class base=Exception
Job(name): position=0 keyword required
Job(tries): position=1 keyword default=3
Job(note): keyword default="a: b c" choice="a: b c" choice="d"
Job.run: method async
State.DONE: value="done"
command go:
command go --yes: flag
signal stop:
signal stop.reason:
"""


def after(old, new, exceptions=None):
    assert RELEASED.count(old) == 1
    return breaks(loads(RELEASED), loads(RELEASED.replace(old, new)), exceptions)


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("Job.run:", "Job.start:", ["Job.run is gone"]),
        ("command go --yes: flag\n", "", ["command go --yes is gone"]),
        (" base=Exception", "", ["Job lost base=Exception"]),
        ("method async", "method", ["Job.run lost async"]),
        ("position=1", "position=2", ["Job(tries) lost position=1"]),
        ("position=0 keyword", "position=0", ["Job(name) lost keyword"]),
        ("default=3", "default=null", ["Job(tries) lost default=3"]),
        ("default=3", "required", ["Job(tries) lost default=3", "Job(tries) is now required"]),
        (' choice="a: b c"', "", ['Job(note) lost choice="a: b c"']),
        ('"done"', '"ended"', ['State.DONE lost value="done"']),
        ("Job.run:", "Job(key): keyword required\nJob.run:", ["Job(key) is now required"]),
        ("Job.run:", "Job.end: method required\nJob.run:", ["Job.end is now required"]),
        ("flag\n", "flag\ncommand go --to: required\n", ["command go --to is now required"]),
        ("stop.reason:", "stop.reason: required", ["signal stop.reason is now required"]),
    ],
)
def test_a_break_is_found(old, new, expected):
    assert after(old, new) == expected


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("Job.run:", "Job(key): keyword default=null\nJob.run:"),
        ("Job.run:", "Job.end: method\nJob.end(why): position=0 keyword required\nJob.run:"),
        ("Job.run:", "Plan: class\nPlan.steps: field required\nJob.run:"),
        ("keyword required", 'keyword default="job"'),
        ("Job(note): keyword", "Job(note): position=2 keyword"),
        ('choice="d"', 'choice="d" choice="e"'),
        ("base=Exception", "base=OSError base=Exception"),
    ],
)
def test_an_addition_is_no_break(old, new):
    assert after(old, new) == []


def test_an_exception_allows_only_the_change_that_it_states():
    stated = {"Job(tries)": ("default=3", "default=null")}
    assert after("default=3", "default=null", stated) == []
    assert after("default=3", "default=4", stated) == ["Job(tries) lost default=3"]
    assert after("1 keyword default=3", "1 default=null", stated) == ["Job(tries) lost keyword"]


@pytest.mark.parametrize("listing", sorted(LISTINGS.iterdir()), ids=lambda path: path.stem)
def test_a_listing_is_read_whole(listing):
    lines = listing.read_text().splitlines(keepends=True)
    text = "".join(line for line in lines if not line.startswith("#"))
    assert dumps(loads(text)) == text


def between(old, new):
    return breaks(dict(describe_class("C", old)), dict(describe_class("C", new)))


def test_a_changed_class_shows_in_its_listing():
    class Options(TypedDict, total=False):
        mode: Literal["fast", "safe"]
        colour: str

    class FewerOptions(TypedDict, total=False):
        mode: Literal["fast"]

    class Old:
        def __init__(self, first, second=2, **options: Unpack[Options]):
            self.first, self.second = first, second

    class New(ABC):
        def __init__(self, second, first, **options: Unpack[FewerOptions]):
            self.first, self._second = first, second

        @abstractmethod
        def run(self): ...

    assert between(Old, New) == [
        "C(first) lost position=0",
        "C(second) lost position=1",
        "C(second) lost default=2",
        'C(mode) lost choice="safe"',
        "C(colour) is gone",
        "C.second is gone",
        "C(second) is now required",
        "C.run is now required",
    ]


def test_a_model_may_become_generic_but_may_not_gain_a_required_field():
    class Old(BaseModel):
        output: object = None

    class Typed(BaseModel, Generic[T]):
        output: T | None = None

    class Stricter(Old):
        cost: float

    assert between(Old, Typed) == []
    assert between(Old, Stricter) == ["C.cost is now required"]


def test_a_field_may_become_a_property_of_a_generic_base():
    @dataclass
    class Old:
        size: int

    class Base(Generic[T]):
        @property
        def size(self):
            return self._size

    class New(Base[T]):
        def __init__(self, size=0, *, unit="bytes"):
            self._size = size

    assert between(Old, New) == []


def test_a_release_that_the_clone_lacks_is_an_error_with_a_remedy(tmp_path):
    with pytest.raises(LookupError, match="git fetch --unshallow"):
        export("0" * 40, tmp_path)
