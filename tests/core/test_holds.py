"""The decisions about holds, with no server."""

from itertools import product
from typing import get_args

import pytest
from pydantic import BaseModel

from perdure import Mode, PermissionDecision, tool
from perdure.core.safety.effects import effect_key
from perdure.core.safety.holds import Effect, Proposal, cleared_by_approval, holding
from perdure.core.safety.permissions import decide, names_tool


def effect(input, status="happened", **fields):
    ids = {"session": "s", "id": input, "name": "pay"}
    return Effect(**ids, input=input, input_keys=(input,), status=status, **fields)


def proposal(input, subject=None):
    return Proposal(input, frozenset([input]), subject)


@pytest.mark.parametrize(
    ("earlier", "held"),
    [
        ({"status": "in_doubt"}, ["repeat", "alike"]),
        ({"status": "in_doubt", "is_cleared": True}, ["repeat", "alike"]),
        ({"status": "in_doubt", "subject": None}, ["repeat", "alike", "other"]),
        ({"is_dropped": True}, ["repeat", "alike"]),
        ({"is_dropped": True, "status": "may_have_happened"}, ["repeat", "alike"]),
        ({"is_dropped": True, "is_cleared": True}, ["repeat"]),
        ({"is_dropped": True, "status": "did_not_happen"}, []),
        ({"is_settled": True}, ["repeat"]),
        ({"is_settled": True, "is_cleared": True}, []),
        ({"is_settled": True, "status": "did_not_happen"}, []),
        ({}, []),
    ],
)
def test_what_holds_what(earlier, held):
    first = effect("7", **{"subject": "a"} | earlier)
    later = {"repeat": proposal("7", "a"), "alike": proposal("8", "a"), "other": proposal("9", "b")}
    assert [name for name, call in later.items() if holding(call, [first])] == held


def test_an_approval_stands_for_the_nearest_dropped_call_alone():
    inputs = ['{"to": "Ann", "euros": 10}', '{"to": "Bob", "euros": 7777}', '{"to": "Cy"}']
    dropped = [effect(input, is_dropped=True) for input in inputs]
    call = proposal('{"to": "Bob", "euros": 7777, "memo": "x"}')
    holders = holding(call, dropped)
    assert (len(holders), cleared_by_approval(call, holders)) == (3, [dropped[1]])


def test_no_mode_or_rule_lifts_a_hold_and_no_hold_lifts_a_denial():
    owns = [PermissionDecision(one) for one in ("allow", "ask", "deny", "passthrough")]
    rules = [set(), {"allow"}, {"ask"}, {"deny"}, {"allow", "deny"}]
    for mode, matched, own in product(get_args(Mode), rules, owns):
        is_denied = mode == "dont_ask" or decide(mode, matched, False, own) == "deny"
        assert decide(mode, matched, False, own, is_held=True) == ("deny" if is_denied else "ask")


def test_naming_a_default_does_not_make_an_input_another():
    class Line(BaseModel):
        euros: float
        vat: float = 0.19

    @tool
    def pay(lines: list[Line], first: Line | None = None, memo: str = "", urgent: bool = False): ...

    def key(input):
        return effect_key("pay", input, pay.input_schema)

    plain = '{"lines": [{"euros": 5}], "first": {"euros": 1}}'
    named = (
        '{"lines": [{"euros": 5, "vat": 0.190}], "first": {"euros": 1, "vat": 0.19}, "memo": ""}'
    )
    assert key(plain) == key(named) == effect_key("pay", plain)
    others = [named.replace("0.190", "0.07"), named.replace('"memo": ""', '"urgent": 0')]
    assert len({key(plain), *map(key, others)}) == 3


def test_only_a_star_is_special_in_the_name_of_a_rule():
    patterns = ["*", "bank_*", "*_pay", "b*y", "bank_pay", "bank", "Bank_*", "bank_pa?", "[b]*"]
    assert [one for one in patterns if names_tool(one, "bank_pay")] == patterns[:5]
