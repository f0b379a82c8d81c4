"""The format of a listing, and what counts as breaking one.

A listing maps each public name to its traits, and is written one name to a line:

    perdure.Agent: class
    perdure.Agent(name): position=0 keyword required
    perdure.Agent(max_iters): keyword default=20

A later version keeps a listing if it has every name with every trait, and it may add both.
The trait `required` is the reverse, since it binds the user: it may go, but it may not appear on
a parameter or member of anything that was released.
"""

import json
import re
from enum import Enum

REQUIRED = "required"
# Traits are separated by the spaces that are outside JSON strings.
_TRAIT = re.compile(r'(?:"(?:\\.|[^"\\])*"|\S)+')
_LAST_PART = re.compile(r"(\([^()]*\)|[. ][^. ()]+)$")
_LONGEST_DEFAULT = 60


def default(value):
    """The trait for a default value, or none if it is not a short constant."""
    if isinstance(value, Enum):
        value = value.value
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    is_constant = isinstance(value, str | int | float | None) or value == ()
    if is_constant and len(text := json.dumps(value)) <= _LONGEST_DEFAULT:
        return [f"default={text}"]
    return []


def choices(values):
    return [f"choice={json.dumps(value)}" for value in values]


def dumps(listing):
    return "".join(" ".join([f"{name}:", *traits]) + "\n" for name, traits in listing.items())


def loads(text):
    lines = (line.partition(":") for line in text.splitlines() if line and line[0] != "#")
    return {name: _TRAIT.findall(traits) for name, _, traits in lines}


def breaks(released, current, exceptions=None):
    """Each way in which `current` could fail a program that was written for `released`.

    `exceptions` gives, by name, a released trait and the one that may take its place.
    """
    found = []
    for name, traits in released.items():
        if name not in current:
            found.append(f"{name} is gone")
            continue
        lost = [trait for trait in traits if trait != REQUIRED and trait not in current[name]]
        old, new = (exceptions or {}).get(name, (None, None))
        found += [f"{name} lost {t}" for t in lost if not (t == old and new in current[name])]
    for name, traits in current.items():
        is_newly_required = REQUIRED in traits and REQUIRED not in released.get(name, ())
        if is_newly_required and _owner(name) in released:
            found.append(f"{name} is now required")
    return found


def _owner(name):
    """The function of a parameter, the class of a member, or the command of an option."""
    return _LAST_PART.sub("", name)
